"""Runs a plugin's parts alone, to see whether a token's output depends on tokens that it must not see.

No comparison of layouts shows that where both see the same tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron_ext.architecture import Block, Part, architecture_of
from megatron_ext.config.schema import Config
from megatron_ext.nn import alone
from megatron_ext.nn.feed_forward.balance import Balance
from megatron_ext.nn.feed_forward.experts import ExpertsModule
from megatron_ext.nn.modules import PluginModule
from megatron_ext.parallel.step_metrics import StepMetrics
from megatron_ext.runtime.device import HOST

_SAMPLES = 2
# Tokens that are changed, one at a time.
_MOST_TRIALS = 128
# Of the largest output. Rounding changes an output far less, and a leak far more.
_LEAST_CHANGE = 1e-4


def _moved(part: Part, block: Block, config: Config, documents: Tensor, changed: Tensor) -> Tensor:
    """A row for each token of `changed`: the tokens whose output moves when its input does."""
    backend = alone.backend(config, _SAMPLES, HOST)
    module, context = PluginModule(part, backend), alone.context(block, backend, documents.view(_SAMPLES, -1).numpy())
    for experts in module.modules():
        if isinstance(experts, ExpertsModule):
            Balance({min(architecture_of(config).expert_layers): experts.routing}, backend, StepMetrics(HOST))

    def run(hidden: Tensor) -> Tensor:
        torch.manual_seed(0)
        return module(hidden.clone(), context).flatten(1)

    torch.manual_seed(0)
    # None starts at zero, behind which a leak would hide.
    for weight in module.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1)
    hidden, others = torch.randn(2, len(documents), 1, config.model.hidden_size)
    before = run(hidden)
    after = (run(hidden.index_copy(0, token, others[token])) for token in changed[:, None])
    return torch.stack([(one - before).abs().amax(1) for one in after]) > _LEAST_CHANGE * before.abs().max()


@torch.no_grad()
def leaks(config: Config) -> Iterator[str]:
    """For a model that is small."""
    length = config.model.seq_length
    tokens = torch.arange(_SAMPLES * length)
    samples = tokens // length
    documents = 2 * samples + (tokens % length > length // 3) * config.data.reset_attention_mask
    changed = torch.linspace(0, len(tokens) - 1, min(len(tokens), _MOST_TRIALS)).round().long()
    own_sample = samples == samples[changed, None]
    forbidden = {
        "the tokens of another sample": ~own_sample,
        "later tokens": own_sample & (tokens < changed[:, None]),
        "earlier documents, against --reset-attention-mask": own_sample & (documents > documents[changed, None]),
    }
    for block, _ in architecture_of(config).kinds:
        for part in block.plugin_parts.values():
            what = f"a plugin's part {type(part).__name__}"
            try:
                moved = _moved(part, block, config, documents, changed)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                yield f"{what} cannot be run alone ({cause}); let its forward pass use only its arguments"
                continue
            if seen := [kind for kind, pairs in forbidden.items() if (moved & pairs).any()]:
                yield (
                    f"{what} lets a token see {' and '.join(seen)}; let tokens interact only inside attend, "
                    "or inside over_samples and as far back as their offsets"
                )
