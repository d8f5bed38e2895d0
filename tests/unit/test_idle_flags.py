"""Values that ask for nothing are taken, and flags that would waste a run are not."""

import pytest

from megatron_ext.common.notes import Note
from megatron_ext.config.flag import spell
from megatron_ext.config.parse import parse
from megatron_ext.config.schema import FLAGS
from megatron_ext.job import prepare
from megatron_ext.planner import hardware
from tests.harness import (
    BF16_MOMENTS,
    EP_OVERLAP,
    EXPERTS,
    GPT,
    LATENT,
    LLAMA,
    argv_of,
    assert_same_run,
    command,
    layout,
    one_process,
    refusal,
    train,
)


def config_of(flags, *words):
    return prepare([*argv_of(flags), *words]).config


def test_every_number_that_is_off_by_default_takes_0_and_its_no_flag():
    numbers = [name for name, flag in FLAGS.items() if not flag.default and (flag.pattern or flag.kind in (int, float))]
    assert len(numbers) > 50
    for name in numbers:
        zero, off = parse([spell(name), "0"]), parse([spell(name), "1", spell(f"no_{name}")])
        assert (zero.problems, zero.values.get(name, 0) in (0, (0,))) == ([], True), name
        assert (off.problems, off.values, off.turned_off) == ([], {}, {name})


@pytest.mark.parametrize(
    "words",
    [
        "--exit-interval 0 --exit-duration-in-mins 0 --num-experts 0 --no-rope-freq 0 --save-interval 0 --loss-scale 0",
        "--rotary-seq-len-interpolation-factor 1 --window-size -1,0 --valid-data-path --test-data-path",
        "--moe-router-topk 0 --kv-lora-rank 0 --hysteresis 0 --profile-step-end -1 --muon-num-ns-steps 0",
        "--rope-scaling-factor 0 --moe-router-topk-scaling-factor 0 --moe-router-group-topk 0 --grad-reduce-in-bf16",
        "--recompute-granularity full --recompute-num-layers 0",
    ],
)
def test_these_ask_for_nothing(words):
    assert config_of(LLAMA, *words.split()) == config_of(LLAMA)


def test_false_in_a_config_file_turns_a_flag_off_and_null_leaves_it_to_the_checkpoint(tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        "hidden-dropout: false\nspike-factor: no\nfp8-format: null\nrotary-base: false"
    )
    parsed = parse(["--config", str(file)])
    assert (parsed.values, parsed.turned_off, parsed.problems) == ({"hidden_dropout": 0}, {"spike_factor"}, [])


def test_values_that_ask_for_nothing_beside_a_feature_that_is_on():
    assert config_of(GPT | {"clip_grad": -1}).optimizer.clip_grad == 0
    assert config_of(
        LLAMA | LATENT | {"rotary_scaling_factor": 40, "rotary_seq_len_interpolation_factor": 1}
    ).model.yarn
    assert "--moe-router-topk 0 is too small" in refusal(GPT | {"num_experts": 4, "moe_router_topk": 0})
    assert len(train(GPT | {"eval_interval": 0, "train_iters": 2}).values("valid_loss")) == 1


