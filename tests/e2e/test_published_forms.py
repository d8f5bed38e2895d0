"""Models as their makers publish them: quantized, beside a vision tower, or under another model_type."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests import families
from tests.distributed.test_families import RUN
from tests.harness import command, train

MODELS = families.DENSE | families.WITH_EXPERTS | families.HYBRIDS
TOKENS = torch.arange(3, 23)[None]


def saved(name, folder, **fields):
    kind, usual = MODELS[name]
    (model := families.random_model(kind, usual | fields)).save_pretrained(folder)
    return model, load_file(folder / "model.safetensors")


def rewrite(folder, tensors, **fields):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def through_a_checkpoint(source, folder):
    said = command("import-hf", source, "--save", folder / "c")
    command("export-hf", folder / "c", "--output", folder / "out", "--dtype", "fp32", *families.TRANSFORMERS_ONLY)
    return said, {name: x for path in folder.glob("out/*.safetensors") for name, x in load_file(path).items()}


# The blocks are cut short at the matrices' edges.
FP8 = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "_scale_inv", (16, 32)),
    "rows": ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 999)),
    "powers": ({"quant_method": "fp8", "weight_block_size": [16, 32], "scale_fmt": "ue8m0"}, "_scale_inv", (16, 32)),
    "whole": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (999, 999)),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FP8)
def test_weights_in_fp8_come_in_times_their_scales(form, tmp_path):
    (settings, ending, (rows, columns)), (_, tensors) = FP8[form], saved("minimax-m2", tmp_path / "hf")
    expected, stored = dict(tensors), dict(tensors)
    for name in (name for name in tensors if "proj" in name or "experts" in name):
        weight = stored[name] = (100 * tensors[name]).to(torch.float8_e4m3fn)
        scales = stored[name + ending] = torch.rand(-(-len(weight) // rows), -(-weight.shape[1] // columns)) / 50
        if form == "powers":
            stored[name + ending] = torch.randint(118, 124, scales.shape, dtype=torch.uint8)
            scales = stored[name + ending].view(torch.float8_e8m0fnu).float()
        whole = torch.kron(scales, torch.ones(min(rows, len(weight)), columns))[: len(weight), : weight.shape[1]]
        expected[name] = (weight.float() * whole).bfloat16().float()
    rewrite(
        tmp_path / "hf",
        stored | {"model.layers.0.self_attn.q_proj.input_scale": torch.ones(())},
        quantization_config=settings,
    )
    said, exported = through_a_checkpoint(tmp_path / "hf", tmp_path)
    assert "stored in bf16" in said and "left out 1 tensor with the scales of activations" in said
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()

    name = "model.layers.1.self_attn.q_proj.weight"
    for broken, cause in (
        ({name + ending: torch.ones(7, 7)}, "its scales are [7, 7]"),
        ({}, "without its scales"),
        ({name: expected[name], name + ending: stored[name + ending]}, "and not in FP8"),
    ):
        rewrite(tmp_path / "hf", {n: x for n, x in stored.items() if n != name + ending} | broken)
        assert cause in command("import-hf", tmp_path / "hf", "--save", tmp_path / "no", status=2)


def test_experts_in_mxfp4_come_in_as_transformers_unpacks_them(tmp_path):
    _, expected = saved("gpt-oss", tmp_path / "hf", hidden_size=64, intermediate_size=32)
    stored = dict(expected)
    for name in (name for name, tensor in expected.items() if tensor.dim() == 3):
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(115, 130, blocks.shape[:3], dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    rewrite(tmp_path / "hf", stored, quantization_config={"quant_method": "mxfp4"})
    torch.testing.assert_close(through_a_checkpoint(tmp_path / "hf", tmp_path)[1], expected, rtol=0, atol=0)


def test_kimi_k2_goes_out_as_the_deepseek_v3_that_it_is(tmp_path):
    yarn = families.YARN | {"beta_fast": 1, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    model, tensors = saved("moonlight", tmp_path / "hf", q_lora_rank=12, rope_scaling=yarn)
    rewrite(tmp_path / "hf", tensors, model_type="kimi_k2")
    (tmp_path / "hf/tiktoken.model").write_text("IQ== 0\n")
    torch.testing.assert_close(through_a_checkpoint(tmp_path / "hf", tmp_path)[1], tensors, rtol=0, atol=0)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits)
    assert (tmp_path / "out/tiktoken.model").exists()


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 4}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]}
TOWERS = {
    "qwen3.5-moe": ("qwen3_5_moe", {"rope_parameters": MROPE}, TOWER | {"out_hidden_size": 48}),
    "gemma3": ("gemma3", {}, TOWER | {"image_size": 64}),
    "qwen3.5": ("qwen3_5", {}, TOWER | {"out_hidden_size": 48}),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", TOWERS)
def test_a_vision_tower_goes_out_again_after_training(name, tmp_path):
    kind, fields, tower = TOWERS[name]
    text = families.SIZES | MODELS[name][1] | fields
    tied = {"tie_word_embeddings": name != "qwen3.5-moe"}
    config = AutoConfig.for_model(kind, text_config=text | tied, vision_config=tower, **tied)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "hf")
    (tmp_path / "hf/preprocessor_config.json").write_text("{}")
    assert "for images will not be trained" in command("import-hf", tmp_path / "hf", "--save", tmp_path / "c")
    flags = RUN | {"load": tmp_path / "c", "save": tmp_path / "run", "train_iters": 1, "lr": 0}
    assert f"gives a {type(model).__name__}" in train(flags).output
    command("export-hf", tmp_path / "run", "--output", tmp_path / "out", *families.TRANSFORMERS_ONLY)
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits)
    assert fields.items() <= exported.config.text_config.to_dict().items()
    assert (tmp_path / "out/preprocessor_config.json").exists()
