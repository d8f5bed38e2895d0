"""One file for each family. A model that several can hold is exported as the first of them."""

from megatron_ext.hf.families import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    gpt2,
    gpt_neox,
    gpt_oss,
    kimi_k2,
    llama,
    minimax_m2,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    olmo3,
    olmo_hybrid,
    olmoe,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)

_DENSE = (gpt2, gpt_neox, llama, mistral, qwen2, qwen3, smollm3, olmo2, olmo3, gemma3)
_WITH_EXPERTS = (mixtral, qwen3_moe, olmoe, deepseek_v3, kimi_k2, glm4_moe, minimax_m2, gpt_oss)
_HYBRIDS = (qwen3_5, qwen3_5_moe, qwen3_next, olmo_hybrid, nemotron_h)
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in (*_DENSE, *_WITH_EXPERTS, *_HYBRIDS)}
