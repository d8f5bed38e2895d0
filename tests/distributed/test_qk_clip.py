"""--qk-clip, against the logits that attention itself is given."""

import pytest
import torch

from megatron_ext.architecture.terms import MAX_LOGIT
from megatron_ext.backends.local import backend
from tests.harness import DOCUMENTS, GPT, LATENT, LLAMA, batches, on_ranks, step

MODELS = {
    "biases": GPT,
    "gated-groups": LLAMA | DOCUMENTS | {"attention_output_gate": True, "window_size": "4,0", "vocab_size": 12},
    "latent": LLAMA | LATENT,
}


def before_and_after(job, trainer):
    """Of each head, in a step that changes no weight but by the clip."""
    attend, seen = backend.attend, []

    def watched(query, key, value, mask, dropout, scale):
        keys = key.repeat_interleave(query.shape[2] // key.shape[2], dim=2)
        logits = torch.einsum("sqhc,skhc->shqk", query, keys) * (scale or query.shape[3] ** -0.5)
        visible = torch.ones(logits.shape[2:], dtype=torch.bool).tril() if mask is None else mask
        seen.append(logits.detach().masked_fill(~visible, -torch.inf).amax((0, 2, 3)))
        return attend(query, key, value, mask, dropout, scale)

    backend.attend = watched
    for shard in trainer.weights.shards:
        if not shard.placement.is_matrix:  # biases must be scaled too
            shard.master.add_(torch.randn_like(shard.master) * 0.2)
    (rows,) = batches(job, trainer, 1)
    recorded = [step(trainer, rows, number).terms[MAX_LOGIT] for number in (1, 2)]
    return recorded, *torch.stack(seen).unflatten(0, (2, -1)).amax(1)


@pytest.mark.parametrize("name", MODELS)
def test_it_brings_the_heads_above_the_threshold_down_to_it_and_leaves_the_others(name):
    threshold = {"biases": 2.5, "gated-groups": 1.9, "latent": 0.9}[name]
    flags = MODELS[name] | {"num_layers": 1, "lr": 0, "qk_clip": True, "qk_clip_threshold": threshold}
    ((recorded, before, after),) = on_ranks(flags | {"qk_clip_alpha": 0.3}, before_and_after)
    assert recorded == pytest.approx([before.max().item(), threshold], rel=1e-5)
    groups = before.view(flags.get("num_query_groups") or len(before), -1)
    factors = (threshold / groups.amax(1, keepdim=True)).clamp(max=1)
    assert factors.min() < factors.max() == 1, before
    torch.testing.assert_close(after, (groups * factors).flatten())
