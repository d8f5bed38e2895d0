"""Kimi K2: DeepSeek-V3 under another model_type. transformers knows only DeepSeek's, so an export has that one."""

from dataclasses import replace

from megatron_ext.config.schema import Model
from megatron_ext.hf.families import deepseek_v3
from megatron_ext.hf.family import Fields


def write(model: Model) -> Fields:
    return deepseek_v3.write(model) | {"model_type": deepseek_v3.FAMILY.model_type}


FAMILY = replace(deepseek_v3.FAMILY, model_type="kimi_k2", title="Kimi K2", write=write)
