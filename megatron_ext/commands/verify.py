"""Does this layout equal one process? Shrinks the job, runs both on CPUs, and compares losses and each tensor."""

import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from megatron_ext import validation
from megatron_ext.architecture import architecture_of
from megatron_ext.commands import train
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, local_path, positive
from megatron_ext.common.errors import InputError, RunError, exit_status
from megatron_ext.config.notes import layout_notes
from megatron_ext.config.parse import parse
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import Config
from megatron_ext.job.layouts import Checked, checked_phases, choose, in_phase_named, tell_notes
from megatron_ext.metrics import records
from megatron_ext.metrics.tolerances import TOLERANCES, Tolerances, tolerances_of
from megatron_ext.planner import hardware, stand_ins
from megatron_ext.planner.shrink import ITERATIONS, Flags, few_layers, in_fp32, shrink
from megatron_ext.planner.shrink_recipe import PHASE_ITERATIONS, shrink_recipe

_DEFAULT_RANKS = 8
# A near-tie comes with one seed, and a fault with all.
_SEEDS_TRIED = 3
_OVERLAPS = {"overlap-off": False, "overlap-on": True}
# A shrunk model has tensors of 16 elements, which rounding alone moves by up to 5e-2. Its run in fp32 is the close one.
_SHRUNK_BF16_GRADIENT = 1e-1
# In fp32, after the first iteration. A weight that starts at zero hides the gradients behind it until then.
_LATER_GRADIENT = 1e-2
# In learning rates. Copies that get different gradients part by about one in each update.
_DRIFT_IN_STEPS = 1e-2


class NearTie(RunError):
    """A mismatch that began when a router's choice could have fallen either way."""


def _job(phase: Checked, world_size: int | None) -> tuple[Config, int]:
    """The config at the job's true size, and the ranks for its rehearsal."""
    given, vocab = dict(phase.flags), phase.vocab
    parallel = resolve(given).parallel
    copy = parallel.grid(1).fewest_ranks
    ranks = parallel.nproc or min(_DEFAULT_RANKS, world_size or 2 * copy)
    # Not told the job's size, it rehearses data parallelism too wherever there is room.
    world = world_size or copy * max(ranks // copy, 1 + (copy > ranks))
    if parallel.auto_parallel and "global_batch_size" in given:
        given |= choose(given, vocab, world, hardware.machine_of(hardware.detect(), min(world, 8))).flags
    config = resolve({"micro_batch_size": 1} | given, world, vocab)
    problems = [*validation.tensor_problems(config.model, config.parallel, config.plugins)]
    problems += [*validation.context_problems(config), *validation.expert_layout_problems(config)]
    problems += validation.pipeline_problems(config.model.num_layers, config.parallel)
    if problems := problems + list(validation.world_problems(config) if world_size else ()):
        raise InputError(*problems)
    for note in layout_notes(config, given):
        print(note, file=sys.stderr)
    return config, ranks


def _write(folder: Path, config: Config, ranks: int, on_cluster: bool) -> None:
    reference, layout, changes = shrink(config, ranks, on_cluster)
    print("shrunk:\n" + "\n".join(f"  {change}" for change in changes), flush=True)
    jobs = {"reference": reference, "layout": layout}
    if on_cluster:
        del layout["nproc"]
        # In 16 bits a gradient can be held only to a few percent.
        jobs |= {"layout-fp32": in_fp32(layout)} if config.precision.name != "fp32" else {}
        layout["load"] = str(folder / "layout")
    jobs = {name: flags | {"save": str(folder / name), "save_wgrads_interval": 1} for name, flags in jobs.items()}
    if (
        on_cluster
        and config.parallel.tp > 1
        and config.parallel.sequence_parallel
        and config.kernels.backend.overlaps_tp
    ):
        jobs |= {name: few_layers(config) | {"tp_comm_overlap": is_on} for name, is_on in _OVERLAPS.items()}
    _write_files(folder, config, jobs)


def _write_files(folder: Path, config: Config, jobs: dict[str, Flags]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if config.plugins.sources:
        plugins = {"plugin": stand_ins.write(config, folder)}
        jobs = {name: flags | plugins for name, flags in jobs.items()}
        stand_ins.require_the_same_blocks(architecture_of(config), architecture_of(resolve(jobs["reference"])))
    for name, flags in jobs.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(flags | {"metrics_file": str(folder / f"{name}.jsonl")}))


def _run_quietly(config_file: Path) -> None:
    with open(os.devnull, "w") as sys.stdout:
        status = exit_status(lambda: train.main(["--config", str(config_file)]))
    os._exit(status)


def _near(first: float | None, second: float | None, tolerance: float) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-9)


