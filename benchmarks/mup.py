"""Does muP keep the activations' size, and the best learning rate, over widths of 1, 4 and 16 times? On real text."""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from matplotlib.figure import Figure

from benchmarks import commands
from benchmarks.learning import small_run
from benchmarks.shapes import LLAMA, Flags
from megatron_ext.__main__ import main as command
from megatron_ext.commands.train import import_for_cpu_ranks
from megatron_ext.common.text import table
from megatron_ext.config.parse import to_argv
from megatron_ext.job import prepare
from megatron_ext.metrics import records

T = TypeVar("T")
# A model, an optimizer, and whether under muP.
Case = tuple[str, str, bool]
# By an activation's name and then by width: its size, and that of its change.
Sizes = dict[str, list[tuple[float, float]]]
# By width and then by the rate's power of 2: the validation loss.
Losses = dict[int, dict[int, float]]
BASE, HEAD, WIDTHS = 16, 8, (1, 4, 16)
ITERATIONS, CHECKED_STEPS, CHECKED_RATE = 200, 5, 2**-7
# The sweep begins at the rate 2 to this power, and widens until its best rate has so many worse ones on each side.
FIRST_POWER, MARGIN = -6, 2
# A narrow model's loss varies more from seed to seed, and costs less to repeat.
SEEDS = {1: range(1234, 1239), 4: range(1234, 1237), 16: range(1234, 1235)}
MUP = {"use_mup": True, "mup_base_hidden_size": BASE, "mup_base_head_dim": HEAD}
OPTIMIZERS: dict[str, Flags] = {
    "AdamW": {},
    "Muon": {"optimizer": "muon", "muon_extra_scale_factor": 0.2, "muon_fp32_matmul_prec": "medium"},
}
SWEPT = (("dense", "AdamW"), ("dense", "Muon"), ("hybrid", "AdamW"))


