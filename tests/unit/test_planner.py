import json
import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import own_jobs, published
from megatron_ext import validation
from megatron_ext.common import text
from megatron_ext.config.layout import describe_layout, stage_layers
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.mcore.config import core_config
from megatron_ext.planner import caveats, duration, hardware, memory, rates, report, search, shrink, timing
from megatron_ext.planner.advice import advice
from megatron_ext.planner.stages import stages_of
from tests.harness import GPT, LLAMA, ROOT, UNTIED, argv_of, command

BF16 = {"bf16": True, "attention_dropout": 0, "hidden_dropout": 0, "global_batch_size": 64}
GPT2 = BF16 | {
    "num_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "seq_length": 1024,
    "vocab_size": 50_256,
}
GPT2_XL = GPT2 | {"num_layers": 48, "hidden_size": 1600, "num_attention_heads": 25}
LLAMA_7B = GPT2 | UNTIED | {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "vocab_size": 31_999}
LLAMA_7B |= {"swiglu": True, "seq_length": 2048, "position_embedding_type": "rope"}
LLAMA_70B = LLAMA_7B | {"num_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "global_batch_size": 1024}


def plan(flags, gpus, gpu, *more):
    return json.loads(command("plan", *argv_of(flags), "--gpus", gpus, "--gpu", gpu, "--json", *more).splitlines()[-1])


def test_7b_on_small_cards_needs_zero_3_or_model_parallelism():
    plans = plan(LLAMA_7B, 8, "rtx4090-24gb")
    assert plans
    assert all(item["zero_stage"] == 3 or item["tp"] * item["pp"] > 1 for item in plans)


def test_gpt2_xl_on_two_small_cards():
    plain = [item for item in plan(GPT2_XL, 2, "24gb", "--all") if item["dp"] == 2 and not item["cpu_offload"]]
    assert {item["zero_stage"] for item in plain if item["fits"]} >= {3}
    assert not any(item["fits"] for item in plain if item["zero_stage"] == 0)
    (offloaded,) = plan(
        GPT2_XL | {"global_batch_size": 10, "micro_batch_size": 10, "recompute_granularity": "full"}, 1, "24gb"
    )
    assert offloaded["cpu_offload"]


def test_a_small_model_gets_plain_data_parallelism():
    plans = plan(GPT2 | {"global_batch_size": 512}, 8, "h100-80gb")
    assert [plans[0][key] for key in ("tp", "pp", "vpp", "dp", "zero_stage", "recompute")] == [1, 1, 1, 8, 0, "none"]
    speeds = [item["tokens_per_s_per_gpu"] for item in plans]
    slower = [speed for speed in speeds if 1.04 * speed < max(speeds)]
    assert speeds[-len(slower) :] == sorted(slower, reverse=True)


@pytest.mark.slow
def test_among_layouts_that_tie_it_takes_headroom_and_then_simplicity():
    machine, took_a_slower_one = hardware.Machine(hardware.find("h100")), 0
    for flags, gpus in ((LLAMA_70B, 64), (LLAMA_70B, 256), (LLAMA_7B, 8), (LLAMA_7B, 32), (GPT2_XL, 8)):
        plans = [plan for plan in search.ranked(flags, 32_000, gpus, machine) if plan.fits]
        least = min(plan.time.total for plan in plans)
        tied = [plan for plan in plans if plan.time.total <= 1.04 * least]
        roomiest = max(search.headroom(plan, machine) for plan in tied)
        assert plans[0] in tied
        assert search.headroom(plans[0], machine) == roomiest
        rivals = [plan for plan in tied if search.headroom(plan, machine) == roomiest]
        assert search.complexity(plans[0]) == min(map(search.complexity, rivals))
        took_a_slower_one += plans[0].time.total > least
    assert took_a_slower_one


@pytest.mark.mostly_slow
@pytest.mark.parametrize(("flags", "gpus"), [(LLAMA_7B, 8), (LLAMA_70B, 256), (GPT2, 16)])
def test_the_explanation_adds_up(flags, gpus):
    output = command("plan", *argv_of(flags), "--gpus", gpus, "--gpu", "h100")
    first, second = map(float, re.findall(r"step +([\d.]+) s", output)[:2])
    total, parts = re.search(r"The second takes (\S+) s a step(.*)", output).groups()
    assert float(total) == pytest.approx(second - first, abs=0.0025)
    assert sum(map(float, re.findall(r"([+-][\d.]+) in", parts))) == pytest.approx(float(total))


def test_it_says_what_was_held_fixed_and_what_that_costs(tmp_path):
    (tmp_path / "job.yaml").write_text("tensor-model-parallel-size: 4\nmicro-batch-size: 1\n")
    words = ["--config", tmp_path / "job.yaml", "--gpus", 8, "--gpu", "h100"]
    output = command("plan", *argv_of(GPT2), *words)
    assert "held fixed, as given: --tensor-model-parallel-size --micro-batch-size" in output
    speed = lambda item: item[0]["tokens_per_s_per_gpu"]  # noqa: E731
    gain = speed(plan(GPT2, 8, "h100")) / speed(plan(GPT2, 8, "h100", *words[:2]))
    assert f"size 4 --micro-batch-size 1; without them it could be {gain:.2f} times as fast" in output
    assert "--bf16" not in output
    assert "with --bf16 the same layout would be" in command("plan", *argv_of(GPT2 | {"bf16": None}), *words[2:])


PLAIN = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "micro_batch_size": 8, "zero_stage": 0}