def _compare_curves(ours: list[records.Record], theirs: list[records.Record], limits: Tolerances) -> dict[str, int]:
    """Prints them. Returns each field that differs, with the first iteration in which it does."""
    rows, wrong = [["iteration", "loss", "difference", "gradient norm", "difference"]], dict[str, int]()
    for found, expected in zip(ours, theirs, strict=True):
        rows.append([found["iteration"]])
        # A named term is held to the gradient norm's limit, since some are small differences of large numbers.
        terms = (field for field in expected if field not in records.FIELDS)
        fields = [term for term in terms if not _near(found.get(term), expected[term], limits.grad_norm)]
        for field, tolerance in (("loss", limits.loss), ("grad_norm", limits.grad_norm)):
            difference = abs(found[field] / expected[field] - 1) if found[field] and expected[field] else math.inf
            rows[-1] += [f"{found[field] or math.nan:.6f}", f"{difference:.1e}"]
            fields += [field] if difference > tolerance else []
        for field in fields:
            wrong.setdefault(field, found["iteration"])
    print(text.table(rows), flush=True)
    return dict(sorted(wrong.items()))


def _compare_gradients(run: Path, reference: Path, config: Config, limits: list[float]) -> dict[str, int]:
    """`limits` has one for each iteration. Returns the first gradient that differs, with its iteration."""
    from megatron_ext.checkpoint import gradients

    architecture = architecture_of(config)
    for iteration, limit in enumerate(limits, 1):
        ours, theirs = (gradients.read(gradients.folder_of(one, iteration), architecture) for one in (run, reference))
        errors = gradients.errors(ours, theirs)
        wrong, worst = [name for name in errors if errors[name] > limit], max(errors, key=errors.__getitem__)
        if wrong or iteration in (1, len(limits)):
            print(
                f"in iteration {iteration}, {len(wrong) or 'none'} of {len(errors)} gradients exceed {limit:.0e}; "
                f"the gradient of {worst} differs most, by {errors[worst]:.1e}",
                flush=True,
            )
        if wrong:
            return {f"the gradient of {wrong[0]}" + " (the first in the backward pass)" * (len(wrong) > 1): iteration}
    return {}


def _drifted(run: Path, config: Config) -> list[str]:
    """The weight, if any, whose copies on the ranks are the first to part."""
    from megatron_ext.checkpoint import gradients

    for iteration in range(1, ITERATIONS + 1):
        drift = gradients.read_drift(gradients.folder_of(run, iteration))
        if drift and drift[worst := max(drift, key=drift.__getitem__)] > _DRIFT_IN_STEPS * (config.schedule.lr or 0):
            advice = (
                "; if it meets only a rank's own heads or channels, declare it with meets_split_values=True"
                if architecture_of(config).has_plugin_parts
                else ""
            )
            return [f"the ranks' copies of {worst} differ by {drift[worst]:.1e} at iteration {iteration}{advice}"]
    return []


def _leaks(config: Config) -> list[str]:
    if not architecture_of(config).has_plugin_parts:
        return []
    train.import_for_cpu_ranks()
    from megatron_ext.nn.plugin_leaks import leaks

    return list(dict.fromkeys(leaks(config)))


def _curves(folder: Path, name: str, iterations: int) -> tuple[list[records.Record], list[records.Record]]:
    """The layout's and the reference's."""
    ours, theirs = (records.curve(list(records.read(folder / f"{run}.jsonl"))) for run in (name, "reference"))
    if not len(ours) == len(theirs) == iterations:
        raise RunError(f"the runs in {folder} have {len(theirs)} and {len(ours)} of {iterations} iterations")
    return ours, theirs


def _compare(folder: Path, name: str) -> None:
    import torch

    # Ranks may be forked afterwards, and a fork cannot use the threads of its parent.
    torch.set_num_threads(1)
    config = resolve(parse(["--config", str(folder / f"{name}.yaml")]).values)
    tolerances, is_exact = tolerances_of(config), tolerances_of(config) == TOLERANCES["fp32"]
    if config.precision.bf16:
        tolerances = tolerances._replace(gradient=_SHRUNK_BF16_GRADIENT)
    ours, theirs = _curves(folder, name, ITERATIONS)
    wrong = _compare_curves(ours, theirs, tolerances)
    by_iteration = [tolerances.gradient] + [_LATER_GRADIENT] * (ITERATIONS - 1) * is_exact
    wrong |= _compare_gradients(folder / name, folder / "reference", config, by_iteration)
    faults = _leaks(config) + (_drifted(folder / name, config) if is_exact else [])
    limits = "{:.0e} in loss, {:.0e} in gradient norm and {:.0e} in each gradient".format(*tolerances)
    limits += f" ({_LATER_GRADIENT:.0e} after iteration 1)" if is_exact else " of iteration 1"
    if wrong:
        mismatch = f"mismatch in {' and '.join(wrong)}: this layout differs from one process by more than {limits}"
        ties = sum(record.get("near_ties", 0) for record in theirs[: min(wrong.values())])
        if ties and not faults and not config.loss.moe_router_force_load_balancing:
            near_ties = text.plural(ties, "near-tie")
            raise NearTie(f"{mismatch}, after {near_ties} in routing; a fault shows with any --seed")
        faults.insert(0, mismatch)
    if faults:
        raise RunError("\n  ".join(faults))
    print(f"ok: this layout equals one process in {config.precision.name}, within {limits}")


