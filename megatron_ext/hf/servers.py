"""What vLLM, SGLang and llama.cpp pass over in a model's files, so that they would run another model. No torch import.

Each has code of its own for a family, and that code fixes much that `transformers` reads from config.json. The releases
that this describes are in docs/models.md. What a server itself refuses with an error need not be listed.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.architecture import describe
from megatron_ext.architecture.feed_forward.activations import activation_of
from megatron_ext.architecture.rope import rope_of, yarn_gain
from megatron_ext.config.schema import Model
from megatron_ext.hf.family import Family
from megatron_ext.tokenizer import HUGGING_FACE_FILE, Tokenizer, conversion

VLLM, SGLANG, LLAMA_CPP = "vLLM", "SGLang", "llama.cpp"
SERVERS = (VLLM, SGLANG, LLAMA_CPP)
# Families, as llama.cpp's converter groups them.
_LLAMAS = ("llama", "mistral", "mixtral", "smollm3")
_QWENS = ("qwen2", "qwen3")
# Those of the published models, where that is not SwiGLU.
_ACTIVATIONS = {"gpt2": "gelu", "gpt_neox": "gelu", "gemma3_text": "geglu"}
_ACTIVATIONS |= {"gpt_oss": "quick-geglu", "nemotron_h": "squared-relu"}
# What llama.cpp's converter takes under transformers 5, which hides the config's own share from it.
_ROTARY_SHARES = {"glm4_moe": 0.5} | dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), 0.25)


@dataclass(frozen=True)
class Limit:
    server: str
    # The rest of a sentence that begins with the server's name.
    reason: str


def limits(family: Family, model: Model, tokenizer: Tokenizer, sentencepiece: bytes | None) -> list[Limit]:
    """`sentencepiece` is the export's tokenizer.model."""
    kind = family.model_type.replace("kimi_k2", "deepseek_v3")
    found = [limit for check in (_layers, _rope, _mlp, _others) for limit in check(kind, model)]
    return found + [Limit(LLAMA_CPP, reason) for reason in _splitting(kind, model, tokenizer, sentencepiece)]


def _each(reason: str, servers: dict[str, bool]) -> Iterator[Limit]:
    return (Limit(server, reason) for server, applies in servers.items() if applies)


def _all_but_every(period: int, model: Model) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(model.num_layers)]


def _layers(kind: str, model: Model) -> Iterator[Limit]:
    attentions = [block.mixer for block in describe(model, 0).blocks]
    windowed = [attention.window is not None for attention in attentions]
    if period := {"gemma3_text": 6, "olmo3": 4, "gpt_oss": 2}.get(kind):
        if any(windowed) and windowed != _all_but_every(period, model):
            servers = {VLLM: kind == "gpt_oss" and not all(windowed), LLAMA_CPP: True}
            yield from _each(f"places the windows as --window-attn-skip-freq {period} does", servers)
    elif any(windowed) and model.window_size[0] + 1 < model.max_position_embeddings:
        servers = {VLLM: kind == "qwen3" and not all(windowed), SGLANG: kind != "smollm3", LLAMA_CPP: True}
        yield from _each("ignores --window-size", servers)
    if kind == "smollm3" and [attention.rope is not None for attention in attentions] != _all_but_every(4, model):
        yield Limit(LLAMA_CPP, "leaves RoPE out as --no-rope-freq 4 does")
    if kind == "olmo3" and any(windowed) and model.window_rotary_base not in (0, model.rotary_base):
        yield from _each("ignores --window-rotary-base", {SGLANG: True, LLAMA_CPP: True})


def _rope(kind: str, model: Model) -> Iterator[Limit]:
    if not model.rope:
        return
    rope, is_deepseek = rope_of(model, model.kv_channels, windowed=False), kind == "deepseek_v3"
    if model.rotary_percent != (share := _ROTARY_SHARES.get(kind, model.rotary_percent)):
        yield Limit(LLAMA_CPP, f"takes --rotary-percent to be {share}")
    if kind == "gpt_neox" and rope.base != 10_000:
        yield Limit(LLAMA_CPP, "takes --rotary-base to be 10000")
    if rope.linear_factor or rope.llama3_factor or rope.yarn:
        lacks_llama3 = bool(rope.llama3_factor) and kind not in _LLAMAS
        servers = {SGLANG: kind in ("mixtral", "gemma3_text"), LLAMA_CPP: kind == "gpt_neox" or lacks_llama3}
        yield from _each("ignores this scaling of RoPE", servers)
        if is_deepseek and not rope.yarn:
            yield from _each("takes any scaling of RoPE for --rope-type yarn", dict.fromkeys(SERVERS, True))
    if not (yarn := rope.yarn):
        return
    if not yarn.rounds_bounds:
        servers = {VLLM: is_deepseek, SGLANG: is_deepseek, LLAMA_CPP: True}
        yield from _each("ignores --no-yarn-correction-range-round-to-int", servers)
    if (yarn.beta_fast, yarn.beta_slow) != (32, 1):
        options = f"--yarn-beta-fast {yarn.beta_fast:g} --yarn-beta-slow {yarn.beta_slow:g}"
        yield Limit(LLAMA_CPP, f"has other betas for YaRN, unless it is started with {options}")
    if not is_deepseek and not math.isclose(yarn.gain, yarn_gain(yarn.factor, 1)):
        yield from _each("ignores --mscale and --mscale-all-dim", {VLLM: kind == "gpt_oss", LLAMA_CPP: True})


