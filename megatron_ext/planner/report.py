"""Plans, as a person or a program reads them."""

import shlex
from typing import Any

from megatron_ext.architecture import architecture_of
from megatron_ext.common import text
from megatron_ext.config.layout import describe_layout
from megatron_ext.config.parse import to_argv
from megatron_ext.config.schema import FLAGS
from megatron_ext.planner import duration
from megatron_ext.planner.duration import Estimate
from megatron_ext.planner.hardware import Machine
from megatron_ext.planner.search import Plan, headroom

_MOST_SHOWN = 3
_ALWAYS_STATED = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "zero_stage")


def flags_of(plan: Plan) -> str:
    stated = {name: v for name, v in plan.flags.items() if name in _ALWAYS_STATED or v != FLAGS[name].default}
    return shlex.join(to_argv(stated))


def estimate_as_json(name: str, estimate: Estimate | None) -> dict[str, Any]:
    return {name: estimate and estimate.likely, f"{name}_range": estimate and [estimate.low, estimate.high]}


def as_json(plan: Plan, machine: Machine) -> dict[str, Any]:
    config, days = plan.config, duration.days(plan, machine.gpu)
    return {
        "tp": config.parallel.tp,
        "pp": config.parallel.pp,
        "vpp": config.parallel.vpp,
        "dp": config.dp,
        "cp": config.parallel.cp,
        "ep": config.parallel.ep,
        "zero_stage": config.memory.zero_stage,
        "micro_batch_size": config.batch.micro_batch_size,
        "recompute": config.memory.recompute_granularity,
        "cpu_offload": config.memory.cpu_offload,
        "memory_bytes": plan.memory.total,
        "state_bytes": plan.memory.state,
        "memory": dict(vars(plan.memory)),
        "fits": plan.fits,
        "tokens_per_s_per_gpu": plan.tokens_per_s_per_gpu,
        "seconds": dict(vars(plan.time)),
        **estimate_as_json("days", days),
        **estimate_as_json("gpu_hours", days and duration.gpu_hours(days, config.world_size)),
        "flags": flags_of(plan),
    }


def _rounded(value: float) -> str:
    """To two digits, which is more than is known."""
    return f"{float(f'{value:.2g}'):,.10f}".rstrip("0").rstrip(".")


def with_range(estimate: Estimate, unit: str = "") -> str:
    return f"{_rounded(estimate.likely)}{unit} ({_rounded(estimate.low)} to {_rounded(estimate.high)})"


def _length(plan: Plan, machine: Machine) -> list[list[str]]:
    if not (days := duration.days(plan, machine.gpu)):
        return []
    hours = duration.gpu_hours(days, plan.config.world_size)
    return [["time", f"{with_range(days, ' days')}, {with_range(hours, ' GPU hours')}"]]


def title(plan: Plan) -> str:
    return f"{describe_layout(plan.config)}, microbatch {plan.config.batch.micro_batch_size}"


def job(plan: Plan, machine: Machine) -> str:
    size = architecture_of(plan.config).size_in_words(text.count)
    return f"{size} in {plan.config.precision.name} on {plan.config.world_size:,} × {machine.gpu.name}"


def details(plan: Plan, machine: Machine) -> list[list[str]]:
    flops = plan.tokens_per_s_per_gpu * duration.flops_per_token(plan.config)
    speed = f"{plan.tokens_per_s_per_gpu:,.0f} tokens/s per GPU, MFU {flops / machine.gpu.peak_flops:.0%}"
    kinds = ", ".join(f"{kind} {size / 2**30:.1f}" for kind, size in plan.memory.by_kind().items())
    shares = ", ".join(f"{kind} {seconds / plan.time.total:.0%}" for kind, seconds in vars(plan.time).items())
    return [
        ["speed", speed],
        *_length(plan, machine),
        [
            "memory",
            f"{plan.memory.total / 2**30:.1f} GiB: {kinds}"
            + f"; room for uneven routing {plan.memory.uneven_routing / 2**30:.1f}" * bool(plan.memory.uneven_routing)
            + f"; and {text.size(plan.memory.host)} on the host" * bool(plan.memory.host),
        ],
        ["step", f"{plan.time.total:,.3f} s: {shares.replace('communication', 'exposed communication')}"],
        ["flags", flags_of(plan)],
    ]


def _difference(plan: Plan, best: Plan) -> str:
    """The total is that of the rounded parts, so that they add up as printed."""
    parts = {kind: round(seconds - getattr(best.time, kind), 3) for kind, seconds in vars(plan.time).items()}
    kinds = ", ".join(f"{seconds:+,.3f} in {kind}" for kind, seconds in parts.items() if seconds)
    lead = plan.time.total / best.time.total - 1
    return f"{sum(parts.values()):+,.3f} s a step ({lead:+.1%})" + (f": {kinds}" if kinds else "")


def _why(plans: list[Plan], shown: list[Plan], machine: Machine) -> str:
    best, fastest = plans[0], min((plan for plan in plans if plan.fits), key=lambda plan: plan.time.total)
    reasons = [f"The second takes {_difference(shown[1], best)}."] if len(shown) > 1 else []
    if fastest is not best and fastest.config.parallel.tp <= machine.gpus_per_node:
        needs = f"needs {text.size(fastest.memory.with_room)} of {text.size(machine.usable_bytes)}"
        drawback = needs if headroom(fastest, machine) < headroom(best, machine) else "is less simple"
        gain = best.time.total / fastest.time.total - 1
        reasons.append(f"{title(fastest)} would gain {gain:.1%}, which is within the planner's error, and {drawback}.")
    if faster := [plan for plan in plans if not plan.fits and plan.time.total < fastest.time.total]:
        least, usable = text.size(min(plan.memory.with_room for plan in faster)), text.size(machine.usable_bytes)
        reasons.append(f"Each layout that is faster than all these needs {least} or more, and {usable} can be used.")
    return "\n   ".join(["Why the first wins:", *(reasons or ["No other layout fits."])])


def best_few(plans: list[Plan], machine: Machine) -> str:
    """Layouts that differ in more than the microbatch or the recomputation."""
    distinct: dict[tuple[int, ...], Plan] = {}
    for plan in plans:
        if plan.fits and len(distinct) < _MOST_SHOWN:
            grid = plan.config.grid
            distinct.setdefault((grid.tp, grid.cp, grid.pp, grid.ep, plan.config.memory.zero_stage), plan)
    shown = list(distinct.values())
    each = (f"{n}. {title(plan)}\n{text.table(details(plan, machine), '   ')}" for n, plan in enumerate(shown, 1))
    return "\n\n".join([*each, _why(plans, shown, machine)])


def all_of(plans: list[Plan]) -> str:
    rows = [
        [title(p), text.size(p.memory.total), "yes" if p.fits else "no", f"{p.tokens_per_s_per_gpu:,.0f}"]
        for p in plans
    ]
    return text.table([["layout", "memory", "fits", "tokens/s per GPU"], *rows], "")
