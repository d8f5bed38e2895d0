"""How each weight is updated, by its role."""

from dataclasses import dataclass

from megatron_ext.architecture.mup import growth_of
from megatron_ext.architecture.plugin_rule import plugin_rule
from megatron_ext.architecture.usage import BYTES
from megatron_ext.architecture.weight import Role, Weight
from megatron_ext.config.schema import Config, Optimizer


@dataclass(frozen=True)
class Rule:
    """`optim/` has a step for each name."""

    name: str
    # The precision of each tensor that it keeps beside the master weights, by its name in a checkpoint.
    state: tuple[tuple[str, str], ...]
    weight_decay: float
    # Whether --decoupled-lr is its rate.
    is_vocabulary: bool
    lr_factor: float

    @property
    def state_bytes(self) -> int:
        """For one parameter."""
        return sum(BYTES[precision] for _, precision in self.state)


def is_updated_whole(weight: Weight, optimizer: Optimizer) -> bool:
    """By Muon, or by a plugin's rule."""
    return weight.role is Role.MATRIX and len(weight.own_shape) > 1 and optimizer.rule != "adamw"


def rule_of(weight: Weight, config: Config) -> Rule:
    """Where muP lowers a rate it raises the decay, so that a step takes the same share off a weight at any width."""
    optimizer, inputs = config.optimizer, growth_of(weight, config.model.width_mult).inputs
    if is_updated_whole(weight, optimizer):
        # Muon follows the width in its update's scale. A plugin's state is with each matrix's owner.
        slower = inputs ** (rule.declared.mup_power or 0) if (rule := plugin_rule(config)) else 1
        state = () if rule else (("momentum_buffer", "fp32"),)
        decay, factor = optimizer.weight_decay * slower, weight.lr_factor / slower
        return Rule(optimizer.rule, state, decay, is_vocabulary=False, lr_factor=factor)
    undecayed = [Role.BIAS, Role.GAIN, Role.RECURRENCE]
    if optimizer.no_embedding_weight_decay:
        undecayed += [Role.EMBEDDING, Role.POSITIONS]
    return Rule(
        "adamw",
        (("exp_avg", optimizer.exp_avg_dtype), ("exp_avg_sq", optimizer.exp_avg_sq_dtype)),
        weight_decay=0.0 if weight.role in undecayed else optimizer.weight_decay * inputs,
        is_vocabulary=weight.role in (Role.EMBEDDING, Role.OUTPUT),
        lr_factor=weight.lr_factor / inputs,
    )
