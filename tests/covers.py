"""Pairwise covers: few cases, in which every two values of different factors still meet."""

import math
import random
from itertools import combinations, islice, product

import pytest

# Of more combinations than this, a seeded sample is tried. A pair that only one in 500 has is then met by 40.
_MOST_CANDIDATES = 20_000


def pairwise(factors, allowed=lambda flags: True):
    """`factors` is a list of {name: flags}. Gives pytest parameters, each the merged flags of one name from each."""

    def flags_of(names):
        return {key: value for factor, name in zip(factors, names, strict=True) for key, value in factor[name].items()}

    candidates = product(*factors)
    if math.prod(map(len, factors)) > _MOST_CANDIDATES:
        candidates = _sample([list(factor) for factor in factors])
    # Each pair gets a bit, so that a candidate's pairs are one number. Sets of them would take seconds to compare.
    bits, pairs = {}, {}
    for names in islice((names for names in candidates if allowed(flags_of(names))), _MOST_CANDIDATES):
        pairs[names] = sum(bits.setdefault(pair, 1 << len(bits)) for pair in combinations(enumerate(names), 2))
    unmet, cases = sum(bits.values()), []
    while unmet:
        names = max(pairs, key=lambda names: (pairs[names] & unmet).bit_count())
        unmet &= ~pairs[names]
        cases.append(pytest.param(flags_of(names), id="-".join(filter(None, names))))
    return cases


def _sample(choices):
    chance = random.Random(0)
    while True:
        yield tuple(names[int(chance.random() * len(names))] for names in choices)