def notes(flags, gpus=8, card="h100"):
    machine = hardware.Machine(hardware.find(card))
    best = search.ranked(flags, flags["vocab_size"] + 1, gpus, machine)[0]
    return [note.text for note in (*caveats.choices(flags, best, machine), *caveats.backing(best, machine))]


@pytest.mark.parametrize(
    ("costly", "named"),
    [
        ({}, None),
        ({"recompute_granularity": "full"}, "--recompute-granularity full"),
        ({"compile": False}, "--no-compile"),
        ({"overlap_grad_reduce": False, "global_batch_size": 128, "gpus": 16}, "--no-overlap-grad-reduce"),
        ({"cpu_offload": True, "zero_stage": 3}, "--cpu-offload"),
    ],
)
def test_it_names_the_one_flag_that_holds_a_job_back(costly, named):
    flags = GPT2_XL | PLAIN | {"zero_stage": 1, "global_batch_size": 256} | costly
    said = "\n".join(notes(flags, flags.pop("gpus", 8)))
    assert re.findall(r"held back by (.*?);", said)[:1] == [named] * bool(named), said
    assert ("that costs less than 5%" in said) == (named in (None, "--no-compile"))


def test_it_names_the_flags_that_keep_a_job_from_fitting():
    held = PLAIN | {"overlap_grad_reduce": True, "micro_batch_size": 1, "context_parallel_size": 1}
    said = "\n".join(notes(LLAMA_7B | held, card="a100-40gb"))
    named = re.findall(r"held back by (.*?); without that flag it would fit", said)
    assert sorted(named) == ["--pipeline-model-parallel-size 1", "--tensor-model-parallel-size 1", "--zero-stage 0"]


def test_it_offers_to_overlap_tp_where_that_pays():
    flags = LLAMA_7B | PLAIN | {"tensor_model_parallel_size": 8, "context_parallel_size": 1, "seq_length": 8192}
    flags |= {"num_layers": 2, "vocab_size": 999, "global_batch_size": 8}
    offers = [
        any("with --tp-comm-overlap" in n for n in notes(flags | more)) for more in ({}, {"tp_comm_overlap": True})
    ]
    assert offers == [True, False]
    said = "\n".join(notes(flags | {"tp_comm_overlap": True, "transformer_impl": "megatron"}))
    assert "held back by --transformer-impl megatron;" in said
    assert "--transformer-impl megatron launches more kernels" in said


def test_the_ranges_follow_from_the_measured_error():
    """After a change to the model of time, run `python -m benchmarks.published RUNS.csv --write` again."""
    measured, page = json.loads(published.MEASUREMENT.read_text()), (ROOT / "docs/planner.md").read_text()
    assert published.probe_speeds() == pytest.approx(measured["probe_speeds"], rel=0.01)
    assert measured["time_ratios"].keys() == duration.ERROR_FACTORS.keys()
    for kind, ratios in measured["time_ratios"].items():
        factor = duration.ERROR_FACTORS[kind]
        assert factor == pytest.approx(published.error_factor(ratios), abs=0.01)
        within = sum(1 / factor <= ratio <= factor for ratio in ratios)
        assert within >= 0.9 * len(ratios)
        assert f"| {len(ratios)} | {factor} | {within} |" in page


