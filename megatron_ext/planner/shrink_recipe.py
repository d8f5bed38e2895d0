"""A recipe made tiny: one model that all its phases can train in turn, each on its own kinds of parallelism."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.config import schema
from megatron_ext.config.phases import CARRIED_FLAGS
from megatron_ext.config.resolve import ACCOUNTING_FLAGS, END_STAGE_FLAGS, resolve
from megatron_ext.config.schema import STRETCH_FLAGS, Config
from megatron_ext.planner.shrink import Flags, shrink

PHASE_ITERATIONS = 3
# They fit only one number of layers or heads. Each phase's own rehearsal has them.
_LEFT_OUT = (*ACCOUNTING_FLAGS, *END_STAGE_FLAGS, "cp_comm_type")
# Calm, since the rounding errors of all phases add up.
_SCHEDULE = {"train_iters": PHASE_ITERATIONS, "lr": 3e-4, "lr_warmup_iters": 1, "lr_warmup_init": 1e-4}


def _model(config: Config, layouts: list[Config]) -> Flags:
    """Shrunk as for a layout that has each degree of all the others."""
    tp, cp, ep = (math.lcm(*(getattr(one.parallel, degree) for one in layouts)) for degree in ("tp", "cp", "ep"))
    pp = math.lcm(*(one.parallel.pp * one.parallel.vpp for one in layouts))
    widest = schema.Parallel(tensor_model_parallel_size=tp, context_parallel_size=cp, pipeline_model_parallel_size=pp)
    flags = shrink(replace(config, parallel=widest, world_size=tp * cp * pp), tp * cp * pp, on_cluster=False)[0]
    defining = [name for name, flag in config.plugins.flags().items() if flag.defines_weights]
    shared = (*schema.names_in(schema.Model, schema.TokenizerFlags, schema.Extensions), *defining)
    model = {name: value for name, value in flags.items() if name in shared and name not in CARRIED_FLAGS}
    if experts := model.get("num_experts"):
        model["num_experts"] = math.lcm(experts, ep)
    return model | {"max_position_embeddings": 2 * model["seq_length"]}


def shrink_recipe(phases: Mapping[str, Config], ranks: Mapping[str, int]) -> tuple[Flags, Flags]:
    """The config files of the reference, which is one process throughout, and of the phases' layouts."""
    shrunk = {name: shrink(config, ranks[name], on_cluster=False) for name, config in phases.items()}
    first = next(iter(phases.values()))
    model = _model(first, [resolve(layout, layout["nproc"]) for _, layout, _ in shrunk.values()])
    shortest = min(config.model.seq_length for config in phases.values())
    shared = (*schema.names_in(schema.Model, schema.TokenizerFlags, schema.Extensions), *model, *_LEFT_OUT)

    def own(name: str, flags: Flags) -> dict[str, Any]:
        config = phases[name]
        kept = {flag: value for flag, value in flags.items() if flag not in shared or flag in STRETCH_FLAGS}
        kept |= {"seq_length": model["seq_length"] * (1 + (config.model.seq_length > shortest))}
        if config.model.yarn:
            kept["yarn_original_max_position_embeddings"] = config.model.yarn_original_max_position_embeddings
        # A near-tie in routing is for the phase's own rehearsal to tell from a fault.
        kept |= {"moe_router_force_load_balancing": True} if config.model.num_experts else {}
        return {"name": name} | kept | _SCHEDULE | ({"no_load_optim": True} if config.checkpoint.no_load_optim else {})

    references = [own(name, reference) for name, (reference, _, _) in shrunk.items()]
    layouts = [own(name, layout) for name, (_, layout, _) in shrunk.items()]
    return model | {"phases": references}, model | {"phases": layouts}
