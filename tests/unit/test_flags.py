import dataclasses
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_ext import validation
from megatron_ext.architecture import architecture_of
from megatron_ext.common.errors import InputError
from megatron_ext.common.notes import Note
from megatron_ext.config import megatron_flags, reference
from megatron_ext.config.flag import spell
from megatron_ext.config.layout import stage_layers
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS, Batch
from megatron_ext.job import prepare
from megatron_ext.mcore.config import core_config
from tests.harness import GPT, LLAMA, OTHER_TOKENIZER, ROOT, argv_of, layout, refusal


def test_all_problems_come_together_without_torch():
    flags = GPT | layout(tp=5, pp=3) | {"global_batch_size": 13, "mock_data": None, "data_path": "nowhere"}
    program = "import sys, megatron_ext.__main__ as m; s = m.main(); assert 'torch' not in sys.modules; sys.exit(s)"
    argv = [sys.executable, "-c", program, "train", *argv_of(flags), "--hiden-dropout", "0"]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2
    for expected in (
        "unknown flag --hiden-dropout; did you mean --hidden-dropout?",
        "--num-attention-heads 12 is not divisible by --tensor-model-parallel-size 5; "
        "use --tensor-model-parallel-size 4 or 6, or --num-attention-heads 10 or 15",
        "or --num-layers 3 or 6, or --pipeline-model-parallel-size 2 or 4",
        "use --global-batch-size 12 or 15, or --micro-batch-size 1 or 13",
        "--data-path: nowhere.idx: no such file",
    ):
        assert expected in done.stderr


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"num_layers": "four"}, "--num-layers needs a whole number"),
        ({"num_layers": -4}, "must be at least 1"),
        ({"num_layers": None, "lr": None}, "required, but not given: --num-layers, --lr"),
        ({"lr": "nan"}, "--lr needs a number"),
        ({"hidden_dropout": 1}, "must be below 1"),
        ({"hidden_size": 50}, "use --hidden-size 48 or 60, or --num-attention-heads 10 or 25"),
        ({"position_embedding_type": "alibi"}, "choose from learned_absolute, rope, none"),
        ({"max_position_embeddings": 8}, "--seq-length 12 exceeds"),
        ({"tensor_model_parallel_size": 2}, "start 2 (on one machine, with --nproc)"),
        (layout(pp=2, vpp=2, micro_batch_size=4), "× PP 2, as interleaving needs"),
        (layout(pp=2, vpp=3), "--num-virtual-stages-per-pipeline-rank 2"),
        (layout(pp=2, decoder_first_pipeline_num_layers=4), "--decoder-first-pipeline-num-layers 3"),
        (layout(tp=4, sp=True, seq_length=10), "--seq-length 8 or 12"),
        (layout(dp=4, zero=3, zero_shard_size=3), "--zero-shard-size 2 or 4"),
        ({"rampup_batch_size": (6, 2, 10)}, "2 is not divisible by DP 1 × --micro-batch-size 3"),
        ({"rampup_batch_size": (4, 4, 10)}, "4 is not divisible by DP 1 × --micro-batch-size 3"),
        ({"activation": "relu6"}, "choose from gelu, swiglu, geglu, quick-geglu, squared-relu, or give the --plugin"),
        ({"activation": "geglu", "swiglu": True}, "both set the activation"),
        ({"window_size": 5}, "--window-size takes LEFT,0"),
        ({"window_size": "5,0", "window_attn_skip_freq": "[1,0]*3"}, "lists 6 layers, and --num-layers is 4"),
        ({"no_rope_freq": "__import__('os')"}, "--no-rope-freq needs a number, or a list"),
        ({"no_rope_freq": "[1]*9999*9999"}, "--no-rope-freq needs a number, or a list"),
        (LLAMA | {"use_rope_scaling": True, "rotary_seq_len_interpolation_factor": 2}, "each stretch RoPE"),
        ({"train_samples": 100}, "give the length of the run once"),
        ({"lr_warmup_samples": 5}, "use --lr-warmup-iters"),
        ({"lr_decay_style": "WSD"}, "needs --lr-wsd-decay-iters"),
        ({"min_lr": 1}, "--min-lr 1 exceeds --lr 0.002"),
        ({"bf16": True, "fp16": True}, "exclude each other"),
        ({"exp_avg_dtype": "bf16"}, "--use-precision-aware-optimizer"),
        ({"metrics_file": ROOT}, "is a folder"),
        ({"vocab_size": None}, "no tokenizer"),
        ({"mock_data": None}, "no data"),
    ],
)
def test_one_mistake_gives_one_message(change, expected):
    message = refusal(GPT | change)
    assert expected in message
    assert "problems" not in message