@pytest.mark.parametrize("name", own_jobs.JOBS)
def test_the_planner_is_within_a_tenth_of_each_modelled_step(name):
    """After a change to the trainer's speed or to an example, run `make bench DEVICE=null ARGS='own --write'` again."""
    assert own_jobs.modelled()[name]["layout"] == describe_layout(own_jobs.JOBS[name].config())
    assert published.own_ratios([name], hardware.find("h100")) == pytest.approx([1], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", own_jobs.EXAMPLES)
def test_each_example_has_a_layout_that_ties_with_the_fastest(name):
    job, machine = own_jobs.EXAMPLES[name], hardware.Machine(hardware.find("h100"))
    given, config = job.given(), job.config()
    free = {flag: value for flag, value in given.items() if flag not in search.LAYOUT_FLAGS}
    fastest = min(
        plan.time.total for plan in search.layouts(free, config.vocab, job.gpus, machine, offload=False) if plan.fits
    )
    assert memory.fullest(config, machine).with_room <= machine.usable_bytes
    assert timing.step_time(config, machine, stages_of(config)).total <= (1 + search.TIE) * fastest


def test_it_hides_the_transfers_of_experts_wherever_that_can_be():
    job, machine = own_jobs.EXAMPLES["qwen3-30b-a3b"], hardware.Machine(hardware.find("h100"))
    flags = job.given() | {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    del flags[switch := "overlap_moe_expert_parallel_comm"], flags["use_distributed_optimizer"]
    del flags["micro_batch_size"]
    plans = list(search.layouts(flags, flags["vocab_size"], job.gpus, machine))
    kinds = {(plan.config.memory.zero_stage, plan.config.microbatches > 1, switch in plan.flags) for plan in plans}
    assert kinds == {(stage, several, stage < 2 and several) for stage in range(4) for several in (False, True)}
    assert "held back by --no-overlap-moe-expert-parallel-comm;" in "".join(notes(job.given() | {switch: False}, 16))


def test_days_and_gpu_hours_come_as_a_range():
    flags = GPT2_XL | PLAIN | {"train_iters": 10**6}
    best, factor = plan(flags, 8, "a100")[0], duration.ERROR_FACTORS["dense"]
    days = 10**6 * sum(best["seconds"].values()) / 86_400
    assert [best["days"], *best["days_range"]] == pytest.approx([days, days / factor, days * factor])
    assert [best["gpu_hours"], *best["gpu_hours_range"]] == pytest.approx(
        [192 * days * n for n in (1, 1 / factor, factor)]
    )
    output = command("plan", *argv_of(flags), "--gpus", 8, "--gpu", "a100")
    shown = re.search(r"time +(\S+) days \((\S+) to (\S+)\), (\S+) GPU hours", output).groups()
    expected = [days, *best["days_range"], best["gpu_hours"]]
    assert [float(word.replace(",", "")) for word in shown] == pytest.approx(expected, rel=0.05)
    assert "may well fall outside" not in output
    assert "none of those runs used l40s-48gb" in "".join(notes(flags, card="l40s"))


PHASES = {
    "main": {"train_tokens": "100B", "recompute_granularity": "full"},
    "long": {"train_iters": 5000, "seq_length": 4096, "global_batch_size": 16, "micro_batch_size": 2},
}


def test_each_phase_of_a_recipe_is_planned_as_the_job_that_it_is(tmp_path):
    shared = GPT2 | PLAIN | {"position_embedding_type": "rope", "max_position_embeddings": 4096}

    def recipe(phases, *more, status=0):
        listed = [{"name": name} | own for name, own in phases.items()]
        (tmp_path / "r.yaml").write_text(json.dumps(shared | {"phases": listed}))
        return command("plan", "--config", tmp_path / "r.yaml", "--gpus", 8, "--gpu", "a100", *more, status=status)

    items = json.loads(recipe(PHASES, "--json").splitlines()[-1])
    firsts = [next(item for item in items if item["phase"] == name) for name in PHASES]
    assert firsts[1].items() >= plan(shared | PHASES["long"], 8, "a100")[0].items()
    assert firsts[0]["days"] == pytest.approx(100e9 / firsts[0]["tokens_per_s_per_gpu"] / 8 / 86_400)
    ends = [sum(first["gpu_hours_range"][end] for first in firsts) for end in (0, 1)]
    assert items[0]["total_gpu_hours_range"] == pytest.approx(ends)
    main, long, summary = recipe(PHASES).split("\n\n")[-3:]
    assert ("held back by --recompute-granularity full" in main, "--recompute" in long) == (True, False)
    assert float(re.search(r"in all +100.3B +(\S+)", summary)[1]) == pytest.approx(items[0]["total_days"], rel=0.05)
    too_large = {"long": PHASES["long"] | {"micro_batch_size": 512, "global_batch_size": 4096, "cpu_offload": False}}
    assert re.search(r"long .* no fit\nin all .* unknown", recipe(PHASES | too_large, "--all"))
    odd = {"long": PHASES["long"] | {"pipeline_model_parallel_size": 3}}
    assert "in phase 'long', the layout flags that are given hold it back" in recipe(PHASES | odd, status=2)


def test_no_range_promises_more_than_a_card_has_done_or_can_do():
    machine = hardware.Machine(hardware.find("h100"))

    def speeds(flags):
        best = search.ranked(flags | {"train_iters": 1000}, 50_257, 8, machine)[0]
        days = duration.days(best, machine.gpu)
        return best, [best.tokens_per_s_per_gpu * days.likely / end for end in (days.low, days.high)]

    assert speeds(GPT2 | PLAIN | {"global_batch_size": 512, "micro_batch_size": 64})[1][0] == pytest.approx(468_000)
    best, (fastest, slowest) = speeds(LLAMA_7B | {"num_layers": 4, "num_experts": 8} | PLAIN | {"zero_stage": 1})
    assert fastest * duration.flops_per_token(best.config) == pytest.approx(machine.gpu.matmul_share * 989e12)
    assert slowest == pytest.approx(best.tokens_per_s_per_gpu / duration.ERROR_FACTORS["with experts"])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("card", ["b200-180gb", "gb200-186gb", "l40s-48gb", "mi300x-192gb"])
def test_it_says_where_no_published_run_backs_a_card(card):
    output = command("plan", *argv_of(GPT2), "--gpus", 8, "--gpu", card)
    assert ("no published run backs" in output) == (card in ("l40s-48gb", "mi300x-192gb"))


def test_no_plan_promises_more_than_the_best_published_run(monkeypatch):
    monkeypatch.setattr(rates, "HALF_SPEED_WIDTH", 1)
    plans = search.ranked(GPT2 | {"global_batch_size": 512}, 50_257, 8, hardware.Machine(hardware.find("h100")))
    assert max(plan.tokens_per_s_per_gpu for plan in plans if plan.fits) == pytest.approx(468_000)


def test_over_a_slow_link_it_pipelines():
    def best(gigabytes):
        card = replace(hardware.find("h100"), network_bandwidth=gigabytes)
        return search.ranked(GPT2_XL, 50_257, 2, hardware.Machine(card, 1))[0].config

    assert (best(50).dp, best(0.1).parallel.pp) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("node", [4, 8])
def test_tp_stays_inside_a_node_because_it_is_faster(node):
    plans = [item for item in plan(LLAMA_70B, 256, "h100-80gb", "--gpus-per-node", node, "--all") if item["fits"]]
    assert max(plans, key=lambda item: item["tokens_per_s_per_gpu"])["tp"] <= node < max(item["tp"] for item in plans)


@pytest.mark.slow
def test_the_search_keeps_to_the_limits_that_its_page_states():
    machine = hardware.Machine(hardware.find("h100"))

    def offered(flags, gpus):
        return search.ranked(flags, 32_000, gpus, machine)

    configs = [plan.config for plan in offered(LLAMA_70B, 32)]
    assert max(config.parallel.tp for config in configs) == max(config.parallel.vpp for config in configs) == 8
    assert max(plan.config.batch.micro_batch_size for plan in offered(GPT2 | {"global_batch_size": 1024}, 1)) == 128
    assert min(16_384 // plan.config.parallel.cp for plan in offered(GPT2 | {"seq_length": 16_384}, 8)) == 4096
    plans, usable = offered(LLAMA_7B | {"num_experts": 4}, 8), 0.95 * (machine.gpu.memory_gib - 1.5) * 2**30
    on_the_card = [plan for plan in plans if not plan.config.memory.cpu_offload]
    assert all(plan.fits == (plan.memory.total + plan.memory.uneven_routing <= usable) for plan in on_the_card)
    assert {(plan.config.parallel.ep > 1, plan.memory.uneven_routing > 0) for plan in plans} == {
        (False,) * 2,
        (True,) * 2,
    }
    assert {plan.fits for plan in on_the_card} == {True, False}


def test_given_flags_are_held_fixed():
    fixed = {"tensor_model_parallel_size": 2, "use_distributed_optimizer": True, "micro_batch_size": 2}
    assert {(item["tp"], item["zero_stage"], item["micro_batch_size"]) for item in plan(GPT2 | fixed, 8, "a100")} == {
        (2, 1, 2)
    }


@pytest.mark.slow
def test_when_nothing_fits_it_says_how_many_would():
    output = command("plan", *argv_of(LLAMA_70B), "--gpus", 4, "--gpu", "a100-40gb")
    enough = int(output.split("The fewest that would is ")[1].split(".")[0])
    assert any(not item["cpu_offload"] for item in plan(LLAMA_70B, enough, "a100-40gb"))
    assert not any(not item["cpu_offload"] for item in plan(LLAMA_70B, enough // 2, "a100-40gb"))


@pytest.mark.slow
def test_the_text_gives_the_reasons():
    output = command("plan", "--config", ROOT / "examples/llama3-8b.yaml", "--gpus", 16, "--gpu", "h200")
    for expected in ("days", "activations", "exposed communication", "bubble", "Why the first wins", "--zero-stage 1"):
        assert expected in output


def test_a_gpu_from_a_file(tmp_path):
    file = tmp_path / "gpu.yaml"
    bandwidths = "memory_bandwidth: 1555\nlink_bandwidth: 300\nnetwork_bandwidth: 25\n"
    file.write_text(
        f"memory-gib: 40\ntflops: 312\nmatmul_share: {hardware.KNOWN['a100-40gb'].matmul_share}\n{bandwidths}"
    )
    described, known = plan(GPT2, 4, file), plan(GPT2, 4, "a100-40gb")
    assert [item | {"notes": []} for item in described] == [item | {"notes": []} for item in known]
    file.write_text("memory_gib: 40 GB\nflops: 312\n")
    output = command("plan", *argv_of(GPT2), "--gpus", 4, "--gpu", file, status=2)
    for expected in ("memory_gib must be a plain number", "unknown key 'flops'", "tflops is missing"):
        assert expected in output


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA H100 PCIe", None),
        ("CPU", None),
    ],
)
def test_cards_are_recognized(name, known):
    assert hardware.recognize(name) == hardware.KNOWN.get(known)


models = st.fixed_dictionaries(
    {
        "num_layers": st.integers(1, 14),
        "num_query_groups": st.sampled_from([1, 2, 3, 4, 12]),
        "seq_length": st.sampled_from([12, 10, 7]),
        "ffn_hidden_size": st.sampled_from([96, 90]),
        "global_batch_size": st.sampled_from([12, 16, 48]),
        "vocab_size": st.sampled_from([10, 202, 5000]),
    }
)


@pytest.mark.slow
@settings(max_examples=40)
@given(models, st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16]), st.randoms(use_true_random=False))
def test_the_trainer_accepts_every_layout_that_is_offered_and_its_shrunk_form(model, gpus, chance):
    flags = {name: value for name, value in (LLAMA | model).items() if name != "micro_batch_size"}
    plans = search.ranked(flags, flags["vocab_size"] + 1, gpus, hardware.Machine(hardware.find("h100")), wide_tp=True)
    for offered in plans:
        pasted = flags | parse(shlex.split(report.flags_of(offered))).values
        config = resolve(pasted, gpus, offered.config.vocab)
        assert config == offered.config
        assert [*validation.layout_problems(config), *validation.conflicts(config, pasted)] == []
    for offered in chance.sample(plans, min(5, len(plans))):
        assert core_config(offered.config, on_gpu=False).num_layers == model["num_layers"]
        _, layout, _ = shrink.shrink(offered.config, chance.randint(1, 16), on_cluster=False)
        small = resolve(layout, layout["nproc"], 251)
        assert [*validation.layout_problems(small), *validation.model_problems(small.model, layout)] == []


def test_the_last_stage_is_given_fewer_layers_for_a_large_vocabulary():
    flags = GPT2 | {"pipeline_model_parallel_size": 2, "num_virtual_stages_per_pipeline_rank": 1}
    best = search.ranked(flags, 50_257, 2, hardware.Machine(hardware.find("h100")))[0]
    first, last = (len(chunks[0]) for chunks in stage_layers(12, best.config.parallel))
    assert first > last


def test_check_reports_all_that_would_stop_a_job(tmp_path):
    flags = ["--config", ROOT / "examples/gpt3-175b.yaml", "--world-size", 1024, "--no-compile", "--vocab-size", 50_256]
    flags += ["--tokenizer-type", "NullTokenizer", "--tokenizer-model", ""]
    small_disk = lambda: setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**30))  # noqa: E731
    more = ["--gpu", "24gb", "--data-path", "absent", "--reset-attention-mask", "--attention-dropout", 0.1]
    output = command("check", *flags, "--save", tmp_path / "c", *more, status=2, before=small_disk)
    for expected in (
        "does not fit in each rtx4090-24gb",
        "needs room for 1 checkpoint of 1.9 TiB",
        "absent.idx",
        "with dropout",
    ):
        assert expected in output
    assert "ok: nothing found" in command("check", *flags, "--gpu", "h100-80gb", "--mock-data")
    assert "ok: nothing found" in command("check", *argv_of(GPT | {"save": tmp_path / "c", "load": tmp_path / "c"}))
    assert list(tmp_path.iterdir()) == []