def _compare_overlap(folder: Path) -> None:
    """By the later half of each run, since the first steps compile."""
    runs = (records.curve(list(records.read(folder / f"{name}.jsonl"))) for name in _OVERLAPS)
    off, on = (statistics.median(record["tokens_per_s"] for record in run[len(run) // 2 :]) for run in runs)
    print(f"with --tp-comm-overlap, this job's layers run {on / off:.2f} times as fast as without it")


def _run_both(folder: Path) -> None:
    train.import_for_cpu_ranks()
    for name in ("reference", "layout"):
        process = multiprocessing.get_context("fork").Process(target=_run_quietly, args=(folder / f"{name}.yaml",))
        process.start()
        process.join()
        if process.exitcode:
            raise RunError(f"the {name} run failed, as told above")


def _rehearse(config: Config, ranks: int) -> None:
    seeds = range(config.model.seed, config.model.seed + _SEEDS_TRIED)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            _write(folder := Path(scratch), replace(config, model=replace(config.model, seed=seed)), ranks, False)
            _run_both(folder)
            try:
                _compare(folder, "layout")
            except NearTie as tie:
                print(f"with --seed {seed}: {tie}", flush=True)
                continue
        if seed != seeds[0]:
            print("so the mismatch above was a near-tie that fell the other way, and no fault of the layout")
        return
    raise RunError(f"mismatch with each of {_SEEDS_TRIED} seeds: that is a fault, and no near-tie")


def _rehearse_recipe(configs: dict[str, Config], ranks: dict[str, int]) -> None:
    """Each phase's layout by itself, tensor by tensor. Then the whole, with each boundary."""
    done: dict[str, str] = {}
    for name, config in configs.items():
        print(text.printable(f"phase {name}"), flush=True)
        if (same := done.setdefault(repr(shrink(config, ranks[name], on_cluster=False)[:2]), name)) == name:
            _rehearse(config, ranks[name])
        else:
            print(text.printable(f"ok: shrunk, it is the same job as phase {same}"))
        print()
    print(f"all phases in turn, with {PHASE_ITERATIONS} iterations each", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, jobs = Path(scratch), zip(("reference", "layout"), shrink_recipe(configs, ranks), strict=True)
        first = next(iter(configs.values()))
        _write_files(folder, first, {name: flags | {"save": str(folder / name)} for name, flags in jobs})
        _run_both(folder)
        wrong = _compare_curves(*_curves(folder, "layout", PHASE_ITERATIONS * len(configs)), TOLERANCES["fp32"])
    if wrong:
        phase = [*configs][(min(wrong.values()) - 1) // PHASE_ITERATIONS]
        raise RunError(
            f"mismatch in {' and '.join(wrong)}: from phase {phase!r} on, the recipe differs from one process"
        )
    print(f"ok: through {text.plural(len(configs), 'phase')} and their layouts, the recipe equals one process")


def _phases(flags: Sequence[str], chosen: str | None) -> list[Checked]:
    parsed = parse(flags)
    plans = any("auto_parallel" in choices for choices in (parsed.choices, *(phase.own for phase in parsed.phases)))
    tell_notes(phases := checked_phases(flags, [], needs_vocab=plans))
    if chosen is not None and chosen not in (names := [phase.name for phase in phases if phase.name]):
        raise InputError(
            f"--phase {chosen}: the phases still to run are {', '.join(names) or 'none'}; give one, or none"
        )
    return [phase for phase in phases if chosen in (None, phase.name)]


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext verify", __doc__)
    parser.add_argument("--world-size", type=positive, metavar="N", help="the real job's ranks")
    parser.add_argument("--phase", metavar="NAME", help="of a recipe, only this one [all]")
    parser.add_argument(
        "--write", type=local_path, metavar="DIR", help="only write the jobs, for slurm/selftest.sbatch"
    )
    parser.add_argument("--compare", type=local_path, metavar="DIR", help="only compare the jobs that ran from there")
    parser.add_argument(
        "--compare-overlap", type=local_path, metavar="DIR", help="the same for --tp-comm-overlap's speed"
    )
    options, flags = parser.parse_with_flags(argv, "--nproc N gives the ranks to rehearse on [up to 8].")
    if options.compare:
        if (options.compare / "layout-fp32.yaml").exists():
            _compare(options.compare, "layout-fp32")
        return _compare(options.compare, "layout")
    if options.compare_overlap:
        return _compare_overlap(options.compare_overlap)
    configs, ranks = dict[str, Config](), dict[str, int]()
    for phase in _phases(flags, options.phase):
        with in_phase_named(phase.name):
            configs[phase.name], ranks[phase.name] = _job(phase, options.world_size)
    name, config = next(iter(configs.items()))
    if options.write:
        if len(configs) > 1:
            print(text.printable(f"note: this tests the layout of phase {name!r}; --phase NAME tests another's"))
        return _write(options.write.absolute(), config, config.world_size, on_cluster=True)
    return _rehearse(config, ranks[name]) if len(configs) == 1 else _rehearse_recipe(configs, ranks)
