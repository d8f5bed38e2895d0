"""Each family's config.json against what the sources of vLLM and SGLang read. Neither is run."""

import math

import pytest

from megatron_ext.architecture import describe
from megatron_ext.common.errors import InputError
from megatron_ext.config.parse import parse, to_argv
from megatron_ext.config.resolve import resolve
from megatron_ext.hf.config import choose, from_hugging_face, to_hugging_face
from megatron_ext.hf.families import FAMILIES
from megatron_ext.hf.servers import limits
from megatron_ext.tokenizer import NullTokenizer
from tests import families as f
from tests.harness import UNTIED


def exported(flags):
    """The config, the model that it describes, and the servers that would run another."""
    model = resolve(parse(to_argv(flags)).values).model
    family, form = choose(model)
    wrong_in = {limit.server for limit in limits(family, model, NullTokenizer(99), None)}
    return to_hugging_face(form, 100, family), form, wrong_in


# The fields that their code reads for each family, with the values that these flags mean.
DECODER = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "vocab_size": 100}
DECODER |= {"intermediate_size": 92, "num_hidden_layers": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
DECODER |= {"rope_theta": 10_000, "rope_scaling": None, "tie_word_embeddings": True}
SILU = DECODER | {"hidden_act": "silu"}
WINDOWED, FULL = "sliding_attention", "full_attention"
ROUTED = {"num_experts": 8, "num_experts_per_tok": 2}
RECURRING = {"partial_rotary_factor": 0.25, "full_attention_interval": 3}
GPT_OSS = f.GPT_OSS | {"activation_func_clamp_value": 7}
READ = {
    "gpt2": (
        f.PLAIN_GPT,
        {"n_embd": 48, "n_inner": 192, "n_positions": 64, "n_ctx": 64, "activation_function": "gelu_new"}
        | {"layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    ),
    "gpt_neox": (
        f.NEOX,
        {"rotary_pct": 0.5, "partial_rotary_factor": 0.5, "rope_theta": 10_000, "use_parallel_residual": True},
    ),
    "llama": (
        f.PLAIN | f.LLAMA3 | UNTIED,
        SILU
        | {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False, "rope_theta": 500_000}
        | {
            "rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}
            | {"low_freq_factor": 1, "high_freq_factor": 4}
        },
    ),
    "mistral": (f.PLAIN | {"window_size": (63, 0)}, SILU | {"sliding_window": 64}),
    "qwen2": (
        f.QWEN2 | f.LINEAR,
        SILU | {"use_sliding_window": False, "rope_scaling": {"rope_type": "linear", "factor": 4}},
    ),
    "qwen3": (f.QWEN3, SILU | {"head_dim": 16, "sliding_window": None, "layer_types": [FULL] * 2}),
    "smollm3": (f.SMOLLM3, SILU | {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]}),
    "olmo2": (f.OLMO2, SILU),
    "olmo3": (
        f.OLMO3,
        SILU
        | {"num_hidden_layers": 5, "rope_theta": 500, "sliding_window": 5}
        | {"layer_types": [WINDOWED] * 3 + [FULL, WINDOWED]},
    ),
    "gemma3_text": (
        f.GEMMA3,
        DECODER
        | {"num_hidden_layers": 7, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
        | {"hidden_activation": "gelu_pytorch_tanh", "layer_types": [WINDOWED] * 5 + [FULL, WINDOWED]}
        | {
            "rope_parameters": {
                FULL: {"rope_type": "default", "rope_theta": 10_000},
                WINDOWED: {"rope_type": "default", "rope_theta": 100},
            }
        },
    ),
    "mixtral": (f.MIXTRAL, SILU | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 20}),
    "qwen3_moe": (
        f.QWEN3_MOE,
        SILU
        | ROUTED
        | {"head_dim": 16, "moe_intermediate_size": 20, "norm_topk_prob": True}
        | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "olmoe": (f.OLMOE, SILU | ROUTED | {"num_key_value_heads": 4, "intermediate_size": 20, "norm_topk_prob": False}),
    "deepseek_v3": (
        f.DEEPSEEK_V3,
        {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "first_k_dense_replace": 1}
        | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 2, "topk_group": 1, "norm_topk_prob": True}
        | {"routed_scaling_factor": 2.5, "moe_intermediate_size": 20, "n_shared_experts": 2, "hidden_act": "silu"}
        | {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8}
        # They give the latents' norms this epsilon, and transformers gives them 1e-6.
        | {"rms_norm_eps": 1e-6, "rope_interleave": True},
    ),
    "glm4_moe": (f.GLM_4_5, {"partial_rotary_factor": 0.5, "use_qk_norm": True, "first_k_dense_replace": 1}),
    "minimax_m2": (
        f.MINIMAX_M2,
        {"use_routing_bias": True, "scoring_func": "sigmoid", "rotary_dim": 6, "use_qk_norm": True},
    ),
    "gpt_oss": (GPT_OSS, {"swiglu_limit": 7, "sliding_window": 5, "layer_types": [WINDOWED, FULL]}),
    "qwen3_5_text": (f.QWEN3_5_DENSE, RECURRING),
    "qwen3_5_moe_text": (f.QWEN3_5_MOE, RECURRING | ROUTED),
    "qwen3_next": (f.QWEN3_NEXT, RECURRING | ROUTED | {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "nemotron_h": (
        f.NEMOTRON,
        {"n_groups": 2, "mamba_n_groups": 2, "rms_norm_eps": 1e-5, "hybrid_override_pattern": "ME*"},
    ),
}
# One goes out as a DeepSeek-V3, and only vLLM has the other.
assert READ.keys() == FAMILIES.keys() - {"kimi_k2", "olmo_hybrid"}


@pytest.mark.parametrize("kind", READ)
def test_a_config_has_what_they_read(kind):
    flags, expected = READ[kind]
    config, _, wrong_in = exported(flags)
    assert (config["model_type"], wrong_in) == (kind, set())
    assert {key: config.get(key, "absent") for key in expected} == expected


def test_a_deepseek_config_that_routes_otherwise_is_not_imported():
    with pytest.raises(InputError, match="scoring_func 'softmax'"):
        from_hugging_face(exported(f.DEEPSEEK_V3)[0] | {"scoring_func": "softmax"})


def test_an_epsilon_that_no_factor_makes_up_for_is_refused():
    with pytest.raises(InputError, match="--latent-norm-epsilon must be above it, such as 1e-6"):
        exported(f.DEEPSEEK_V3 | {"latent_norm_epsilon": 0.0})


def yarn_factors(server, config):
    """What a server puts on the rotated channels, and on the logits."""
    yarn = config["rope_scaling"]
    stated, mscale, all_dim = (yarn.get(key) for key in ("attention_factor", "mscale", "mscale_all_dim"))

    def gain(mscale):
        return 1 + 0.1 * mscale * math.log(yarn["factor"])

    if config["model_type"] == "deepseek_v3":
        on_logits = 1 if server == "vLLM" and stated == 1 else gain(all_dim or 0) ** 2
        return gain(1 if mscale is None else mscale) / gain(all_dim or 0), on_logits
    if server == "vLLM" and stated is not None:
        return stated, 1
    has_both = mscale and all_dim if server == "vLLM" else None not in (mscale, all_dim)
    return gain(mscale) / gain(all_dim) if has_both else gain(1), 1


@pytest.mark.parametrize("server", ["vLLM", "SGLang"])
@pytest.mark.parametrize("flags", [f.PLAIN, f.DEEPSEEK_V3], ids=["llama", "deepseek"])
@pytest.mark.parametrize(("mscale", "all_dim"), [(1, 0), (1, 1), (0, 0), (2, 0), (0.8, 1.2), (0, 1)])
def test_yarn_has_our_factors(server, flags, mscale, all_dim):
    config, form, wrong_in = exported(flags | f.STRETCHED | {"mscale": mscale, "mscale_all_dim": all_dim})
    attention = describe(form, 0).blocks[0].attention
    on_logits = attention.softmax_scale * math.sqrt(6 + 4) if form.multi_latent_attention else 1
    assert yarn_factors(server, config) == pytest.approx((attention.rope.yarn.gain, on_logits))
    assert server not in wrong_in


BOTH, ALL = {"SGLang", "llama.cpp"}, {"vLLM", "SGLang", "llama.cpp"}
PASSED_OVER = {
    "window": (f.PLAIN | f.WINDOW, BOTH),
    "some-windows": (f.QWEN3 | f.WINDOW | {"window_attn_skip_freq": "2"}, ALL),
    "olmo3-pattern": (f.OLMO3 | {"window_attn_skip_freq": "2"}, {"llama.cpp"}),
    "olmo3-base": (f.OLMO3 | {"window_rotary_base": 100}, BOTH),
    "neox-base": (f.NEOX | {"rotary_base": 500}, {"llama.cpp"}),
    "neox-scaled": (f.NEOX | f.LINEAR, {"llama.cpp"}),
    "mixtral-scaled": (f.MIXTRAL | f.LINEAR, {"SGLang"}),
    "gemma3-scaled": (f.GEMMA3 | f.LINEAR, {"SGLang"}),
    "deepseek-linear": (f.DEEPSEEK_V3 | f.LINEAR, ALL),
    "deepseek-unrounded": (f.DEEPSEEK_V3 | f.STRETCHED | {"no_yarn_correction_range_round_to_int": True}, ALL),
    "experts-geglu": (f.MIXTRAL | {"swiglu": None, "activation": "geglu"}, ALL),
    "mlp-biases": (f.PLAIN | {"disable_bias_linear": None}, {"SGLang"}),
    "dense-layers": (f.QWEN3_MOE | {"moe_layer_freq": "[0,1]"}, BOTH),
    "olmoe-renormalized": (f.OLMOE | {"moe_router_pre_softmax": None}, BOTH),
    "olmoe-epsilon": (f.OLMOE | {"norm_epsilon": 1e-6}, BOTH),
    "dense-layer-and-predictor": (f.QWEN3_MOE | {"moe_layer_freq": "[0,1]", "mtp_num_layers": 1}, BOTH),
    "gpt-oss-clamp": (f.GPT_OSS, {"vLLM", "llama.cpp"}),
    "gpt-oss-epsilon": (GPT_OSS | {"norm_epsilon": 1e-6}, {"vLLM"}),
    "gpt-oss-pattern": (GPT_OSS | {"window_attn_skip_freq": "[0,1]"}, {"vLLM", "llama.cpp"}),
    "glm-share": (f.GLM_4_5 | {"rotary_percent": 1.0}, {"llama.cpp"}),
    "qwen3-next-pre-softmax": (f.QWEN3_NEXT | {"moe_router_pre_softmax": True}, {"llama.cpp"}),
    "gpt2-untied": (f.PLAIN_GPT | UNTIED, {"SGLang"}),
}


@pytest.mark.parametrize("name", PASSED_OVER)
def test_what_a_server_passes_over_is_known(name):
    flags, servers = PASSED_OVER[name]
    assert exported(flags)[2] == servers