@pytest.mark.parametrize(
    ("flags", "switch"),
    [
        ({"num_query_groups": 2}, "--group-query-attention"),
        ({"rotary_base": 500_000}, "--position-embedding-type rope"),
        ({"position_embedding_type": "rope", "rotary_scaling_factor": 4}, "--rope-type yarn"),
        ({"position_embedding_type": "rope", "rope_scaling_factor": 32}, "--use-rope-scaling"),
        ({"window_attn_skip_freq": 2}, "--window-size"),
        ({"kv_lora_rank": 8}, "--multi-latent-attention"),
        ({"muon_momentum": 0.95}, "--optimizer muon"),
        ({"lr_wsd_decay_iters": 2}, "--lr-decay-style WSD"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forgotten_switch_is_refused_until_it_is_given_either_way(flags, switch):
    problem = refusal(GPT | flags)
    assert f"would have no effect without {switch}; give that too, or give " in problem
    off = problem.partition("or give ")[2].partition(" if you mean")[0]
    assert any(
        note.text.startswith(f"no effect without {switch}")
        for note in prepare([*argv_of(GPT | flags), *off.split()]).notes
    )


def test_a_harmless_flag_without_effect_is_noted():
    assert prepare(argv_of(GPT | {"sequence_parallel": True, "num_query_groups": 12})).notes == [
        Note("no effect without tensor parallelism: --sequence-parallel"),
        Note("no effect without --group-query-attention: --num-query-groups"),
    ]


@pytest.mark.parametrize("beta", [None, 0.999])
def test_a_moment_that_could_not_decay_in_bf16_is_refused(beta):
    assert "give --adam-beta2 0.99 or less, or --exp-avg-sq-dtype fp32" in refusal(
        GPT | BF16_MOMENTS | {"adam_beta2": beta}
    )


def test_experts_are_balanced_unless_the_user_says_otherwise():
    def weights(**flags):
        return config_of(GPT | {"num_experts": 4} | flags).loss.moe_aux_loss_coeff

    assert (weights(), weights(moe_aux_loss_coeff=0)) == ((0.01,), (0.0,))
    assert weights(moe_router_enable_expert_bias=True, moe_router_score_function="sigmoid") == (0.0,)


def test_a_rehearsal_leaves_the_run_its_backend_and_its_recipe(tmp_path):
    asked = {"transformer_impl": "transformer_engine", "fp8_recipe": "mxfp8"}
    kept = {"save": tmp_path, "load": tmp_path, "exit_interval": 1}
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "seq_length": 32}
    train(GPT | sizes | kept | asked | {"bf16": True, "fp8_format": "hybrid"})
    output = train(kept).output
    assert "this job uses --transformer-impl local\n" in output and "changed" not in output
    assert asked.items() <= prepare(argv_of(kept), runs_here=False).config.flags().items()


def test_a_cpu_rehearses_a_script_for_transformer_engine_and_a_gpu_needs_it(monkeypatch):
    flags = GPT | {"transformer_impl": "transformer_engine"}
    run = train(flags)
    assert "on CPUs this job uses --transformer-impl local" in run.output
    assert_same_run(run, one_process(GPT), loss=0, norm=0)
    assert "ok: nothing found" in command("check", *argv_of(flags), "--gpu", "h100-80gb", "--no-compile")
    monkeypatch.setattr(hardware, "detect", lambda: hardware.find("h100-80gb"))
    assert "pip install --no-build-isolation" in refusal(flags)


@pytest.mark.parametrize("name", [name for name, flag in FLAGS.items() if name.startswith("no_") and flag.kind is bool])
def test_a_switch_that_begins_with_no_has_its_opposite(tmp_path, name):
    opposite = spell(name.removeprefix("no_"))
    (tmp_path / "c.yaml").write_text(f"{opposite[2:]}: false\n")
    assert parse([spell(name), opposite]).values == {name: False}
    assert parse([opposite, "false"]).values == parse(["--config", str(tmp_path / "c.yaml")]).values == {name: True}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (layout(dp=2, ep=2, zero=2), "at ZeRO stages 2 and 3"),
        (layout(dp=2, ep=2, pp=2), "in a pipeline without --num-virtual-stages-per-pipeline-rank"),
        (layout(dp=2, ep=2, micro_batch_size=1, global_batch_size=2), "with one microbatch in a step"),
    ],
)
def test_an_overlap_that_cannot_act_names_its_cause(flags, reason):
    notes = prepare(argv_of(LLAMA | EXPERTS | EP_OVERLAP | flags)).notes
    assert Note(f"no effect {reason}: --overlap-moe-expert-parallel-comm") in notes
