"""Whether a replay has given the figures that the run logged, and what else could differ if it has not."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from megatron_ext.common.versions import RELEASE
from megatron_ext.config.layout import describe_layout
from megatron_ext.config.schema import Config
from megatron_ext.job.legs import Leg
from megatron_ext.metrics.records import Record
from megatron_ext.metrics.tolerances import tolerances_of
from megatron_ext.spikes.findings import Step

FIELDS = ("loss", "grad_norm")
# Where another layout draws other dropout masks, or scales other tensors for FP8.
_STATISTICAL = (3e-2, 0.3)
# A difference is no drift if it is so many times its limit, and so many times any before it.
_SUDDEN = {"fp32": (30, 30), "16 bits": (2, 30), "statistical": (5, 10)}
# A replay that has drifted still shows the same spike, if it misses no more than this share of it.
_OF_THE_SPIKE = 0.1


@dataclass(frozen=True)
class Agreement:
    # None if the run has logged no figure for the iteration.
    reproduced: bool | None
    # The largest relative differences up to there, in the loss and in the gradient norm.
    differences: tuple[float, ...] = ()
    # The first iteration that differs, whether it does so all at once, and whether its loss is still the same.
    first: int | None = None
    is_sudden: bool = False
    has_same_loss: bool = False


def _difference(ours: float, logged: float | None) -> float:
    """A figure that was not finite is logged as null."""
    if logged is None or not math.isfinite(ours):
        return 0.0 if logged is None and not math.isfinite(ours) else math.inf
    return abs(ours - logged) / (min(abs(ours), abs(logged)) or 1)


def _is_same_layout(leg: Leg, config: Config, device: str) -> bool:
    own = describe_layout(config), config.batch.micro_batch_size, device
    return (leg.layout, leg.flags["micro_batch_size"], leg.device) == own


def statistical_cause(legs: list[Leg], config: Config, device: str) -> str | None:
    """What keeps this replay from being exact, however sound the run was."""
    if all(_is_same_layout(leg, config, device) for leg in legs):
        return None
    if any(leg.flags["attention_dropout"] or leg.flags["hidden_dropout"] for leg in legs):
        return "dropout"
    return "FP8" if any(leg.flags["fp8_format"] for leg in legs) else None


def compare(
    steps: list[Step], logged: Mapping[int, Record], usual: Mapping[str, float], config: Config, is_statistical: bool
) -> Agreement:
    known = [step for step in steps if "loss" in logged.get(step.iteration, ())]
    if not known or known[-1] is not steps[-1]:
        return Agreement(None)
    limits = _STATISTICAL if is_statistical else tolerances_of(config)[:2]
    gaps = [[_difference(getattr(step, name), logged[step.iteration][name]) for name in FIELDS] for step in known]
    largest, worst, first = tuple(map(max, zip(*gaps, strict=True))), [0.0, 0.0], None
    margin, growth = _SUDDEN["statistical" if is_statistical else "fp32" if limits[1] < 1e-2 else "16 bits"]
    for step, gap in zip(known, gaps, strict=True):
        if any(
            one > max(margin * limit, growth * before) for one, limit, before in zip(gap, limits, worst, strict=True)
        ):
            return Agreement(False, largest, step.iteration, True, gap[0] <= max(limits[0], 3 * worst[0]))
        worst = list(map(max, worst, gap))
        first = first or (step.iteration if any(map(operator.gt, gap, limits)) else None)
    spikes = (_difference(usual[name], logged[steps[-1].iteration][name]) for name in FIELDS)
    allowed = (max(limit, _OF_THE_SPIKE * min(1, spike)) for limit, spike in zip(limits, spikes, strict=True))
    is_near = all(gap <= limit for gap, limit in zip(gaps[-1], allowed, strict=True))
    return Agreement(is_near, largest, None if is_near else first)


def other_causes(agreement: Agreement, legs: list[Leg], config: Config, device: str) -> Iterator[str]:
    """The likeliest first."""
    hardware = "the hardware: a GPU, its memory or a link gave a wrong value, in the run or in this replay"
    leg = next(one for one in reversed(legs) if one.first.iteration < (agreement.first or math.inf))
    if config.extensions.accept_plugins:
        yield "the plugins, which --accept-plugins lets differ from the run's"
    if agreement.is_sudden:
        yield hardware
    if cause := statistical_cause(legs, config, device):
        yield f"{cause}, which repeats only on the run's own layout, microbatch and kind of device"
    if not leg.layout:
        yield "the flags: no metrics file has those of each start, so they are taken from a checkpoint"
    elif not _is_same_layout(leg, config, device):
        yield (
            f"rounding, or a fault of one layout: the run had {leg.layout}, microbatch "
            f"{leg.flags['micro_batch_size']}, on {leg.device}; replay on that, or try `megatron-ext verify`"
        )
    if config.model.num_experts and not _is_same_layout(leg, config, device):
        yield "near-ties between experts, which another layout's rounding can turn the other way"
    if leg.flags["transformer_impl"] != config.kernels.transformer_impl:
        yield f"the backend: the run had --transformer-impl {leg.flags['transformer_impl']}"
    if leg.device != "CPU" and not leg.flags["deterministic_mode"]:
        yield "kernels that sum in another order each time, as the run had no --deterministic-mode"
    if leg.release not in ("", RELEASE):
        yield f"the software: the run had megatron-ext {leg.release}"
    yield "a token file, a plugin or a library that has changed since"
    if not agreement.is_sudden:
        yield hardware
