"""How a run ended, and its final loss."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from megatron_ext.metrics.curves import Curves, smoothed

# The share of a run's iterations over which its final training loss is the mean, unless --smooth says.
_LAST_SHARE = 0.05
# This many skipped updates at a run's end are more than a bad batch.
_SKIPPED_AT_THE_END = 3


class Ending(Enum):
    FINISHED = "finished"
    DIVERGED = "diverged"
    UNFINISHED = "unfinished"
    NOT_EVALUATED = "no validation at its end"


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    # NaN unless the run has finished.
    loss: float = np.nan
    # The digest of the validation data.
    data: str = ""


def _last_phase(curves: Curves, field: str) -> np.ndarray:
    """Earlier phases have other data, and so other losses."""
    iterations, values = curves.curve(field)
    return values[iterations > max(curves.phases, default=0)]


def _window(losses: np.ndarray) -> int:
    return max(1, round(_LAST_SHARE * len(losses)))


def trained_until(curves: Curves) -> int:
    return int(max([*curves.iterations("loss")[-1:], *curves.skips[-1:]], default=0))


def lacks_phases(curves: Curves, others: Iterable[Curves]) -> bool:
    """Whether another run of its recipe has the same phases, and later ones."""
    own, longer = [*curves.phases.values()], ([*other.phases.values()] for other in others)
    return any(0 < len(own) < len(phases) and phases[: len(own)] == own for phases in longer)


def _has_diverged(curves: Curves) -> bool:
    """It ends in skipped updates, or its loss is up by a fifth from its lowest and has lost half of what it gained."""
    skipped, losses = curves.curve("skipped")[1][-_SKIPPED_AT_THE_END:], _last_phase(curves, "loss")
    if len(skipped) == _SKIPPED_AT_THE_END and skipped.all():
        return True
    if not len(losses):
        return False
    means = smoothed(losses, _window(losses))
    lowest = means.min()
    return bool(means[-1] - lowest > max(0.2 * lowest, 0.5 * (means[0] - lowest)))


def final_validations(curves: Curves) -> dict[str, float]:
    """At the last iteration, by the digest of their data: the run's own, and that of a later --eval-only."""
    found = {}
    for results in (curves.evaluations, curves.afterwards):
        if series := results.get(("valid_loss", "")):
            digest, iterations, values = series.stretches()[-1]
            if iterations[-1] >= curves.starts[-1].last:
                found[digest] = float(values[-1])
    return found


def outcomes(runs: Mapping[str, Curves], by_validation: bool, smooth: int | None) -> dict[str, Outcome]:
    """Of a run's validation losses, it takes the one on the data that most runs were measured on."""
    validations = {name: final_validations(curves) for name, curves in runs.items()}
    uses = Counter(digest for own in validations.values() for digest in own)

    def outcome(curves: Curves, own: dict[str, float]) -> Outcome:
        losses = _last_phase(curves, "loss")
        if _has_diverged(curves) or np.isnan([*own.values()]).any():
            return Outcome(Ending.DIVERGED)
        if trained_until(curves) < curves.starts[-1].last or lacks_phases(curves, runs.values()) or not len(losses):
            return Outcome(Ending.UNFINISHED)
        if not by_validation:
            return Outcome(Ending.FINISHED, float(losses[-(smooth or _window(losses)) :].mean()))
        if not own:
            return Outcome(Ending.NOT_EVALUATED)
        digest = max(own, key=uses.__getitem__)
        return Outcome(Ending.FINISHED, own[digest], digest)

    return {name: outcome(curves, validations[name]) for name, curves in runs.items()}
