"""The named terms of the loss beside the cross-entropy, and values that are only recorded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_ext.architecture.from_flags import architecture_of
from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Config
from megatron_ext.metrics.records import FIELDS


@dataclass(frozen=True)
class Term:
    # Its field in the records, which holds its mean without the weight.
    name: str
    weight: float
    # A value for each token, from the log-sum-exp of its logits and the logit of its label.
    of_token: Callable[[Any, Any], Any]


SEQUENCE_BALANCE, GLOBAL_BALANCE, ROUTER_Z = "seq_balance_loss", "global_balance_loss", "router_z_loss"
# In the worst layer, the fullest expert's tokens over the mean; and in all layers, the experts that got none.
FULLEST_EXPERT, IDLE_EXPERTS = "fullest_expert", "idle_experts"
_OF_ROUTERS = (SEQUENCE_BALANCE, GLOBAL_BALANCE, ROUTER_Z, FULLEST_EXPERT, IDLE_EXPERTS)
_BALANCES = {"aux_loss": SEQUENCE_BALANCE, "seq_aux_loss": SEQUENCE_BALANCE, "global_aux_loss": GLOBAL_BALANCE}
# The largest attention logit of the step, under --qk-clip.
MAX_LOGIT = "max_attention_logit"


def prediction_terms(config: Config) -> list[str]:
    """For each layer of multi-token prediction, the field with its cross-entropy."""
    return [f"mtp_{depth}_loss" for depth in range(1, config.model.mtp_num_layers + 1)]


def _own_fields(config: Config) -> tuple[str, ...]:
    own = [MAX_LOGIT] * config.optimizer.qk_clip + ["padding_share", "label_share"] * config.data.packs
    return (*FIELDS, *_OF_ROUTERS, *prediction_terms(config), *own)


def router_terms(config: Config) -> dict[str, float]:
    """The weight of each term that every router adds. Its field in the records is its mean over the layers."""
    loss, weights = config.loss, dict.fromkeys((SEQUENCE_BALANCE, GLOBAL_BALANCE), 0.0)
    for kind, weight in zip(loss.moe_router_load_balancing_type, loss.moe_aux_loss_coeff, strict=False):
        if kind in _BALANCES:
            weights[_BALANCES[kind]] += weight
    return {name: weight for name, weight in (weights | {ROUTER_Z: loss.moe_z_loss_coeff}).items() if weight}


def loss_terms(config: Config) -> list[Term]:
    terms = []
    if config.loss.z_loss_coeff:
        terms.append(Term("z_loss", config.loss.z_loss_coeff, lambda log_sum, picked: log_sum.square()))
    values = dict(config.plugins.values)
    for source, plugin in config.plugins.loaded().items():
        for name, (function, weight) in plugin.terms.items():
            if name in (*_own_fields(config), *(term.name for term in terms)):
                raise InputError(f"--plugin {source} records {name!r}, which is a field already; rename it")
            number = values.get(weight.removeprefix("--").replace("-", "_")) if isinstance(weight, str) else weight
            if not isinstance(number, int | float):
                raise InputError(f"--plugin {source}: the weight of {name!r} must be a number, or a flag of its own")
            terms.append(Term(name, float(number), function))
    return terms


def recorded_by_parts(config: Config) -> list[str]:
    """Several parts and layers may record under one name."""
    names = list(dict.fromkeys(name for block, _ in architecture_of(config).kinds for name in block.records))
    for name in set(names).intersection((*_own_fields(config), *(term.name for term in loss_terms(config)))):
        raise InputError(f"a plugin's part records {name!r}, which is a field already; rename it")
    return names