def test_spellings():
    words = "--lr 1 --lr=3e-4 --train-samples 220_000_000 --swiglu --no-swiglu --layernorm-epsilon 1e-6 --seq_length 8"
    words += " --use-rotary-position-embeddings --no-position-embedding --lr-wsd-decay-style 1-sqrt"
    assert parse(words.split()).values == {
        "lr": 3e-4,
        "train_samples": 220_000_000,
        "swiglu": False,
        "norm_epsilon": 1e-6,
        "seq_length": 8,
        "position_embedding_type": "rope",
        "lr_wsd_decay_style": "minus_sqrt",
    }
    assert "unknown flag --num-lay" in parse(["--num-lay", "2"]).problems[0]


def test_ignored_and_refused_flags_are_named():
    parsed = parse(
        [
            "--use-flash-attn",
            "--expert-tensor-parallel-size",
            "1",
            "--moe-expert-capacity-factor",
            "2",
            "--moe-pad-expert-input-to-capacity",
            "--fp4-format",
            "x",
        ]
    )
    assert parsed.notes == [
        Note("ignored, as they cannot change the result: --use-flash-attn --expert-tensor-parallel-size")
    ]
    (problem,) = parsed.problems
    assert "--moe-expert-capacity-factor --moe-pad-expert-input-to-capacity: dropping" in problem
    assert "--fp4-format: FP4" in problem
    assert "experts split over TP" in parse(["--expert-tensor-parallel-size", "2"]).problems[0]


def test_each_alias_leads_to_a_known_flag():
    targets = set(megatron_flags.RENAMED.values()).union(*megatron_flags.SWITCH_ALIASES.values())
    not_ours = [name for name in targets if name.replace("-", "_") not in FLAGS]
    assert [name for name in not_ours if not megatron_flags.is_ignored(name, ())] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_with_the_command_line_on_top(tmp_path, encoding):
    lines = ["lr: 3e-4", "num_layers: 010", "hidden-size: 64", "swiglu: yes", "split: [8, 1, 1]", "data-path: [1, a b]"]
    (tmp_path / "c.yaml").write_text("\r\n".join(["config-version: 1", *lines]), encoding)
    parsed = parse(["--hidden-size", "32", "--config", str(tmp_path / "c.yaml")])
    expected = {"lr": 3e-4, "num_layers": 10, "hidden_size": 32, "swiglu": True, "split": "8,1,1"}
    assert (parsed.values, parsed.problems) == (expected | {"data_path": ("1", "a b")}, [])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("lr: 1\nnum-layer: 2", "c.yaml:2: unknown flag --num-layer; did you mean --num-layers?"),
        ("model:\n  lr: 1", "c.yaml:1: keys cannot be nested"),
        ("lr: 1\n\tseed: [", "c.yaml:2: not valid YAML"),
        ("seed:", "c.yaml:1: seed has no value"),
        ("- lr", "c.yaml:1: expected lines such as"),
        ("config-version: 2", "upgrade megatron-ext"),
    ],
)
def test_yaml_errors_name_the_line(tmp_path, content, expected):
    (tmp_path / "c.yaml").write_text(content)
    assert expected in refusal(GPT, "--config", str(tmp_path / "c.yaml"))


