"""A batch's documents, ranked by their share of its excess loss."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from megatron_ext.data import contents
from megatron_ext.data.sampler import Sampler
from megatron_ext.data.source import Source
from megatron_ext.spikes.findings import Findings, Scored, median
from megatron_ext.tokenizer import Tokenizer
from megatron_ext.tokenizer.display import Display

_EXCERPT_TOKENS = 32
# A source needs so many samples in the recent batches to have a usual loss of its own.
_LEAST_SAMPLES = 4


@dataclass(frozen=True)
class Document:
    source: str
    # Mock data has neither.
    file: str | None
    line: int | None
    # Its labels in this batch, and their mean loss.
    tokens: int
    loss: float
    # Of the excess of all documents that have one.
    share: float
    # Where its loss is highest.
    excerpt: str


def _offsets(earlier: list[Scored], sources: list[Source]) -> dict[str, float]:
    """By identity, how far a source's loss lies above the blend's. Else prose would always rank above code."""
    found = defaultdict[str, list[float]](list)
    for batch in earlier:
        identities, mean = list(batch.draw.after.weights), batch.losses.sum() / max(1, batch.labels.sum())
        for index, loss, labels in zip(batch.draw.sources, batch.losses[:, 0], batch.labels[:, 0], strict=True):
            found[identities[index]] += [loss / labels - mean] if labels else []
    return {identity: median(gaps) for identity, gaps in found.items() if len(gaps) >= _LEAST_SAMPLES}


def _places(batch: Scored, sources: list[Source]) -> dict[tuple[int, int], list[tuple[int, slice]]]:
    """By source and document, each row and the columns in which its tokens are labels. A mock sample is a document."""
    sampler, found = Sampler(sources, batch.draw.after), defaultdict(list)
    for row, index in enumerate(batch.draw.sources.tolist()):
        if not (file := sources[index].file):
            found[index, row].append((row, slice(0, None)))
            continue
        for piece in contents.pieces(file, sampler.spans(batch.draw, row)):
            found[index, piece.document].append((row, slice(max(0, piece.place - 1), piece.place + piece.tokens - 1)))
    return found


def ranked(findings: Findings, sources: list[Source], tokenizer: Tokenizer, usual_loss: float) -> list[Document]:
    batch, offsets = findings.batch, _offsets(findings.earlier, sources)
    labels = Sampler(sources, batch.draw.after).samples(batch.draw, slice(None)).tokens[:, 1:]
    display, found = Display(tokenizer), []
    for (index, number), places in _places(batch, sources).items():
        source = sources[index]
        losses, counted, ids = (np.concatenate([a[at] for at in places]) for a in (batch.losses, batch.labels, labels))
        if not (tokens := int(counted.sum())):
            continue
        loss = float(losses.sum()) / tokens
        excess = tokens * (loss - usual_loss - offsets.get(source.identity, 0)) if math.isfinite(loss) else math.inf
        worst = int(np.convolve(losses, np.ones(min(len(losses), _EXCERPT_TOKENS)), "valid").argmax())
        file, line = contents.origin(source.file, number) if source.file else (None, None)
        excerpt = display(ids[worst : worst + _EXCERPT_TOKENS].tolist())
        found.append((excess, (source.name, file, line, tokens, loss), excerpt))
    found.sort(key=lambda one: -one[0] if not math.isnan(one[0]) else 0)
    if broken := sum(excess == math.inf for excess, _, _ in found):
        return [Document(*fields, (excess == math.inf) / broken, excerpt) for excess, fields, excerpt in found]
    total = sum(excess for excess, _, _ in found if excess > 0) or 1
    return [Document(*fields, max(0.0, excess) / total, excerpt) for excess, fields, excerpt in found]
