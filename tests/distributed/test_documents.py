"""Document boundaries, and data that changes between two starts of a run."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megatron_ext.data import datasets
from tests.distributed.test_reference_models import as_theirs, their_model
from tests.harness import (
    DOCUMENTS,
    GPT,
    HYBRID,
    LLAMA,
    MAMBA,
    UNTIED,
    assemble,
    batches,
    layout,
    on_ranks,
    one_process,
    pieces_of,
    train,
    write_tokens,
)

# Documents that are longer than a chunk of the scan, in samples that a CPU convolves in two blocks.
LONG = {"seq_length": 150, "global_batch_size": 3, "vocab_size": 40, "num_layers": 3, "linear_norm_epsilon": None}
MODELS = {
    "gpt": GPT,
    "llama": LLAMA,
    "delta-net": LLAMA | HYBRID | LONG | {"qk_layernorm": True, "apply_layernorm_1p": True, "norm_epsilon": 1e-3},
    "mamba": LLAMA
    | MAMBA
    | LONG
    | UNTIED
    | {"hybrid_layer_pattern": "M*M", "swiglu": None, "activation": "squared-relu", "position_embedding_type": "none"},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_packed_sample_equals_its_documents_run_apart(name):
    flags = MODELS[name] | DOCUMENTS | {"train_iters": 1, "eval_iters": 0}
    flags["seq_length"] = max(36, flags["seq_length"])
    ((config, (rows,), weights),) = on_ranks(
        flags, lambda job, t: (job.config, batches(job, t, 1), assemble(pieces_of(t)))
    )
    theirs = their_model(config)
    tensors = {name.replace("backbone.", "model."): x for name, x in as_theirs(config, weights).items()}
    assert not theirs.load_state_dict(tensors, strict=False).unexpected_keys
    losses = []
    for sample in np.concatenate([rows.tokens, rows.labels[:, -1:]], axis=1):
        for document in np.split(sample, np.flatnonzero(sample == flags["vocab_size"]) + 1):
            if len(ids := torch.from_numpy(document)) > 1:
                losses.append(F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none"))
    assert len(losses) > len(rows.tokens) + 5
    (loss := torch.cat(losses).mean()).backward()
    reference = one_process(flags)
    assert reference.values("loss")[0] == pytest.approx(loss.item(), rel=1e-6)
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in theirs.parameters()])
    assert reference.values("grad_norm")[0] == pytest.approx(norm.item(), rel=1e-5)

    for flag in ("reset_attention_mask", "eod_mask_loss"):
        assert train(flags | {flag: False}).values("loss")[0] != pytest.approx(loss.item(), rel=1e-5)


def test_a_resumed_run_takes_a_new_source_batch_and_length(tmp_path):
    a, b = (write_tokens(tmp_path / name, [np.arange(n) % 200]) for name, n in (("a", 1201), ("b", 601)))
    flags = GPT | {"mock_data": None, "split": "1,0,0", "save": tmp_path / "c", "load": tmp_path / "c"}
    flags |= {"lr_decay_style": "constant"}
    assert "1.2K tokens  576 tokens  0.48" in train(flags | {"data_path": a, "train_iters": 4}).output
    second = train(flags | {"data_path": ("1", b, "1", a), "train_iters": 8, "global_batch_size": 24} | layout(dp=2))
    assert f"read from the start: {b}" in second.output
    assert second.output.count(" 0.96\n") == 2
    position = json.loads((tmp_path / "c/iter_0000008/megatron_ext.json").read_text())["progress"]["position"]
    assert sorted(position["taken"].values()) == [48, 96]


@pytest.mark.slow
def test_a_bad_id_found_during_the_run_ends_it_clearly(tmp_path):
    path = write_tokens(tmp_path / "p", [[1] * 3000 + [999] + [1] * 40_000])
    flags = GPT | {"mock_data": None, "split": "1,0,0", "data_path": path, "train_iters": 300, "num_layers": 1}
    run = train(
        flags | layout(dp=2, micro_batch_size=6), status=2, before=lambda: setattr(datasets, "_PROBED_TOKENS", 0)
    )
    assert run.output.count("holds token id 999") == 1
