"""Benchmark tasks on the live, sharded model, judged by the harness's own `--model hf`."""

import importlib.util
import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from megatron_ext.common.errors import InputError
from megatron_ext.config import schema
from megatron_ext.tasks.requests import Packing, Request
from megatron_ext.training.evaluation import Tasks
from tests import task_files, wandb_files
from tests.harness import DROPOUT, EXPERTS, GPT, LLAMA, ROOT, argv_of, command, layout, refusal, train
from tests.processes import Process

LENGTH = 48
# A Qwen3-MoE.
MOE = LLAMA | {key: EXPERTS[key] for key in ("num_experts", "moe_router_topk", "moe_ffn_hidden_size")}
MOE |= {"qk_layernorm": True}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return task_files.write(tmp_path_factory.mktemp("tasks"))


def theirs(model, tasks, folder, include_path=None):
    """The scores, the answer to each request, and the scores' standard errors."""

    def run():
        import lm_eval
        from lm_eval.tasks import TaskManager

        os.environ["DISABLE_MULTIPROC"] = "1"
        options = {"pretrained": str(model), "max_length": LENGTH, "dtype": "float32"}
        manager = TaskManager(include_path=include_path, include_defaults=False)
        found = lm_eval.simple_evaluate("hf", options, tasks, device="cpu", task_manager=manager, bootstrap_iters=1000)
        (folder / "theirs").write_bytes(pickle.dumps((found["results"], found["samples"])))

    Process(run).wait()
    results, samples = pickle.loads((folder / "theirs").read_bytes())

    def ending_in(ending):
        named = ((task, name, value) for task, metrics in results.items() for name, value in metrics.items())
        return {
            f"{task}/{name.removesuffix(ending)}": v for task, name, v in named if name.endswith(ending) and v != "N/A"
        }

    scores = {name: value for name, value in ending_in(",none").items() if "stderr" not in name}
    answers = {task: [one for doc in docs for (one,) in doc["resps"]] for task, docs in samples.items()}
    return scores, answers, ending_in("_stderr,none")


def ours(flags, tasks, folder, before=None):
    def keep_answers():
        from megatron_ext.tasks.suite import Suite

        real = Suite.scores

        def scores(suite, answers):
            result = real(suite, answers)
            found = {name: [one.resps[0] for one in task.instances] for name, task in suite._loaded["tasks"].items()}
            (folder / "ours").write_bytes(pickle.dumps(found))
            return result

        Suite.scores = scores
        if before:
            before()

    sizes = {"seq_length": LENGTH, "micro_batch_size": 1, "global_batch_size": 4}
    run = train(flags | sizes | {"eval_only": True, "eval_tasks": tasks}, before=keep_answers)
    return run.values("task_scores")[0], pickle.loads((folder / "ours").read_bytes()), run.values("task_stderr")[0]


def assert_alike(found, expected):
    assert found[1].keys() == expected[1].keys() == task_files.KINDS.keys()
    # GPT-2's logits lie near -100, where fp32 has steps of 1e-5, and each processor sums them in its own order.
    for task, answers in expected[1].items():
        assert np.array(found[1][task], float) == pytest.approx(np.array(answers, float), rel=5e-5, abs=2e-4), task
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert found[2] == pytest.approx(expected[2], rel=1e-4) and "last_word/perplexity" in found[2]


@pytest.mark.slow
def test_gpt2_under_tp2_and_pp2(tasks, tmp_path):
    command("import-hf", "openai-community/gpt2", "--save", tmp_path / "c")
    expected = theirs("openai-community/gpt2", tasks, tmp_path)
    assert_alike(ours({"load": tmp_path / "c"} | layout(tp=2, pp=2), tasks, tmp_path), expected)
    assert {greedy for _, greedy in expected[1]["last_word"]} == {True, False}


@pytest.fixture(scope="module")
def expert_model(tasks, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    train(MOE | corpus.flags | {"save": folder / "c", "seq_length": LENGTH, "tokenizer_type": "Llama2Tokenizer"})
    command("export-hf", folder / "c", "--output", folder / "hf")
    return {"load": folder / "c"}, theirs(folder / "hf", tasks, folder)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "parallel",
    [layout(dp=2, ep=2), layout(cp=2, pp=2, vpp=2, ep=2, zero=3, cp_comm_type="allgather")],
    ids=["ep2", "all-at-once"],
)
def test_an_expert_model(expert_model, parallel, tasks, tmp_path):
    flags, expected = expert_model
    assert_alike(ours(flags | parallel, tasks, tmp_path), expected)


def group(path, name, members, **more):
    metrics = [{"metric": "acc", "weight_by_size": True}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump({"group": name, "task": members, "aggregate_metric_list": metrics} | more))
    return path


