"""Checkpoints of Megatron-LM, old and new, and folders in formats that are not read."""

import argparse
import math
import os
import pickle
import shutil
import signal

import pytest
import torch
from megatron.core.dist_checkpointing.strategies import torch as strategies
from torch.distributed.checkpoint import Metadata, SavePlan
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_ext.architecture import describe
from megatron_ext.architecture.rope import Rope
from megatron_ext.checkpoint import megatron_args
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.common.errors import InputError
from megatron_ext.config.resolve import resolve
from megatron_ext.job import prepare
from tests.distributed.test_checkpoints import Payload
from tests.harness import LATENT, LLAMA, ROOT, argv_of, command, refusal, train

MODEL = LLAMA | {"rotary_base": 500_000, "norm_epsilon": 1e-3, "train_iters": 1, "lr": 0}
RUN = {name: MODEL[name] for name in ("vocab_size", "mock_data", "micro_batch_size", "global_batch_size", "eval_iters")}
RUN |= {"train_iters": 1, "lr": 0, "finetune": True}
# As Megatron-LM names them.
ARGS = {name: value for name, value in MODEL.items() if name not in ("disable_bias_linear", "norm_epsilon")}
ARGS |= {"add_bias_linear": False, "add_qkv_bias": False, "layernorm_epsilon": 1e-3, "num_experts": None}
ARGS |= {"params_dtype": torch.float32, "exit_signal": signal.SIGTERM, "max_position_embeddings": 12}


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign")
    return path / "iter_0000001", train(MODEL | {"save": path}).values("loss")


def only_tensors(checkpoint, folder):
    ours = shutil.ignore_patterns("megatron_ext.json", "tokenizer")
    return shutil.copytree(checkpoint, folder / "c/iter_0000001", ignore=ours)


@pytest.fixture
def foreign(_trained, tmp_path):
    return only_tensors(_trained[0], tmp_path)


def store_args(checkpoint, **more):
    torch.save({"args": argparse.Namespace(**ARGS | more), "rng": [torch.ones(1)]}, checkpoint / "common.pt")


def test_the_arguments_are_taken_without_running_their_code(foreign, _trained, tmp_path):
    flags = RUN | {"load": foreign.parent, "use_checkpoint_args": True}
    assert "holds no arguments; remove it" in refusal(flags)
    store_args(foreign, trap=Payload(os.mkdir, str(tmp_path / "ran")))
    assert train(flags).values("loss") == _trained[1]
    assert not (tmp_path / "ran").exists()


def test_unasked_too_the_arguments_supply_the_model_and_other_flags_are_refused(foreign, _trained):
    store_args(foreign, softmax_type="vanilla", mscale_all_dim=1.0, moe_router_topk_scaling_factor=0, spec=["local"])
    flags = MODEL | RUN | {"load": foreign}
    assert train(flags | {"rotary_base": None, "norm_epsilon": None}).values("loss") == _trained[1]
    assert "--norm-epsilon is 1e-05 here, and 0.001 in" in refusal(flags | {"norm_epsilon": 1e-5})
    assert prepare(argv_of(flags | {"rotary_base": 10**6})).config.model.rotary_base == 10**6


def test_latent_attention_has_the_scale_and_the_rope_of_its_version():
    """By Megatron-LM's source: up to 0.13 --mscale scales the logits, and later --mscale-all-dim, under any RoPE."""
    args = ARGS | LATENT | {"rotary_scaling_factor": 40, "mscale": 0.7, "mscale_all_dim": 0.9, "use_rope_scaling": True}

    def attention(**more):
        return describe(resolve(megatron_args.parsed_flags(args | more)).model, 1).blocks[0].attention

    def scale(mscale):
        return pytest.approx((1 + 0.1 * mscale * math.log(40)) ** 2 / math.sqrt(10))

    old, new, plain = attention(), attention(rope_type=None), attention(rope_type="rope")
    assert (old.softmax_scale, old.rope.yarn.original_length) == (scale(0.7), 12)
    assert (new.softmax_scale, new.rope.yarn.original_length) == (scale(0.9), 4096)
    assert attention(rope_type=None, original_max_position_embeddings=6).rope.yarn.original_length == 6
    assert (plain.softmax_scale, plain.rope) == (scale(0.9), Rope(4, 500_000))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"rotary_interleaved": True}, "was trained with --rotary-interleaved, which is not built here"),
        (
            {"qk_l2_norm": True, "attn_logit_softcapping": 30.0},
            "was trained with --qk-l2-norm --attn-logit-softcapping,",
        ),
        ({"wide_residual_num_streams": 4}, "was trained with --wide-residual,"),
        ({"mtp_num_layers": 1}, "was trained with --mtp-num-layers, whose tensors lie otherwise than ours"),
        (
            {"num_experts": 4, "moe_router_load_balancing_type": ["sinkhorn"]},
            "--moe-router-load-balancing-type sinkhorn",
        ),
        ({"activation_func_clamp_value": 1.0}, "give the one that it applied, or 0"),
        ({"position_embedding_type": "mrope"}, "--position-embedding-type 'mrope' is not supported"),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32}, "give --rope-scaling-factor with the one that it had"),
    ],
)
def test_arguments_that_cannot_be_followed_are_named(foreign, more, expected):
    store_args(foreign, **more)
    assert expected in refusal(MODEL | RUN | {"load": foreign})