def _mlp(kind: str, model: Model) -> Iterator[Limit]:
    # The two forms of GELU differ by less than bf16 rounds, so they count as one.
    usual = _ACTIVATIONS.get(kind, "swiglu")
    if not activation_of(model).name.startswith(usual):
        in_vllm = bool(model.num_experts) or kind in ("mistral", "qwen3", "nemotron_h")
        servers = {VLLM: in_vllm, SGLANG: kind not in ("gpt_neox", "smollm3"), LLAMA_CPP: True}
        yield from _each(f"has only --activation {usual}", servers)
    if kind == "gpt_oss" and model.activation_func_clamp_value != 7:
        yield from _each("takes --activation-func-clamp-value to be 7", {VLLM: True, LLAMA_CPP: True})
    if kind == "llama" and not model.disable_bias_linear:
        yield Limit(SGLANG, "drops the MLP's biases, which --disable-bias-linear leaves out")
    if kind == "qwen3_moe" and not all(block.experts for block in describe(model, 0).blocks):
        yield from _each("ignores --moe-layer-freq", {SGLANG: True, LLAMA_CPP: True})
    if kind in ("qwen3_moe", "qwen3_next") and model.moe_router_pre_softmax:
        yield Limit(LLAMA_CPP, "ignores --moe-router-pre-softmax")
    if kind == "olmoe" and not model.moe_router_pre_softmax:
        yield from _each("always routes as --moe-router-pre-softmax does", {SGLANG: True, LLAMA_CPP: True})


def _others(kind: str, model: Model) -> Iterator[Limit]:
    if kind in ("gpt2", "gemma3_text") and not model.tied:
        yield Limit(SGLANG, "ignores --untie-embeddings-and-output-weights")
    if model.norm_epsilon != 1e-5:
        servers = {VLLM: kind == "gpt_oss", SGLANG: kind == "olmoe", LLAMA_CPP: kind == "olmoe"}
        yield from _each("takes --norm-epsilon to be 1e-5", servers)
    if kind == "olmo_hybrid":
        yield from _each("does not have this family", {SGLANG: True, LLAMA_CPP: True})
    if kind == "gemma3_text":
        # llama.cpp knows the largest Gemma 3 by its number of layers.
        width = model.hidden_size // model.num_attention_heads if model.num_layers == 62 else model.kv_channels
        if not math.isclose(model.softmax_scale or model.kv_channels**-0.5, width**-0.5, rel_tol=1e-6):
            yield Limit(LLAMA_CPP, f"takes --softmax-scale to be {width**-0.5:.7g}")


def _splitting(kind: str, model: Model, tokenizer: Tokenizer, sentencepiece: bytes | None) -> Iterator[str]:
    """How llama.cpp would split a text into other tokens. The converter itself refuses a tokenizer of other kinds."""
    if kind == "nemotron_h" and not model.num_experts and tokenizer.files() and tokenizer.encode([""]) == [[]]:
        option = "--override-kv tokenizer.ggml.add_bos_token=bool:false"
        yield f"puts a start token before each text, unless it is started with {option}"
    if not sentencepiece:
        definition = tokenizer.files().get(HUGGING_FACE_FILE)
        if kind in _LLAMAS and definition and json.loads(definition)["model"].get("byte_fallback"):
            yield "splits text otherwise, unless the tokenizer's folder has its tokenizer.model"
    elif kind in (*_LLAMAS, *_QWENS, "gemma3_text"):
        proto = conversion.read_proto(sentencepiece)
        spec, trainer = proto.normalizer_spec, proto.trainer_spec
        if trainer.model_type != trainer.BPE or spec.precompiled_charsmap or spec.remove_extra_whitespaces:
            yield "takes each SentencePiece model for a BPE that does not normalize its text"
        elif kind not in _LLAMAS and spec.add_dummy_prefix != (kind in _QWENS):
            option = f"--override-kv tokenizer.ggml.add_space_prefix=bool:{str(spec.add_dummy_prefix).lower()}"
            yield f"begins a text with other tokens, unless it is started with {option}"
