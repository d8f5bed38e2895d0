"""The examples against their sources: the weights of the routers' losses, and SmolLM3's stages."""

import re
import shutil
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.job.layouts import checked_phases
from tests.chats import preprocessed
from tests.harness import ROOT, argv_of, command, write_tokens

SMOLLM3 = ROOT / "examples/recipes/smollm3-3b.yaml"


def test_olmoes_routers_add_its_published_losses():
    config = resolve(parse(["--config", str(ROOT / "examples/olmoe-1b-7b.yaml")]).values)
    layers, tokens, experts, topk = 16, 32, 64, 8
    logits = torch.randn(layers, tokens, experts, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    counts = torch.zeros_like(logits).scatter(2, logits.topk(topk).indices, 1).sum(1)
    scores, squares = logits.softmax(2).mean(1), logits.logsumexp(2).square()
    # OLMoE's fork of MegaBlocks has one divisor for both losses.
    divisor = layers * tokens * topk
    balance, z_loss = 0.01 * experts * (counts * scores).sum() / divisor, 0.001 * squares.sum() / divisor
    # Each of our layers adds a mean over its tokens, and a load is 1 when it is even.
    load = counts / counts.mean(1, keepdim=True)
    assert config.loss.moe_aux_loss_coeff[0] * (load * scores).sum().item() == pytest.approx(balance.item())
    assert config.loss.moe_z_loss_coeff * squares.mean(1).sum().item() == pytest.approx(z_loss.item())


def test_smollm3s_phases_have_its_model_and_its_published_lengths():
    phases = [resolve(phase.flags) for phase in checked_phases(["--config", str(SMOLLM3)], [], needs_vocab=False)]
    single = resolve(parse(["--config", str(ROOT / "examples/smollm3-3b.yaml")]).values)
    assert phases[0].model == single.model
    assert sum(phase.batch.train_iters for phase in phases[:3]) == single.batch.train_iters
    assert phases[2].batch.train_iters == single.schedule.lr_wsd_decay_iters
    # The batch keeps its tokens as the context grows.
    assert {phase.batch.global_batch_size * phase.model.seq_length for phase in phases[:5]} == {2_359_296}
    for phase in phases[:5]:
        assert sum(map(float, " ".join(phase.data.data_path).split()[::2])) == pytest.approx(100, abs=0.6)
    assert [phase.data.sft for phase in phases] == [False] * 6 + [True]


def test_smollm3s_recipe_passes_check_with_stand_in_data(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tokens").mkdir()
    chats, chance = preprocessed("qwen3", corpus.tokenizer, tmp_path, 500).flags, np.random.default_rng(0)
    for prefix in sorted(set(re.findall(r"tokens/\S+_text_document", SMOLLM3.read_text()))):
        write_tokens(prefix, chance.integers(0, 600, (100, 700)))
    for name, file in product(("traces", "chats"), list(tmp_path.glob("qwen3_messages_document.*"))):
        shutil.copy(file, tmp_path / "tokens" / file.name.replace("qwen3", name))
    flags = {name: chats[name] for name in ("tokenizer_model", "tokenizer_special_tokens", "split")}
    flags |= {"save": "c", "load": "c", "eval_iters": 0, "world_size": 384}
    room = lambda: setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**60))  # noqa: E731
    assert "ok: nothing found" in command("check", "--config", SMOLLM3, *argv_of(flags), before=room)
