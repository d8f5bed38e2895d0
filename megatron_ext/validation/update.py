"""What can be wrong with a plugin's update rule, before it runs."""

from collections.abc import Iterator

from megatron_ext.architecture import architecture_of
from megatron_ext.architecture.plugin_rule import plugin_rule
from megatron_ext.architecture.update import is_updated_whole
from megatron_ext.common.errors import InputError
from megatron_ext.config.schema import Config
from megatron_ext.validation.model import MODEL_REQUIRED


def rule_problems(config: Config) -> Iterator[str]:
    try:
        if not (rule := plugin_rule(config)):
            return
        if config.model.use_mup and rule.declared.mup_power is None:
            yield (
                f"--use-mup must know how the rate of --optimizer {config.optimizer.optimizer} follows the width; "
                f"give its update_rule a mup_power in {rule.source}"
            )
        if all(getattr(config.model, name) for name in (*MODEL_REQUIRED, "kv_channels", "ffn_hidden_size")):
            for weight, _ in architecture_of(config).counted_weights():
                if is_updated_whole(weight, config.optimizer):
                    rule.costs(weight)
    except InputError as error:
        yield from error.problems
