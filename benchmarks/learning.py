"""Does our model learn as much from each token as a plain PyTorch GPT of the same shape and settings?"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import commands
from benchmarks.plain import PlainGPT, adamw, loss_of
from benchmarks.shapes import Flags, shape
from megatron_ext.common.text import table
from megatron_ext.config.parse import to_argv
from megatron_ext.job import Job, prepare

ITERATIONS, WARMUP, EVERY, EVAL_BATCHES = 400, 40, 100, 16


def plain_curve(job: Job) -> list[float]:
    """With initial weights, a sampler and a schedule of its own. Only the validation samples are the same."""
    config = job.config
    (train,), (valid,) = job.datasets["train"], job.datasets["valid"]
    assert train.file and config.schedule.lr
    batch, width = config.batch.global_batch_size, config.model.seq_length + 1
    tokens = torch.from_numpy(train.file.read([(train.first_token, train.tokens)]).astype(np.int64))
    spans = valid.windows(np.arange(EVAL_BATCHES * batch), config.model.seed)
    held_out = torch.from_numpy(valid.read(spans, by_blocks=False).tokens.astype(np.int64))
    torch.manual_seed(config.model.seed)
    model = PlainGPT(config)
    optimizer, curve = adamw(list(model.parameters()), config), []
    for done in range(ITERATIONS):
        decay = (1 + math.cos(math.pi * (done - WARMUP) / (ITERATIONS - WARMUP))) / 2
        for group in optimizer.param_groups:
            group["lr"] = config.schedule.lr * (done / WARMUP if done < WARMUP else decay)
        rows = tokens[torch.randint(len(tokens) - width, (batch, 1)) + torch.arange(width)]
        optimizer.zero_grad()
        loss_of(model(rows[:, :-1]), rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_grad)
        optimizer.step()
        if (done + 1) % EVERY == 0:
            with torch.no_grad():
                curve.append(loss_of(model(held_out[:, :-1]), held_out[:, 1:]).item())
    return curve


def small_run(text: str, folder: str) -> Flags:
    """The flags of a small GPT on `text`, whose tokenizer and tokens are written to `folder`.

    It validates on the text's last tenth, and draws single samples, as the plain loop does.
    """
    model, reading = Path(folder, "tok.model"), ["--input", text, "--text-unit", "paragraph"]
    commands.python("-m", "data_tools", "train-tokenizer", *reading, "--vocab-size", 512, "--output", model)
    outputs = ["--output-prefix", Path(folder, "p"), "--tokenizer-model", model, "--no-shuffle"]
    commands.python("-m", "data_tools", "preprocess", *reading, *outputs)
    flags = shape(2, 96, 4, 64, 513, 16) | {"mock_data": False, "tokenizer_model": model}
    flags |= {"data_path": Path(folder, "p_text_document"), "split": "9,1,0", "train_iters": ITERATIONS}
    flags |= {"lr": 3e-3, "lr_decay_style": "cosine", "lr_warmup_iters": WARMUP, "adam_beta2": 0.95}
    return flags | {"eval_interval": EVERY, "eval_iters": EVAL_BATCHES, "data_order": "samples"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a plain text file of a megabyte or more")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    curves: dict[str, list[list[float]]] = {"megatron-ext": [], "by blocks": [], "plain PyTorch": []}
    with tempfile.TemporaryDirectory() as folder:
        on_text = small_run(options.text, folder)
        for seed in range(options.seeds):
            flags = on_text | {"seed": seed}
            curves["megatron-ext"].append(commands.values(commands.train(flags), "valid_loss"))
            curves["by blocks"].append(commands.values(commands.train(flags | {"data_order": "blocks"}), "valid_loss"))
            curves["plain PyTorch"].append(plain_curve(prepare(to_argv(flags))))
    rows = [["validation loss at iteration", *map(str, range(EVERY, ITERATIONS + 1, EVERY))]]
    for name, runs in curves.items():
        points = zip(*runs, strict=True)
        rows.append([name, *(f"{statistics.mean(p):.3f} ± {statistics.pstdev(p):.3f}" for p in points)])
    print(table(rows, ""))


if __name__ == "__main__":
    main()
