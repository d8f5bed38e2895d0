"""The values of the Transformer Engine path, with megatron-core's local layers in the place of TE's own.

That runs all of ours that is particular to it: the settings, the other order of axes, RoPE, and the labels' order.
"""

import importlib.util
from functools import partial

import pytest
import torch
from megatron.core.fusions import fused_softmax
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import transformer_block
from megatron_ext.model import te
from megatron_ext.model.gpt import GPT as Chunk

from megatron_ext.backends.local.norm import Norm
from megatron_ext.runtime import device
from tests.distributed.comparison import assert_equals_one_process
from tests.harness import GPT, LLAMA, UNTIED, assert_same_run, layout, one_process, train

TE = {"transformer_impl": "transformer_engine", "compile": False}


def local_layers_for_te(our_attention=False):
    def local_spec(qk_layernorm):
        spec = get_gpt_layer_local_spec(qk_layernorm=qk_layernorm)
        # Without apex, megatron-core's own norm has no zero-centred gain and no sequence parallelism.
        parts, attention = spec.submodules, spec.submodules.self_attention.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = Norm
        if qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = Norm
        return spec

    find_spec, settings = importlib.util.find_spec, te.core_settings
    importlib.util.find_spec = lambda name, *more: name == "transformer_engine" or find_spec(name, *more)
    device.select = lambda config, ranks: device.HOST
    te.get_gpt_layer_with_transformer_engine_spec = local_spec
    te.has_fused_attention = lambda config: not our_attention
    te.core_settings = lambda config: settings(config) | {"apply_rope_fusion": False}
    transformer_block.LayerNormImpl = Norm
    fused_softmax.get_default_causal_mask = lambda size: torch.ones(size, size, dtype=torch.bool).triu(1)


# On layouts, Transformer Engine itself runs in tests/emulated.
MODELS = {
    "gpt": GPT,
    "gpt-exact-gelu": GPT | UNTIED | {"gelu_form": "exact", "norm_epsilon": 1e-3, "apply_layernorm_1p": True},
    "gpt-tanh-without-bias": GPT | {"gelu_form": "tanh", "disable_bias_linear": True},
    "llama-3.1": LLAMA | {"use_rope_scaling": True, "kv_channels": 16, "rotary_percent": 0.5},
    "qwen": LLAMA | {"add_qkv_bias": True, "qk_layernorm": True},
    "geglu-and-scales": LLAMA | {"swiglu": None, "activation": "geglu", "embedding_scale": 3, "softmax_scale": 0.7},
    # Its pattern must run on through the stages.
    "layers-without-rope": LLAMA | layout(pp=2, no_rope_freq=3, rotary_seq_len_interpolation_factor=2),
    "recomputed": LLAMA | {"recompute_granularity": "full", "recompute_num_layers": 2},
}
HALVES = {"micro_batch_size": 6}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", MODELS)
def test_megatron_cores_decoder_equals_ours(name):
    measured = assert_equals_one_process(MODELS[name] | HALVES | TE, local_layers_for_te)
    assert "Transformer Engine layers" in measured.run.output


def test_our_attention_in_its_slot():
    assert_equals_one_process(LLAMA | HALVES | TE, partial(local_layers_for_te, our_attention=True))


@pytest.mark.slow
def test_a_run_passes_from_our_layers_to_theirs_and_back(tmp_path):
    flags = LLAMA | {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m", "exit_interval": 4}
    train(flags)
    train(flags | layout(tp=2, pp=2) | TE, before=local_layers_for_te)
    assert_same_run(train(flags), one_process(LLAMA))


def test_labels_in_the_wrong_order_would_be_noticed():
    def untransposed():
        local_layers_for_te()
        body = Chunk._te_body
        Chunk._te_body = lambda chunk, batch: (body(chunk, batch)[0], batch.labels, batch.loss_mask)

    with pytest.raises(AssertionError, match="the gradient of"):
        assert_equals_one_process(GPT | TE | {"eval_iters": 0}, untransposed)
