"""Fits the planner's constants, and gives its error on runs that a fit has not seen.

They are fitted to our own jobs' modelled steps, which settle those of our kernels, and to published runs, which alone
know of real networks, late ranks and other cards. Each CSV has a row for each run, with its model, layout and tokens/s.
"""

import argparse
import csv
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import own_jobs
from benchmarks.shapes import COMMON, GPU, GPU_EXPERTS, LLAMA, WIDE_LAYERS, Flags
from megatron_ext.common import text
from megatron_ext.config.schema import Config
from megatron_ext.planner import duration, hardware, rates, search, timing
from megatron_ext.planner.stages import StageShare, stages_of

# A column of the CSV, and its flag. An empty cell leaves the choice to the planner.
_NUMBERS = {
    "layers": "num_layers",
    "hidden": "hidden_size",
    "ffn": "ffn_hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_query_groups",
    "seq": "seq_length",
    "global_batch": "global_batch_size",
    "micro_batch": "micro_batch_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "num_virtual_stages_per_pipeline_rank",
    "zero_stage": "zero_stage",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "experts": "num_experts",
    "topk": "moe_router_topk",
    "moe_ffn": "moe_ffn_hidden_size",
    "shared_ffn": "moe_shared_expert_intermediate_size",
}
# What the columns do not say.
_LATENT = {"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512, "group_query_attention": False}
_FAMILIES: dict[str, Flags] = {
    "llama": LLAMA,
    "mixtral": LLAMA,
    "qwen3-moe": LLAMA | {"kv_channels": 128, "qk_layernorm": True},
    "deepseek-v3": LLAMA | _LATENT | {"qk_layernorm": True, "moe_layer_freq": "[0]*3+[1]*58"},
}
_WITH_TP_OVERLAP = ("megatron-core", "megatron-bridge", "nemo")
# What is fitted: constants of `rates`, and cards' `matmul_share`. Each starts from a round guess and is drawn to it.
_GUESSES = {
    "ATTENTION_SHARE": 0.5,
    "HALF_SPEED_WIDTH": 500,
    "PASSES_COMPILED": 4,
    "PASSES_EAGER": 10,
    "PASSES_FP8": 1,
    "PASSES_FP8_BLOCKS": 2,
    "SCAN_PASSES": 20,
    "SCAN_SECONDS": 2e-3,
    "LAUNCH_SECONDS": 2e-3,
    "LAUNCH_SECONDS_WITH_TP": 4e-3,
    "LINK_SHARE": 0.7,
    "NETWORK_SHARE": 0.7,
    "ROUND_COST": 0.01,
    "FP8_SHARE": 0.8,
    "OVERLAP_COST": 0.5,
    "ALL_TO_ALL_SHARE": 0.7,
    "GROUPED_SHARE": 0.9,
    # The speed of the kernels in published runs on an H100 or later, over that of ours. It serves only the fit.
    "others": 0.9,
}
_GUESSES |= dict.fromkeys(("a100-80gb", "h100-80gb", "h100-96gb"), 0.7)
# A constant at e times its guess costs as much as one run that is off by this much.
_PULL = 0.3
# An error beyond this counts less and less, since some runs had troubles of their own.
_OUTLIER = 0.1
# The model of a step errs on the fast side, so the planner aims this far above it. Each such step counts as many runs.
_ABOVE_MODELLED, _OWN_WEIGHT = 1.03, 20
_FOLDS, _FIT_STEPS, _CANDIDATES = 10, 8, 3
# What --write keeps of a measurement. The tests compare it with the planner.
MEASUREMENT = Path(__file__).with_name("planner_errors.json")
# Jobs whose predicted speeds show whether the model of time is still the one that was measured.
_WIDE = WIDE_LAYERS | {"global_batch_size": 64, "recompute_granularity": "none"}
_PROBES: dict[str, tuple[Flags, str]] = {
    "DP": (GPU["gpt2-124m"] | {"zero_stage": 0, "compile": False}, "a100-80gb"),
    "ZeRO-3": (GPU["llama-1.3b"] | {"zero_stage": 3, "recompute_granularity": "full"}, "h100-96gb"),
    "TP and PP": (_WIDE | {"tensor_model_parallel_size": 8, "pipeline_model_parallel_size": 2}, "h100-80gb"),
    "TP overlap": (_WIDE | {"tensor_model_parallel_size": 8, "tp_comm_overlap": True}, "h200-141gb"),
    "CP and FP8": (_WIDE | {"context_parallel_size": 2, "fp8_format": "hybrid"}, "b200-180gb"),
    "EP": (GPU_EXPERTS | {"expert_model_parallel_size": 16}, "h100-80gb"),
}


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    file: str
    # The best few layouts that agree with what the source says.
    layouts: list[tuple[Config, list[StageShare]]]

    @property
    def measured(self) -> float:
        return float(self.row["tokens_per_s_per_gpu"])

    @property
    def job(self) -> tuple[str, ...]:
        """Runs of one model on one card are left out together, whatever their layout."""
        return tuple(self.row[column] for column in ("gpu", "layers", "hidden", "ffn"))


def flags_of(row: dict[str, str]) -> Flags:
    flags = COMMON | {"context_parallel_size": 1} | _FAMILIES.get(row["family"], {})
    flags |= {flag: int(row[column]) for column, flag in _NUMBERS.items() if row.get(column)}
    flags |= {"bf16": True, "untie_embeddings_and_output_weights": row["tied"] == "0", "cpu_offload": False}
    flags |= {"sequence_parallel": row["sequence_parallel"] != "0", "compile": row["compiled"] != "0"}
    flags |= {"tp_comm_overlap": row["trainer"] in _WITH_TP_OVERLAP}
    flags |= {"fp8_format": "hybrid"} if "fp8" in row.get("precision", "") else {}
    if (row["trainer"], row["recompute"]) == ("torchtitan", "selective"):  # it repeats every other matmul
        half = int(row["layers"]) // 2
        return flags | {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": half}
    return flags | ({"recompute_granularity": row["recompute"]} if row["recompute"] else {})


def _machine(row: dict[str, str], gpu: hardware.GPU) -> hardware.Machine:
    return hardware.Machine(gpu, int(row["gpus_per_node"] or 8))


def read(file: str) -> list[Run]:
    runs = []
    with open(file, newline="") as lines:
        for row in csv.DictReader(lines):
            machine = _machine(row, hardware.find(row["gpu"]))
            # Where our stages cannot be cut into that many chunks, the planner chooses how many.
            for known in (row, row | {"vpp": ""}):
                if plans := [
                    *search.layouts(flags_of(known), int(row["vocab"]), int(row["gpus"]), machine, wide_tp=True)
                ]:
                    break
            ordered = sorted(plans, key=lambda plan: (not plan.fits, plan.time.total))
            best = [plan for plan in ordered[:_CANDIDATES] if plan.fits == ordered[0].fits]
            runs.append(Run(row, file, [(plan.config, stages_of(plan.config)) for plan in best]))
    return runs


@cache
def own_steps() -> dict[str, tuple[Config, list[StageShare], float]]:
    configs = {name: own_jobs.JOBS[name].config() for name in own_jobs.modelled()}
    return {name: (one, stages_of(one), own_jobs.modelled()[name]["seconds"]) for name, one in configs.items()}


def own_ratios(names: Iterable[str], gpu: hardware.GPU) -> np.ndarray:
    """The planner's step over the modelled one."""
    steps = (own_steps()[name] for name in names)
    return np.array([timing.step_time(one, hardware.Machine(gpu), stages).total / time for one, stages, time in steps])


def _take(constants: np.ndarray) -> dict[str, float]:
    values = dict(zip(_GUESSES, constants.tolist(), strict=True))
    vars(rates).update({name: value for name, value in values.items() if name.isupper()})
    return values | {"h200-141gb": values["h100-80gb"]}


def _own_errors(names: Iterable[str], constants: np.ndarray) -> np.ndarray:
    gpu = replace(hardware.KNOWN["h100-80gb"], matmul_share=_take(constants)["h100-80gb"])
    return -np.log(own_ratios(names, gpu))


def log_errors(runs: list[Run], constants: np.ndarray, as_others: bool = False) -> np.ndarray:
    """Of the model alone, which no published speed holds down. A run that we cannot lay out is wholly wrong."""
    values, errors = _take(constants), []
    with patch.object(rates, "PIECE_SECONDS", 0):  # those trainers overlap within their kernels
        for run in runs:
            gpu = hardware.KNOWN[run.row["gpu"]]
            slower = values["others"] if as_others and gpu.name not in ("a100-80gb", "h100-96gb") else 1
            machine = _machine(run.row, replace(gpu, matmul_share=slower * values.get(gpu.name, gpu.matmul_share)))
            seconds = min((timing.step_time(one, machine, stages).total for one, stages in run.layouts), default=1e9)
            speed = int(run.row["global_batch"]) * int(run.row["seq"]) / int(run.row["gpus"]) / seconds
            errors.append(np.log(speed / run.measured))
    return np.array(errors)


def fit(runs: list[Run], own: list[str]) -> np.ndarray:
    """Gauss-Newton steps on the constants' logarithms, with Cauchy's weights."""
    guesses = np.array(list(_GUESSES.values()), dtype=float)
    logs, nudges = np.zeros(len(guesses)), 0.02 * np.eye(len(guesses))
    counts = np.array([1] * len(runs) + [_OWN_WEIGHT] * len(own))

    def errors_at(logs: np.ndarray) -> np.ndarray:
        constants = guesses * np.exp(logs)
        return np.append(log_errors(runs, constants, True), _own_errors(own, constants) + np.log(_ABOVE_MODELLED))

    for _ in range(_FIT_STEPS):
        errors = errors_at(logs)
        slopes = np.array([errors_at(logs + nudge) - errors for nudge in nudges]).T / 0.02
        weighted = slopes.T * counts / (1 + (errors / _OUTLIER) ** 2)
        logs -= np.linalg.solve(weighted @ slopes + _PULL**2 * np.eye(len(logs)), weighted @ errors + _PULL**2 * logs)
    return guesses * np.exp(logs)


def left_out_errors(runs: list[Run]) -> tuple[np.ndarray, dict[str, float]]:
    """Each published run's and each of our own jobs', under a fit to the other folds."""
    jobs = list(dict.fromkeys(run.job for run in runs))
    folds, errors = np.array([jobs.index(run.job) % _FOLDS for run in runs]), np.zeros(len(runs))
    own_folds = {name: list(own_jobs.EXAMPLES).index(name.partition("/")[0]) % _FOLDS for name in own_steps()}
    own_errors: dict[str, float] = {}
    for fold in range(_FOLDS):
        seen = [run for run, own in zip(runs, folds, strict=True) if own != fold]
        constants = fit(seen, [name for name, own in own_folds.items() if own != fold])
        errors[folds == fold] = log_errors(runs, constants)[folds == fold]
        unseen = [name for name, own in own_folds.items() if own == fold]
        own_errors |= dict(zip(unseen, _own_errors(unseen, constants).tolist(), strict=True))
    return errors, own_errors


def time_ratios(runs: list[Run], errors: np.ndarray) -> dict[str, list[float]]:
    """Measured over predicted time, by kind of model. A sweep counts once, by the layout that the planner picks."""
    picks: dict[str | int, tuple[Run, float]] = {}
    for index in np.argsort(np.array([run.measured for run in runs]) * np.exp(errors)).tolist():
        picks[runs[index].row.get("sweep") or index] = runs[index], float(np.exp(errors[index]))
    ratios: dict[str, list[float]] = defaultdict(list)
    for run, ratio in picks.values():
        ratios[duration.kind_of(run.layouts[0][0])].append(round(ratio, 3))
    return {kind: sorted(ratios[kind]) for kind in sorted(ratios)}


def error_factor(ratios: list[float]) -> float:
    """Nine in ten runs took within this factor of the predicted time."""
    return float(np.exp(np.percentile(abs(np.log(ratios)), 90, method="inverted_cdf")))


def probe_speeds() -> dict[str, int]:
    plain = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "context_parallel_size": 1}
    speeds = {}
    for name, (flags, card) in _PROBES.items():
        plans = search.layouts(plain | flags, flags["vocab_size"] + 1, 16, hardware.Machine(hardware.KNOWN[card]))
        speeds[name] = round(max(plan.tokens_per_s_per_gpu for plan in plans))
    return speeds


def _report(runs: list[Run], errors: np.ndarray) -> str:
    groups: dict[str, list[int]] = defaultdict(list)
    for index, run in enumerate(runs):
        kind = "with experts" if run.row.get("experts") else f"dense, {run.row['trainer']}"
        for group in filter(None, ("all", run.file.rpartition("/")[2], kind, run.row.get("sweep"))):
            groups[group].append(index)
    rows = [["runs", "count", "median error", "90th percentile", "between layouts", "pick over best"]]
    for group, indices in groups.items():
        own, measured = errors[indices], np.array([runs[index].measured for index in indices])
        rows.append([group, str(len(own)), *(f"{np.percentile(abs(np.expm1(own)), q):.1%}" for q in (50, 90)), "", ""])
        if group == runs[indices[0]].row.get("sweep"):
            pick = measured[np.argmax(measured * np.exp(own))] / measured.max()
            rows[-1][-2:] = f"{np.median(abs(np.expm1(own - np.median(own)))):.1%}", f"{pick:.2f}"
    return text.table(rows, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="+")
    parser.add_argument("--rows", action="store_true", help="also print each run")
    parser.add_argument("--write", action="store_true", help=f"keep the measurement in {MEASUREMENT.name}")
    options = parser.parse_args()
    probes = probe_speeds()  # before any fit has moved the constants
    ratios_now = own_ratios(own_steps(), hardware.KNOWN["h100-80gb"])
    runs = [run for file in options.csv for run in read(file)]
    errors, own_errors = left_out_errors(runs)
    if options.rows:
        columns = ("trainer", "gpu", "gpus", "layers", "hidden", "seq", "micro_batch", "tp", "pp", "precision")
        for run, error in zip(runs, errors, strict=True):
            print(*(run.row.get(column, "") for column in columns), f"{np.expm1(error):+.0%}")
    ratios = time_ratios(runs, errors)
    print(_report(runs, errors), "\nFor `duration.ERROR_FACTORS`:", sep="\n")
    print(
        text.table([[kind, text.plural(len(own), "run"), f"{error_factor(own):.3g}"] for kind, own in ratios.items()])
    )
    if options.write:
        MEASUREMENT.write_text(json.dumps({"time_ratios": ratios, "probe_speeds": probes}) + "\n")
    rows = [["the planner's step over the modelled one", "as it is", "under a fit without this model"]]
    for name, ratio in zip(own_steps(), ratios_now, strict=True):
        rows.append([name, f"{ratio - 1:+.1%}", f"{np.expm1(-own_errors[name]):+.1%}"])
    print("", text.table(rows, ""), "\nFitted to all runs:", sep="\n")
    fitted = fit(runs, list(own_steps()))
    print(text.table([[name, f"{value:.3g}"] for name, value in zip(_GUESSES, fitted, strict=True)]))


if __name__ == "__main__":
    main()
