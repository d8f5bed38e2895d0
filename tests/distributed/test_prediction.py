"""Multi-token prediction: against transformers' layer, into and out of each family, and in a fine-tune."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from megatron_ext.architecture import architecture_of
from megatron_ext.data import loader
from megatron_ext.training import trainer
from tests import families
from tests.distributed.test_families import first_step
from tests.distributed.test_reference_models import as_theirs
from tests.harness import DOCUMENTS, command, on_ranks, refusal, train

# Its experts are in the last layer, and so in those for multi-token prediction.
GLM = families.GLM_4_5 | {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.7, "moe_router_load_balancing_type": "none"}
GLM |= DOCUMENTS | {"moe_aux_loss_coeff": None, "vocab_size": 12, "seq_length": 20, "global_batch_size": 3}
ONE_STEP = {"train_iters": 1, "lr": 1e-2, "eval_iters": 0}


def exported(flags, folder):
    train(flags | ONE_STEP | {"save": folder / "c"})
    output = command("export-hf", folder / "c", "--output", folder / "hf", *families.TRANSFORMERS_ONLY)
    return load_file(folder / "hf/model.safetensors"), output


def their_layer(model, tensors, number):
    """With each parameter's names in the files."""
    layer = MtpLayer(model.config, type(model.model.layers[0]), type(model.model.norm), layer_idx=number)
    names = {}
    for name, tensor in layer.state_dict(keep_vars=True).items():
        name = f"model.layers.{number}." + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        if tensor.dim() == 3:
            start, matrices = name.rpartition(".")[0], ("down",) if "down" in name else ("gate", "up")
            names[tensor] = [f"{start}.{n}.{matrix}_proj.weight" for n in range(len(tensor)) for matrix in matrices]
        else:
            names[tensor] = [name]
        tensor.data = torch.cat([tensors[one] for one in names[tensor]]).view(tensor.shape)
    return layer, names


def losses_of(document, model, layers):
    """For each depth, those of all the places that have a token so far on in the document."""
    hidden = model.model(document[None, :-1]).last_hidden_state
    yield F.cross_entropy(model.lm_head(hidden[0]), document[1:], reduction="none")
    for depth, layer in enumerate(layers, 1):
        tokens = document[None, depth:-1]
        if not (length := tokens.shape[1]):
            yield torch.zeros(0)
            continue
        positions = torch.arange(length)[None]
        angles = model.model.rotary_emb(hidden, positions)
        hidden = layer(model.model.embed_tokens(tokens), hidden[:, :length], angles, None, positions, None)
        yield F.cross_entropy(model.lm_head(hidden[0]), document[depth + 1 :], reduction="none")


def compare(folder, before=None):
    tensors, _ = exported(GLM, folder)
    flags = GLM | ONE_STEP | {"load": folder / "c", "finetune": True}
    ((config, rows, measures, gradients),) = on_ranks(flags, first_step, before)
    model = AutoModelForCausalLM.from_pretrained(folder / "hf")
    layers, names = zip(*(their_layer(model, tensors, GLM["num_layers"] + depth) for depth in range(2)), strict=True)
    samples = np.concatenate([rows.tokens, rows.labels[:, -1:]], axis=1)
    documents = [
        one for sample in samples for one in np.split(sample, np.flatnonzero(sample == 12) + 1) if len(one) > 1
    ]
    assert len(documents) > len(samples)
    each = (losses_of(torch.from_numpy(document), model, layers) for document in documents)
    first, second, third = map(torch.cat, zip(*each, strict=True))
    found = [measures.loss, measures.terms["mtp_1_loss"], measures.terms["mtp_2_loss"]]
    assert found == pytest.approx([x.mean().item() for x in (first, second, third)], rel=1e-6), "the losses differ"
    ((first.sum() + 0.7 / 2 * (second.sum() + third.sum())) / len(first)).backward()
    ours = as_theirs(
        config, {key: torch.zeros(shape) for key, shape in architecture_of(config).shapes.items()} | gradients
    )
    names = names[0] | names[1] | {weight: [name] for name, weight in model.named_parameters() if weight.dim() < 3}
    for weight in (weight for weight in names if weight.requires_grad):
        gradient = torch.cat([ours[name] for name in names[weight]]).view(weight.shape)
        torch.testing.assert_close(gradient, weight.grad, rtol=1e-4, atol=1e-6, msg=names[weight][0])


def test_packed_documents_equal_transformers_layers_on_each_document_in_losses_and_gradients(tmp_path):
    compare(tmp_path)


@pytest.mark.slow
def test_a_prediction_across_a_documents_end_would_be_noticed(tmp_path):
    def forget_the_ends():
        trainer.looking_ahead = lambda rows, depths: loader.looking_ahead(replace(rows, ends=None), depths)

    with pytest.raises(AssertionError, match="the losses differ"):
        compare(tmp_path, forget_the_ends)


NAMED = {
    "Qwen3_5MoeForCausalLM": (families.QWEN3_5_MOE, "mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"),
    "Qwen3NextForCausalLM": (
        families.QWEN3_NEXT,
        "mtp.pre_fc_norm_hidden.weight",
        "mtp.layers.0.self_attn.q_proj.weight",
    ),
    "NemotronHForCausalLM": (families.NEMOTRON, "mtp.layers.0.eh_proj.weight", "mtp.layers.1.mixer.gate.weight"),
    "DeepseekV3ForCausalLM": (
        families.DEEPSEEK_V3,
        "model.layers.3.shared_head.head.weight",
        "model.layers.3.enorm.weight",
    ),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("class_name", NAMED)
def test_its_weights_go_out_and_come_in_again(class_name, tmp_path):
    flags, *names = NAMED[class_name]
    tensors, output = exported(flags | {"mtp_num_layers": 1}, tmp_path)
    assert class_name in output and tensors.keys() > set(names)
    assert "left out" not in command("import-hf", tmp_path / "hf", "--save", tmp_path / "again")
    command("export-hf", tmp_path / "again", "--output", tmp_path / "out", *families.TRANSFORMERS_ONLY)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), tensors, rtol=0, atol=0)
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (tmp_path / "hf/config.json").read_text()
    )

    is_predictor = ("mtp.", "model.layers.3.") if "Deepseek" in class_name else "mtp."
    save_file({n: x for n, x in tensors.items() if not n.startswith(is_predictor)}, tmp_path / "hf/model.safetensors")
    assert "is 1, but the model has the tensors of 0" in command(
        "import-hf", tmp_path / "hf", "--save", tmp_path / "lost"
    )


def test_a_fine_tune_adds_or_drops_its_layers_and_an_export_says_what_it_has_no_place_for(tmp_path):
    flags = families.PLAIN | {"mtp_num_layers": 1}
    tensors, output = exported(flags, tmp_path)
    assert "it has no place for 1 layer for multi-token prediction" in output
    assert not any("layers.2" in name for name in tensors)
    flags |= ONE_STEP | {"load": tmp_path / "c"}
    assert "give --finetune to change it" in refusal(flags | {"mtp_num_layers": 2, "train_iters": 2})
    more, none = (train(flags | {"finetune": True, "mtp_num_layers": count}) for count in (2, 0))
    assert "initializes 1 layer" in more.output and "leaves out 1 layer" in none.output
    assert more.values("loss") == pytest.approx(none.values("loss"), rel=1e-6)
    assert more.values("mtp_2_loss")[0] > 0 and not none.values("mtp_1_loss")