@given(
    st.dictionaries(
        st.sampled_from(sorted(FLAGS)), st.sampled_from(["0", "1", "2", "7", "-1", "1e9", "", "x"]), max_size=4
    )
)
def test_any_flags_give_a_job_or_a_message(change):
    change.pop("tokenizer_model", None)  # a name would be looked up on the Hub
    try:
        job = prepare([*argv_of(LLAMA), *(word for name, value in change.items() for word in (spell(name), value))])
    except InputError as error:
        assert all("--" in problem for problem in error.problems)
    else:
        assert core_config(job.config, on_gpu=False).num_layers == job.config.model.num_layers


def test_megatrons_defaults():
    config = resolve({"hidden_size": 4096, "num_attention_heads": 32, "swiglu": True, "micro_batch_size": 2}, 4, 50_257)
    assert (config.model.ffn_hidden_size, config.model.kv_channels) == (10_880, 128)
    assert (config.batch.global_batch_size, config.padded_vocab) == (8, 50_304)
    assert [resolve({"disable_bias_linear": off}).model.gelu_form for off in (False, True)] == ["tanh", "exact"]


@pytest.mark.parametrize("pp", [2, 3, 4])
@pytest.mark.parametrize("vpp", [1, 2])
def test_layers_are_split_as_megatron_core_splits_them(pp, vpp):
    first, last = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
    embedding, loss = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
    compared = 0
    for ends in ({}, {first: 2}, {last: 4}, {first: 2, last: 2}, {embedding: True}, {embedding: True, loss: True}):
        for layers in range(1, 20):
            config = resolve(GPT | layout(pp=pp, vpp=vpp, num_layers=layers) | ends, pp)
            if list(validation.pipeline_problems(layers, config.parallel)) or (pp, vpp, len(ends)) == (2, 2, 2):
                continue
            core = core_config(config, on_gpu=False)
            for rank, chunks in enumerate(stage_layers(layers, config.parallel)):
                for stage, chunk in enumerate(chunks):
                    assert len(chunk) == get_num_layers_to_build(core, stage, rank)
                    assert chunk.start == get_transformer_layer_offset(core, stage, rank)
            compared += 1
    assert compared > 5


def test_ramp_and_run_length():
    batch = Batch(micro_batch_size=1, global_batch_size=8, rampup_batch_size=(2, 2, 12), train_samples=41)
    assert [batch.size_at(n) for n in (0, 3, 4, 8, 11, 12)] == [2, 2, 4, 6, 6, 8]
    assert batch.end() == (7, 2 + 2 + 4 + 6 + 8 + 8 + 8)
    assert dataclasses.replace(batch, train_samples=0, train_iters=3).end() == (3, 8)


@pytest.mark.parametrize(
    ("name", "ranks", "parameters"),
    [
        ("tiny", 1, 817_408),
        ("gpt2-124m", 8, 124_439_808),
        ("gpt3-175b", 1024, 174_604_259_328),
        ("llama3-8b", 8, 8_030_261_248),
        ("llama3-70b", 64, 70_553_706_496),
        ("olmo2-1b", 8, 1_484_916_736),
        ("smollm3-3b", 384, 3_075_098_624),
        ("qwen3-8b", 8, 8_190_735_360),
    ],
)
def test_examples_are_valid_and_have_the_published_sizes(name, ranks, parameters):
    flags = {"config": ROOT / f"examples/{name}.yaml", "mock_data": True}
    if name != "tiny":
        flags |= {"tokenizer_type": "SentencePieceTokenizer", "tokenizer_model": OTHER_TOKENIZER}
    if name.startswith("gpt"):  # the others state their vocabulary
        flags |= {"vocab_size": 50_257}
    config = prepare(argv_of(flags), ranks).config
    assert architecture_of(config).parameters == parameters


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference.markdown() + "\n", "run `make docs`"


def test_help_lists_every_flag_once():
    listed = re.findall(r"^  (--[\w-]+)", reference.help_text(()), re.MULTILINE)
    assert sorted(listed) == sorted(["--config", "--no-X", *map(spell, FLAGS)])