def test_check_takes_the_fewest_ranks_that_have_room_for_the_experts():
    output = command("check", "--config", ROOT / "examples/mixtral-8x7b.yaml", "--mock-data", "--no-compile")
    assert "EP 8" in output and "on 8 ranks" in output


def test_the_advice_for_a_card_without_cudnn_s_kernel_counts_padded_values():
    config = own_jobs.EXAMPLES["deepseek-v3"].config()
    hopper, ampere = (hardware.Machine(replace(hardware.H100.gpu, compute_capability=own)) for own in (9, 8))
    unpadded, padded = (memory.fullest(config, machine).total for machine in (hopper, ampere))
    assert unpadded < padded
    assert f"about {text.size(padded)}" in advice(config, ampere) != advice(config, hopper)


@pytest.mark.parametrize(
    ("line", "recipe", "refusal"),
    [
        ("NVIDIA A100-SXM4-80GB, 81920, 8.0", "tensorwise", "NVIDIA A100-SXM4-80GB has no FP8"),
        ("NVIDIA H100 PCIe, 81559, 9.0", "mxfp8", "the card is NVIDIA H100 PCIe; use tensorwise or blockwise"),
        ("NVIDIA H100 PCIe, 81559, 9.0", "blockwise", None),
    ],
)
def test_check_knows_the_fp8_of_this_machine_s_card(tmp_path, monkeypatch, line, recipe, refusal):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    flags = GPT2 | {"mock_data": True, "lr": 1e-3, "train_iters": 1, "micro_batch_size": 1, "compile": False}
    flags |= {"fp8_format": "hybrid", "fp8_recipe": recipe}
    assert (refusal or "ok: nothing found") in command("check", *argv_of(flags), status=2 if refusal else 0)