def test_a_folder_of_groups_and_subfolders_has_the_harnesss_scores(expert_model, tmp_path):
    folder, kinds = tmp_path / "tasks", task_files.KINDS
    task_files.write(folder, {"choice": kinds["choice"]})
    task_files.write(folder / "words", {"last_word": kinds["last_word"] | {"tag": "of_words"}})
    task_files.write(folder / "words/long", {"rolling": kinds["rolling"]})
    group(folder / "words/inner.yaml", "inner", ["of_words"])
    group(folder / "board.yaml", "board", ["choice", "inner"])
    flags, _ = expert_model
    expected = theirs(flags["load"].with_name("hf"), ["board", "rolling"], tmp_path, str(folder))
    assert_alike(ours(flags, folder, tmp_path), expected)
    assert {"board/acc", "inner/acc"} <= expected[0].keys() and expected[2]["board/acc"] > 0


def test_which_tasks_the_words_and_the_files_name(tmp_path, monkeypatch):
    """In one process, since the harness takes seconds to import."""
    folder, kinds = tmp_path / "tasks", task_files.KINDS
    choice, last_word, rolling = task_files.write(folder)
    board = group(folder / "board.yaml", "board", ["choice", "last_word"])
    elsewhere = tmp_path / "elsewhere"
    other = group(elsewhere / "other.yaml", "other", ["choice"])
    fewer = group(tmp_path / "fewer/g.yaml", "fewer", ["choice"], num_fewshot=0)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TASKS", str(folder))
    data = {"data_files": {"test": ["$TASKS/facts.jsonl"]}, "cache_dir": "~/tasks/cache"}
    for name, content in {
        "own": {"include": "${TASKS}/choice.yaml", "task": "own", "dataset_kwargs": data},
        "typo": {"tasks": "typo"} | kinds["choice"],
    }.items():
        (tmp_path / "more").mkdir(exist_ok=True)
        (tmp_path / f"more/{name}.yml").write_text(yaml.safe_dump(content))

    def run():
        from lm_eval.tasks import TaskManager

        from megatron_ext.tasks import loading

        # The harness's own tasks take many seconds to list, and none of them is asked for.
        loading.TaskManager = lambda include_defaults: TaskManager(include_defaults=False)

        def load(*words):
            loaded, unused = loading.load(schema.Evaluation(eval_tasks=tuple(map(str, words))))
            return sorted(loaded["tasks"]), sorted(loaded["groups"]), [path.name for path in unused]

        def refused(*words):
            with pytest.raises(InputError) as caught:
                load(*words)
            return str(caught.value)

        assert load(board) == (["choice", "last_word"], ["board"], [])
        assert load(board, other, choice, rolling) == (["choice", "last_word", "rolling"], ["board", "other"], [])
        assert load(tmp_path / "more") == (["own"], [], ["typo.yml"])
        assert "its member choice is none of the harness's tasks" in refused(other)
        assert "has the task choice with other settings" in refused(board, fewer, choice)
        assert "both define last_word" in refused(last_word, shutil.copy(last_word, elsewhere))
        assert "a member of itself" in refused(group(elsewhere / "loop.yaml", "loop", ["loop"]))
        assert "a list under `task`" in refused(group(elsewhere / "label.yaml", "label", "name"))
        del os.environ["TASKS"]
        assert "own.yml: the variable TASKS is not set" in refused(tmp_path / "more")

    Process(run).wait()


def test_scores_that_cannot_be_worked_out_fail_an_evaluation(expert_model, tasks):
    def with_hopeless_answers():
        Tasks.answers = lambda self, goes_on: [(-1e9, False)] * len(self.suite.requests)

    flags = expert_model[0] | {"eval_only": True, "eval_tasks": tasks[1], "micro_batch_size": 1}
    assert "could not be scored: OverflowError" in train(flags, status=1, before=with_hopeless_answers).output


def test_requests_that_saw_each_other_would_be_noticed(expert_model, tasks, tmp_path):
    def without_boundaries():
        real = Packing.batch
        Packing.batch = lambda *args: (replace((batch := real(*args))[0], documents=None), batch[1])

    flags, expected = expert_model
    found = ours(flags, tasks, tmp_path, without_boundaries)
    with pytest.raises(AssertionError, match=r"^(choice|last_word|rolling)"):
        assert_alike(found, expected)


def test_with_a_plugins_parts_each_request_has_a_row(corpus, tasks, tmp_path):
    """Its wrappers change no value."""
    flags, found = GPT | corpus.flags | {"seq_length": LENGTH, "train_iters": 3}, []
    for name, plugin in (("plain", {}), ("wrapped", {"plugin": ROOT / "tests/plugins/scan.py", "scan_heads": 0})):
        train(flags | plugin | {"save": tmp_path / name})
        found.append(ours(plugin | {"load": tmp_path / name}, tasks, tmp_path))
    assert_alike(*found)


