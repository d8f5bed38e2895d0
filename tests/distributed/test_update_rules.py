"""A plugin's update rule: against the same function on whole tensors, across layouts, and beside its checkpoints."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from megatron_ext.architecture import Role, architecture_of
from megatron_ext.checkpoint.tensors import Reader
from megatron_ext.job import prepare
from megatron_ext.planner.memory import checkpoint_bytes
from tests.harness import (
    EXPERTS,
    FACTORED,
    LLAMA,
    ROOT,
    argv_of,
    assemble,
    assert_same_run,
    batches,
    command,
    layout,
    on_ranks,
    one_process,
    pieces_of,
    refusal,
    train,
)
from tests.plugins import rule

FLAGS = LLAMA | EXPERTS | FACTORED | {"num_layers": 2, "moe_layer_freq": "[0,1]", "micro_batch_size": 6}
FLAGS |= {"train_iters": 4}


def rows_of_each_matrix(name, rows):
    if "qkv" in name:  # 4 groups of 3 queries, a key and a value, each of 6 channels
        return [part.flatten() for part in torch.arange(rows).view(4, 30).split([18, 6, 6], dim=1)]
    return torch.arange(rows).chunk(2 if "fc1" in name else 1)


def test_it_equals_the_rule_on_whole_tensors_and_follows_mup():
    def run(job, trainer):
        start, gradients = assemble(pieces_of(trainer)), []
        for number, rows in enumerate(batches(job, trainer, 2), 1):
            trainer.compute_gradients(rows, 12, number)
            gradients.append(assemble(pieces_of(trainer, trainer.gradients)))
            trainer.optimizer.step(trainer.gradients, 0.25, number, 2e-3, 2e-3, None)
            trainer.weights.sync_parameters()
        return job.config, start, gradients, assemble(pieces_of(trainer))

    ((config, weights, gradients, end),) = on_ranks(FLAGS | {"use_mup": True, "mup_base_hidden_size": 16}, run)
    flags = SimpleNamespace(kept_columns=2)
    matrices = [one for one in architecture_of(config).all_stored() if one.weight.role is Role.MATRIX]
    assert len(matrices) == 10
    for stored in matrices:
        name, whole = stored.weight.name, weights[stored.key]
        for expert in range(len(whole)) if whole.dim() == 3 else [None]:
            own = whole if expert is None else whole[expert]
            for section, rows in enumerate(rows_of_each_matrix(name, len(own))):
                state = SimpleNamespace(**{n: torch.zeros(s) for n, s in rule.shapes(*own[rows].shape, flags).items()})
                for step, gradient in enumerate((one[stored.key] for one in gradients), 1):
                    place = {"name": name, "layer": stored.layer, "expert": expert, "section": section}
                    matrix = SimpleNamespace(**place, step=step, lr=2e-3 / 3, weights=own[rows])
                    update = rule.factored(
                        0.25 * (gradient if expert is None else gradient[expert])[rows], state, matrix
                    )
                    own[rows] = own[rows] * (1 - 2e-3 * 0.1) - 2e-3 / 3 * update
        torch.testing.assert_close(end[stored.key], whole, rtol=0, atol=2e-7, msg=name)


def test_its_state_resumes_on_another_layout_and_only_with_the_same_rule(tmp_path):
    (copy := tmp_path / "rule.py").write_text(FACTORED["plugin"].read_text())
    kept = {"save": tmp_path / "c", "load": tmp_path / "c", "metrics_file": tmp_path / "m.jsonl", "plugin": copy}
    for parallel in (layout(tp=2, sp=True, ep=2, zero=1), layout(dp=2, zero=3, cpu_offload=True)):
        run = train(FLAGS | kept | parallel | {"exit_interval": 2})
    assert_same_run(run, one_process(FLAGS))
    stored = sum(4 * math.prod(boxes[0].global_shape) for boxes in Reader(tmp_path / "c/iter_0000004").boxes.values())
    assert checkpoint_bytes(prepare(argv_of(FLAGS)).config) == pytest.approx(stored, rel=1e-3)

    further = {"load": tmp_path / "c", "train_iters": 5, "override_opt_param_scheduler": True}
    assert refusal(further).endswith(f"no plugin here adds; give the one that it had, with --plugin {copy}")
    for start in ({"eval_only": True}, {"finetune": True} | LLAMA | {"num_layers": 2}):
        assert prepare(argv_of(start | {"load": tmp_path / "c"})).config.optimizer.optimizer == "adam"
    further["plugin"] = copy
    assert "--optimizer is muon here, and factored in" in refusal(further | {"optimizer": "muon"})
    assert "keeps a state of other names or shapes" in refusal(further | {"kept_columns": 3})
    assert prepare(argv_of(further | {"kept_columns": 3, "no_load_optim": True}))
    copy.write_text(copy.read_text().replace("0.5", "0.6"))
    assert "has been edited" in refusal(further)


@pytest.mark.slow
def test_the_example_learns_and_is_known_to_plan_and_verify():
    flags = LLAMA | {"plugin": ROOT / "examples/update_rule.py", "optimizer": "row-muon"}
    run = train(flags | {"lr": 1e-2})
    assert "row-muon, fused AdamW" in run.output
    assert run.values("loss")[-1] < run.values("loss")[0] - 0.1
    (plan, *_) = json.loads(
        command("plan", *argv_of(flags | {"zero_stage": 0}), "--gpus", 1, "--gpu", "h100", "--json")
    )
    assert plan["state_bytes"] == pytest.approx(run.values("state_bytes")[0], rel=0.01)
    output = command("verify", *argv_of(flags | layout(tp=2, use_mup=True, mup_base_hidden_size=12)))
    assert "2 times muP's base" in output
    assert "ok: this layout" in output


def plugin_with(tmp_path, arguments, body="gradient"):
    code = f"plugin.update_rule({arguments})(lambda gradient, state, matrix: {body})"
    (tmp_path / "p.py").write_text(f"from megatron_ext import Plugin\nplugin = Plugin('p')\n{code}\n")
    return LLAMA | {"plugin": tmp_path / "p.py", "optimizer": "own", "num_layers": 1}


@pytest.mark.parametrize(
    ("arguments", "more", "expected"),
    [
        ("'muon'", {}, "adds the update rule 'muon', which exists already"),
        ("'Own'", {}, "needs a name of lower-case letters"),
        ("'other'", {}, "choose from adam, muon, dist_muon, other"),
        ("'own', lambda rows, columns, flags: {'m': rows}", {}, "tuples of sizes above 0"),
        ("'own', lambda rows, columns, flags: flags.rank", {}, "p.py, line 3: AttributeError"),
        ("'own'", {"use_mup": True}, "give its update_rule a mup_power"),
    ],
)
def test_a_faulty_rule_is_refused_in_one_line(tmp_path, arguments, more, expected):
    message = refusal(plugin_with(tmp_path, arguments) | more)
    assert expected in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("gradient[0]", "return a tensor of the shape"),
        ("setattr(state, 'm', 1) or gradient", "change it in place"),
        ("state.typo", "has no attribute 'typo' (for "),
    ],
)
def test_a_rule_that_would_lose_its_update_or_its_state_ends_the_run(tmp_path, body, expected):
    assert expected in train(plugin_with(tmp_path, "'own', ['m']", body), status=1).output


def test_weights_that_an_update_has_broken_displace_no_checkpoint(tmp_path):
    flags = plugin_with(tmp_path, "'own'", "gradient / (matrix.step != 3)")
    flags |= {"train_iters": 4, "save": tmp_path / "c", "save_interval": 1, "keep_checkpoints": 1}
    assert "--optimizer own has made the weights non-finite" in train(flags, status=1).output
    assert [path.name for path in (tmp_path / "c").glob("iter_*")] == ["iter_0000002"]