def models(times: int) -> dict[str, Flags]:
    """Every width, and every number of heads and of groups, is `times` the base model's."""
    hidden, heads = BASE * times, BASE // HEAD * times
    dense = LLAMA | {"num_layers": 2, "hidden_size": hidden, "ffn_hidden_size": 2 * hidden, "init_method_std": 0.08}
    dense |= {"num_attention_heads": heads, "group_query_attention": False}
    routed = {"num_experts": 4, "moe_ffn_hidden_size": hidden}
    latent = {"multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": hidden, "kv_lora_rank": hidden // 2}
    latent |= {"qk_head_dim": HEAD // 2, "qk_pos_emb_head_dim": HEAD // 2, "v_head_dim": HEAD}
    delta_net = {"linear_num_key_heads": times, "linear_num_value_heads": times}
    delta_net |= {"linear_key_head_dim": BASE, "linear_value_head_dim": BASE}
    mamba = {"mamba_num_groups": times, "mamba_num_heads": times, "mamba_head_dim": BASE, "mamba_state_dim": HEAD}
    untied = {"untie_embeddings_and_output_weights": True}
    return {
        "dense": dense,
        "experts": dense
        | routed
        | latent
        | untied
        | {"moe_shared_expert_intermediate_size": hidden, "mtp_num_layers": 1},
        "hybrid": dense | routed | delta_net | mamba | untied | {"num_layers": 4, "hybrid_layer_pattern": "GM*E"},
    }


def forked(work: Callable[..., T], *arguments: Any) -> T:
    """In a process of its own, which need not import torch again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def activation_sizes(flags: Flags) -> dict[str, tuple[float, float]]:
    from benchmarks import coordinates  # only now is megatron-core adapted to CPUs

    return coordinates.sizes_after(prepare(to_argv(flags)), CHECKED_STEPS, CHECKED_RATE)


def final_loss(flags: Flags) -> float:
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        metrics = Path(folder, "metrics.jsonl")
        if status := command(["train", *to_argv(flags | {"metrics_file": metrics})]):
            raise RuntimeError(f"a run ended with status {status}")
        return commands.values(list(records.read(metrics)), "valid_loss")[-1] or math.inf


class Results:
    """Each is written to a file at once, so that a sweep that is stopped can go on."""

    def __init__(self, path: Path, on_text: Flags) -> None:
        self._path, self._on_text = path, on_text
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def of(self, work: Callable[[Flags], T], model: str, optimizer: str, mup: bool, times: int, **more: Any) -> T:
        """At the base width, muP changes nothing."""
        flags = models(times)[model] | OPTIMIZERS[optimizer] | (MUP if mup and times > 1 else {}) | more
        if (key := " ".join([work.__name__, *to_argv(flags)])) not in self._known:
            self._known[key] = forked(work, self._on_text | flags)
            self._path.write_text(json.dumps(self._known, indent=1))
        return self._known[key]  # type: ignore[no-any-return]


def coordinate_check(results: Results, model: str, optimizer: str, mup: bool) -> Sizes:
    sizes = defaultdict(list)
    for times in WIDTHS:
        for name, size in results.of(activation_sizes, model, optimizer, mup, times).items():
            sizes[name].append(size)
    return sizes


def best_of(losses: dict[int, float]) -> int:
    return min(losses, key=losses.__getitem__)


def sweep(results: Results, model: str, optimizer: str, mup: bool) -> Losses:
    found, best = {}, FIRST_POWER
    for times in WIDTHS:
        losses: dict[int, float] = {}
        while missing := [power for power in range(best - MARGIN, best + MARGIN + 1) if power not in losses]:
            power = min(missing, key=lambda power: (abs(power - best), power))
            run = partial(results.of, final_loss, model, optimizer, mup, times, lr=2.0**power)
            losses[power] = statistics.mean(run(seed=seed) for seed in SEEDS[times])
            best = best_of(losses)
        found[times] = dict(sorted(losses.items()))
    return found


def title(model: str, optimizer: str, mup: bool) -> str:
    return f"{model}, {optimizer}, {'muP' if mup else 'without muP'}"


def tables(checks: dict[Case, Sizes], sweeps: dict[Case, Losses]) -> str:
    growths = [["widest over narrowest", "activations", "their change", "logits", "their change"]]
    for case, sizes in checks.items():
        ratios = {name: (own[-1][0] / own[0][0], own[-1][1] / own[0][1]) for name, own in sizes.items()}
        logits = ratios.pop("logits")
        ranges = [f"{min(column):.2f} to {max(column):.2f}" for column in zip(*ratios.values(), strict=True)]
        growths.append([title(*case), *ranges, *(f"{ratio:.2f}" for ratio in logits)])
    rates = [["best rate, and its loss", *(f"{times}×" for times in WIDTHS), "steps moved"]]
    for case, by_width in sweeps.items():
        bests = {times: best_of(losses) for times, losses in by_width.items()}
        cells = [f"2^{power}: {by_width[times][power]:.3f}" for times, power in bests.items()]
        rates.append([title(*case), *cells, str(max(bests.values()) - min(bests.values()))])
    return f"{table(growths, '')}\n\n{table(rates, '')}"


def draw(checks: dict[Case, Sizes], sweeps: dict[Case, Losses], path: Path) -> None:
    """The sweeps with muP, those without it, and below them the coordinate checks of each model."""
    figure = Figure(figsize=(12, 10), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=(2, 1.1)).flat
    grid = above.subplots(2, len(SWEPT), sharex="col", sharey="col")
    for (model, optimizer, mup), by_width in sweeps.items():
        axes = grid[int(not mup), SWEPT.index((model, optimizer))]
        for times, losses in by_width.items():
            (line,) = axes.plot(*zip(*losses.items(), strict=True), marker=".", label=f"{times}× the base's width")
            axes.plot(best := best_of(losses), losses[best], "o", color=line.get_color(), markersize=9)
        axes.set(title=title(model, optimizer, mup), xlabel="" if mup else "log2 of the learning rate")
        axes.xaxis.get_major_locator().set_params(integer=True)
    for axes in grid[:, 0]:
        axes.set_ylabel("validation loss")
    above.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(WIDTHS))
    panels = dict(zip(models(1), below.subplots(1, len(models(1)), sharey=True), strict=True))
    for (model, optimizer, mup), sizes in checks.items():
        style = {"color": "black" if mup else "tab:red", "linestyle": "-" if optimizer == "AdamW" else ":"}
        for name, own in sizes.items():
            label = f"{optimizer}, {'muP' if mup else 'without muP'}" if name == "logits" else None
            panels[model].loglog(WIDTHS, [size / own[0][0] for size, _ in own], label=label, linewidth=1, **style)
    for model, axes in panels.items():
        axes.set(title=f"{model}: each activation after {CHECKED_STEPS} steps", xlabel="width over the base's")
        axes.set_xticks(WIDTHS, map(str, WIDTHS))
        axes.set_xticks([], minor=True)
    panels["dense"].set_ylabel("size over that at the base's width")
    below.legend(*panels["dense"].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    for axes in (*grid.flat, *panels.values()):
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a plain text file of a megabyte or more")
    parser.add_argument("--results", type=Path, default=Path("runs/mup.json"), help="remove it to measure anew")
    parser.add_argument("--output", type=Path, default=Path("docs/mup.png"))
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    import_for_cpu_ranks()
    with tempfile.TemporaryDirectory() as folder:
        on_text = small_run(options.text, folder) | {"micro_batch_size": 8, "global_batch_size": 8, "weight_decay": 0.1}
        on_text |= {"train_iters": ITERATIONS, "eval_interval": ITERATIONS, "lr_warmup_iters": ITERATIONS // 10}
        results = Results(options.results, on_text | {"eval_iters": 32})
        cases = [(model, optimizer, mup) for model in models(1) for optimizer in OPTIMIZERS for mup in (True, False)]
        checks = {case: coordinate_check(results, *case) for case in cases}
        sweeps = {case: sweep(results, *case) for case in cases if case[:2] in SWEPT}
    print(tables(checks, sweeps))
    draw(checks, sweeps, options.output)


if __name__ == "__main__":
    main()