@pytest.mark.slow
def test_a_run_with_tasks_is_bit_identical_to_one_without(corpus, tasks, tmp_path):
    flags = (
        LLAMA | EXPERTS | DROPOUT | corpus.flags | layout(pp=2, dp=2, ep=2, zero=1, seq_length=LENGTH, train_iters=5)
    )
    folder = os.path.dirname(tasks[0])
    more = {"eval_tasks": folder, "eval_tasks_interval": 2, "eval_tasks_limit": 3, "wandb_project": "p"}
    run = train(flags | more | {"save": tmp_path / "with"}, before=lambda: os.environ.update(WANDB_MODE="offline"))
    plain = train(flags | {"save": tmp_path / "without"})

    for field in ("loss", "grad_norm", "valid_loss"):
        assert run.values(field) == plain.values(field)
    manifests = (json.loads(path.read_text()) for path in tmp_path.glob("*/iter_*/megatron_ext.json"))
    first, second = ({k: v for k, v in one["files"].items() if k.endswith("distcp")} for one in manifests)
    assert first == second
    scores = [(r["iteration"], r["task_scores"]["last_word/perplexity"]) for r in run.records if "task_scores" in r]
    rows, name = wandb_files.read(tmp_path / "with")[2], "task_scores/last_word/perplexity"
    assert [(row["iteration"], row[name]) for row in rows if name in row] == scores
    assert [iteration for iteration, _ in scores] == [2, 4, 5] and len({score for _, score in scores}) == 3
    command("plot", run.metrics, "--output", tmp_path / "p.svg", "--panels", "task")
    assert "task: rolling/bits_per_byte" in (tmp_path / "p.svg").read_text()


def check(corpus, *tasks, status=2, before=None):
    flags = GPT | corpus.flags | {"seq_length": LENGTH, "eval_tasks": list(map(str, tasks))}
    return command("check", *argv_of(flags), status=status, before=before)


@pytest.mark.slow
def test_check_loads_the_tasks_and_names_what_is_wrong(corpus, tasks, tmp_path):
    choice = task_files.KINDS["choice"]
    wrong = {
        "export-hf": {"output_type": "generate_until", "doc_to_target": "label"},
        "no_such_column": choice | {"doc_to_text": "{{no_such_column}}"},
        "gone.jsonl": choice | {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "gone.jsonl")}}},
        "more than --seq-length": task_files.KINDS["last_word"] | {"doc_to_target": "{{question}}"},
    }
    for words, fields in wrong.items():
        assert words in check(corpus, *task_files.write(tmp_path, {"t": fields}))
    (tmp_path / "t.yaml").write_text("task: [\n")
    assert "line 2" in check(corpus, tmp_path / "t.yaml")
    assert "check the path" in check(corpus, tmp_path / "absent.yaml")
    assert "3 tasks: " in check(corpus, *tasks, status=0)
    assert "reads text" in refusal(GPT | {"eval_tasks": tasks})


@pytest.mark.slow
def test_a_task_by_name_with_no_network_fails_in_check(corpus, tmp_path):
    def offline():
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path))

    assert "with no network, first run" in check(corpus, "hellaswag", before=offline)


def test_a_bad_task_ends_all_ranks_before_the_first_step(corpus, tmp_path):
    files = task_files.write(tmp_path, {"t": {"output_type": "generate_until"}})
    run = train(GPT | corpus.flags | layout(dp=2, eval_tasks=files), status=2)
    assert run.output.count("export-hf") == 1 and not run.records


def test_without_the_extra_it_says_how_to_install_it(corpus, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "megatron-ext[eval]" in refusal(GPT | corpus.flags | {"eval_tasks": "hellaswag"})


@given(st.lists(st.integers(1, 16), max_size=40), st.booleans())
def test_each_request_lies_whole_in_one_row(lengths, shares_rows):
    requests = [Request(np.arange(length + 1) + 100 * index, 1) for index, length in enumerate(lengths)]
    packing = Packing(requests, 16, 7, shares_rows)
    rows, owners = packing.batch(placed := packing.rows(), len(placed) + 1)
    scored = rows.loss_mask > 0
    assert sorted(zip(owners[scored], rows.labels[scored], rows.positions[scored], strict=True)) == [
        (index, request.tokens[-1], len(request.tokens) - 2) for index, request in enumerate(requests)
    ]
    assert len(placed) <= (2 * sum(lengths) / 16 + 1 if shares_rows else len(lengths))