@pytest.mark.parametrize(
    ("example", "gpus", "card", "recipe", "refusal"),
    [
        ("qwen3-30b-a3b", 32, "h100", "mxfp8", "--fp8-recipe mxfp8 needs Blackwell or later"),
        ("llama3-8b", 8, "a100", "tensorwise", "a100-80gb has no FP8"),
        ("deepseek-v3", 2048, "h100", "blockwise", "576 × 7168; change the model's widths or use --fp8-recipe tensor"),
    ],
)
def test_it_refuses_the_fp8_that_check_refuses(example, gpus, card, recipe, refusal):
    flags = own_jobs.example(example, fp8_format="e4m3", fp8_recipe=recipe, vocab_size=1000)
    assert refusal in command("plan", *argv_of(flags), "--gpus", gpus, "--gpu", card, status=2)


def test_it_names_the_layout_flags_that_have_no_effect():
    found = notes(GPT2 | {"overlap_moe_expert_parallel_comm": True, "fp8_recipe": "mxfp8"}, 1)
    assert "no effect without expert parallelism: --overlap-moe-expert-parallel-comm" in "".join(found)
    assert "no effect without --fp8-format: --fp8-recipe" in "".join(found)


def test_an_older_run_in_fp8_does_not_hold_a_plan_below_the_best_in_bf16():
    jobs = own_jobs.JOBS["qwen3-30b-a3b"], own_jobs.JOBS["qwen3-30b-a3b/fp8"]
    assert [search.published.best_speed(job.config(), hardware.H100.gpu) for job in jobs] == [13_011, 13_011]
