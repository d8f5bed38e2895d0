"""The flags of recurrent layers, multi-token prediction, sinks and clipping: what they mean, and what is refused."""

import sys
from types import SimpleNamespace

import pytest

from megatron_ext.architecture import architecture_of
from megatron_ext.common.errors import InputError
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.hf.config import choose
from megatron_ext.job import prepare
from megatron_ext.runtime import recurrent_kernels
from megatron_ext.validation import gpu_problems
from tests.harness import GPT, HYBRID, LATENT, LLAMA, MAMBA, ROOT, argv_of, layout, refusal

PATTERN = "hybrid_layer_pattern"
WRONG = [
    ({PATTERN: "M*X-"}, "has 'X'"),
    ({PATTERN: "M*|M-"}, "takes no |"),
    ({PATTERN: "M*M-/MM"}, "can only end in '/*-'"),
    ({PATTERN: "M*M-/*-", "mtp_num_layers": 2}, "once for each of --mtp-num-layers"),
    ({"is_hybrid_model": True}, "--is-hybrid-model asks for a hybrid"),
    ({"spec": ("mamba_layer_specs", "mamba_stack_spec")}, "--spec asks for a hybrid"),
    ({PATTERN: "M*"}, "lists 2 layers, and --num-layers is 4"),
    ({PATTERN: "M*E-"}, "need each other"),
    ({PATTERN: "M*M-"}, "--mamba-num-heads 1 is no multiple of --mamba-num-groups 8"),
    (MAMBA | {PATTERN: "M*M-"} | layout(tp=3), "--mamba-num-groups 2 is not divisible"),
    (HYBRID | {PATTERN: "G*G-"}, "both place the layers"),
    (MAMBA, "no effect without an M"),
    (HYBRID | {"linear_attention_freq": None}, "needs --linear-attention-freq"),
    (HYBRID | {"experimental_attention_variant": None}, "no effect without --experimental-attention-variant"),
    (HYBRID | {"linear_num_value_heads": 6}, "6 is no multiple of --linear-num-key-heads 4"),
    (LATENT | {"softmax_type": "learnable"}, "does not combine with --softmax-type"),
    ({"swiglu": None, "glu_linear_offset": 1}, "needs a gated activation"),
    ({"qk_clip": True, "qk_layernorm": True}, "would undo"),
    ({"qk_clip": True, "qk_clip_alpha": 1.5}, "at most 1"),
    (MAMBA | {"qk_clip": True, PATTERN: "M-M-"}, "has neither"),
    ({"mtp_num_layers": 12}, "looks past --seq-length 12"),
    ({"qk_clip_threshold": 30}, "no effect without --qk-clip"),
]


@pytest.mark.parametrize(("flags", "message"), WRONG, ids=[message for _, message in WRONG])
def test_it_is_refused_by_name(flags, message):
    assert message in refusal(LLAMA | flags)


def test_megatron_lms_words_for_a_hybrid_give_the_same_model():
    flags = LLAMA | MAMBA | {"num_layers": None}
    words = ["--is-hybrid-model", "--spec", "megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"]
    theirs = prepare([*argv_of(flags), *words, "--hybrid-override-pattern", "M*-/*-/*-"]).config
    assert theirs.model == prepare(argv_of(flags | {PATTERN: "M*-", "mtp_num_layers": 2})).config.model
    assert [len(block.branches) for block in architecture_of(theirs).layers] == [1, 1, 1, 2, 2]
    assert not prepare(argv_of(flags | {PATTERN: "M*-/*-", "mtp_num_layers": 0})).config.model.mtp_num_layers


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        (HYBRID | {"linear_attention_freq": 1}, "where every layer attends: --linear-attention-freq"),
        (MAMBA | {PATTERN: "MM--", "softmax_type": "learnable"}, "without a layer that attends: --softmax-type"),
    ],
)
def test_the_flags_of_a_layer_that_the_model_lacks_are_named(flags, note):
    assert any(note in one.text for one in prepare(argv_of(LLAMA | flags)).notes)


def test_a_typed_pattern_replaces_a_files_number_of_layers():
    assert parse(["--config", str(ROOT / "examples/tiny.yaml"), f"--{PATTERN}", "M*"]).values["num_layers"] == 2


def test_the_nearest_family_has_the_same_kinds_of_layer():
    with pytest.raises(InputError, match="The nearest is Nemotron-H"):
        choose(resolve(LLAMA | MAMBA | {PATTERN: "M-M*"}).model)


def test_a_pattern_may_begin_with_two_dashes_and_have_a_plugin():
    flags = LLAMA | MAMBA | {PATTERN: "--M*", "plugin": ROOT / "examples/convolution.py"}
    assert prepare(argv_of(flags)).config.model.hybrid_layer_pattern == "--M*"


@pytest.mark.parametrize(("name", "billions"), [("gpt-oss-20b", 20.91), ("nemotron3-nano", 31.58)])
def test_a_recipe_has_its_published_size(name, billions):
    values = parse(["--config", str(ROOT / f"examples/{name}.yaml")]).values
    assert round(architecture_of(resolve(values, vocab=values["vocab_size"])).parameters / 1e9, 2) == billions


def test_what_a_gpus_kernels_lack_is_refused(monkeypatch):
    def config(flags):
        return prepare(argv_of(flags)).config

    assert "256 or less" in next(gpu_problems(config(LLAMA | HYBRID | {"linear_key_head_dim": 300})))
    assert "no kernel with dropout" in next(
        gpu_problems(config(GPT | {"softmax_type": "learnable", "attention_dropout": 0.1}))
    )
    hybrid = config(LLAMA | HYBRID)
    monkeypatch.setattr(recurrent_kernels.importlib.util, "find_spec", lambda name: None)
    assert "'.[fla]'" in next(recurrent_kernels.missing_kernels(hybrid))
    for version, generation, is_wrong in (("3.6.0+git1", 9, True), ("3.7.1", 9, False), ("3.6.0", 8, False)):
        monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=version))
        assert any(recurrent_kernels.wrong_kernels(hybrid, generation)) == is_wrong