def test_a_fine_tune_drops_a_clamp_that_was_not_applied_and_adds_a_layer_that_predicts(foreign, _trained):
    store_args(foreign, activation_func_clamp_value=1e-3)
    flags = RUN | {"load": foreign, "activation_func_clamp_value": 0, "mtp_num_layers": 1}
    assert train(flags).values("loss") == pytest.approx(_trained[1], rel=1e-6)


@pytest.mark.parametrize("has_one", [False, True])
def test_a_router_has_a_bias_if_the_tensors_have_one(has_one, tmp_path):
    experts = {"num_experts": 4, "moe_router_load_balancing_type": "none"}
    trained = train(MODEL | experts | {"disable_bias_linear": None, "moe_router_bias": has_one, "save": tmp_path})
    store_args(theirs := only_tensors(tmp_path / "iter_0000001", tmp_path), **experts, add_bias_linear=True)
    assert train(RUN | {"load": theirs}).values("loss") == trained.values("loss")


def test_a_checkpoint_of_0_21(tmp_path):
    """That release's parser, GPTModel and dist_checkpointing wrote it. The loss is that of its own forward pass."""
    folder = shutil.copytree(ROOT / "tests/fixtures/megatron-0.21", tmp_path / "c")
    # Its training loop adds these.
    (folder / "iter_0000001/tokenizer").mkdir()
    (folder / "iter_0000001/run_config.yaml").touch()
    flags = RUN | {"load": folder, "vocab_size": 127, "micro_batch_size": 2, "global_batch_size": 2}
    assert prepare(argv_of(flags)).config.model.rope_scaling_factor == 32
    assert train(flags).values("loss") == pytest.approx([5.8620968], rel=1e-5)
    assert "not ours; --finetune takes its weights" in command("inspect", folder)


def test_a_hybrid_model_gets_one_error_with_or_without_arguments(foreign):
    flags = MODEL | RUN | {"load": foreign}
    config = prepare(argv_of(flags)).config
    store_args(foreign, hybrid_layer_pattern="*-*-", spec=["hybrid_layer_specs", "stack"], mtp_num_layers=1)
    message = refusal(flags)
    assert "holds megatron-core's HybridModel" in message
    assert "problems" not in message
    index = pickle.loads((foreign / ".metadata").read_bytes())
    tensors, old, new = index.state_dict_metadata, "decoder.final_layernorm.weight", "decoder.final_norm.weight"
    tensors[new] = tensors.pop(old)
    places = index.storage_data
    places |= {MetadataIndex(new, key.offset): at for key, at in places.items() if key.fqn == old}
    (foreign / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(InputError, match="holds megatron-core's HybridModel"):
        Reader(foreign).check_shapes(config, None)


def test_an_index_of_megatron_core_0_11_to_0_15(foreign, _trained, monkeypatch):
    for name, base in (("MCoreMetadata", Metadata), ("MCoreSavePlan", SavePlan)):
        monkeypatch.setattr(strategies, name, type(name, (base,), {"__module__": strategies.__name__}), raising=False)
    index = strategies.MCoreMetadata(**vars(pickle.loads((foreign / ".metadata").read_bytes())))
    index.all_local_plans, index.mcore_data = [strategies.MCoreSavePlan([])], {}
    (foreign / ".metadata").write_bytes(pickle.dumps(index))
    monkeypatch.undo()
    assert train(MODEL | RUN | {"load": foreign}).values("loss") == _trained[1]


def test_rows_that_are_taken_for_padding_are_named(foreign):
    flags = MODEL | RUN | {"load": foreign, "vocab_size": 199}
    for output in (train(flags).output, command("check", *argv_of(flags))):
        assert "the last 3 of the embedding's rows are left out" in output


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["iter_0000010/mp_rank_00/model_optim_rng.pt"], "`torch` format (mp_rank_*); have Megatron-LM convert it"),
        (["mp_rank_00_001/model_optim_rng.pt"], "--ckpt-convert-format torch_dist"),
        (["global_step5/mp_rank_00_model_states.pt"], "is DeepSpeed's"),
        (["config.json", "model.safetensors"], "is a Hugging Face model; turn it into a checkpoint"),
    ],
)
def test_another_format_is_named_with_its_way_in(tmp_path, files, expected):
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert expected in refusal(MODEL | {"load": tmp_path})
    assert expected in command("inspect", tmp_path, status=2)
