"""The job that repeats a leg of a run, on a layout of its own and with no outputs. No torch import."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_ext import validation
from megatron_ext.checkpoint import inheritance, plugin_records
from megatron_ext.checkpoint.manifest import Manifest
from megatron_ext.checkpoint.start import Start
from megatron_ext.checkpoint.stored_flags import relocated_flags
from megatron_ext.common.errors import InputError, collect
from megatron_ext.common.notes import Note
from megatron_ext.common.places import Place, place
from megatron_ext.config import schema
from megatron_ext.config.data_flags import CACHE_FLAGS, DATA_FLAGS
from megatron_ext.config.flag import Scope, spell
from megatron_ext.config.phases import in_phase, overridden
from megatron_ext.config.resolve import resolve
from megatron_ext.config.schema import FLAGS, Config
from megatron_ext.config.setting import Choices, Parsed
from megatron_ext.data.datasets import open_datasets
from megatron_ext.data.source import Source
from megatron_ext.job import preparation
from megatron_ext.job.job import Job
from megatron_ext.job.legs import Leg
from megatron_ext.planner import hardware
from megatron_ext.planner.search import LAYOUT_FLAGS
from megatron_ext.runtime.ranks import Ranks
from megatron_ext.tokenizer import Tokenizer, load_tokenizer

# How a replay runs is its user's to say.
_OWN = (
    *schema.names_in(schema.Parallel, schema.Memory, schema.Kernels, schema.Extensions),
    *("micro_batch_size", "num_workers", "distributed_timeout_minutes", *CACHE_FLAGS),
)


def _of_the_leg(leg: Leg) -> dict:
    """An evaluation is no part of it."""
    left_out = schema.names_in(schema.Evaluation, schema.Checkpoint)
    flags = {
        name: value
        for name, value in leg.flags.items()
        if name not in FLAGS or (FLAGS[name].scope is not Scope.START and name not in left_out)
    }
    # The length is known by now, in iterations or samples.
    return relocated_flags(flags, leg.working_folder) | {"train_tokens": 0, "eval_iters": 0}


def tokenizer_of(leg: Leg, checkpoint: tuple[Place, Manifest] | None) -> Tokenizer:
    """A checkpoint's own copy is sure to be the run's."""
    if checkpoint:
        return load_tokenizer(checkpoint[1].tokenizer_flags(checkpoint[0]))
    return load_tokenizer(resolve(_of_the_leg(leg)).tokenizer)


def config_of(leg: Leg) -> Config:
    """On one process, and without the plugins."""
    return replace(resolve(_of_the_leg(leg), vocab=leg.vocab), began=leg.began)


def sources_of(leg: Leg, config: Config, tokenizer: Tokenizer, moved: Choices | None = None) -> list[Source]:
    """The leg's training data, from where it was, or else from where the flags in `moved` say that it is now."""
    problems: list[str] = []
    ways = [config.data]
    if moved and moved.values:
        ways.append(resolve(overridden(Choices(vars(config.data)), moved).values).data)
    for data in ways:
        problems.clear()
        with collect(problems):
            sources = open_datasets(replace(config, data=data), tokenizer, ["train"])["train"]
            if {source.identity: source.weight for source in sources} == leg.blend:
                return list(map(leg.excluded.applied_to, sources))
            problems.append("the data's files or weights are no longer those that the run has read")
    fix = "put the run's data back" + ", or say with --data-path where it is now" * (moved is not None)
    raise InputError(*(f"{problem}; {fix}" for problem in problems))


def replay_jobs(start: Start, legs: list[Leg], parsed: Parsed, tokenizer: Tokenizer, ranks: Ranks) -> list[Job]:
    """One for each leg, all on the same layout. The first has the notes."""
    if parsed.problems:
        raise InputError(*parsed.problems)
    given, names = parsed.choices, [phase.name for phase in parsed.phases]
    if legs[-1].phase in names:
        given = in_phase(given, parsed.phases, names.index(legs[-1].phase))
    own, jobs = given.only(_OWN).values, list[Job]()
    if ranks.size > 1 and own.get("nproc", ranks.size) != ranks.size:
        raise InputError(f"--nproc {own['nproc']} starts ranks, and a launcher has started {ranks.size}; remove it")
    notes = [*parsed.notes, *_passed_over(given, legs[-1])]
    for leg in reversed(legs):
        config = _config(leg, own, ranks, notes)
        if config.parallel.auto_parallel:
            own |= {name: config.flags()[name] for name in LAYOUT_FLAGS} | {"auto_parallel": False}
        # A run's records never have code imported by themselves.
        if problems := list(plugin_records.problems(leg.plugins, config, start.path or place(leg.flags["save"]), True)):
            raise InputError(*problems)
        sources = sources_of(leg, config, tokenizer, given.only(DATA_FLAGS))
        jobs.insert(0, Job(config, tokenizer, {"train": sources}, start, leg.excluded, notes))
    return jobs


def _config(leg: Leg, own: dict, ranks: Ranks, notes: list[Note]) -> Config:
    parsed = Parsed(_of_the_leg(leg) | own | {"no_load_optim": not leg.keeps_optimizer}, notes=notes)
    preparation.rehearse_on_cpus(parsed)
    config = resolve(parsed.values, own.get("nproc", ranks.size), leg.vocab)
    if size := inheritance.micro_batch_size(leg.flags["micro_batch_size"], config):
        config = resolve(parsed.values | {"micro_batch_size": size}, config.world_size, leg.vocab)
    if config.parallel.auto_parallel:
        gpu = None if config.parallel.distributed_backend == "gloo" else hardware.detect()
        machine = hardware.machine_of(gpu, ranks.local_size if ranks.size > 1 else config.world_size)
        config = preparation.auto_parallel(config, parsed, machine)
    if problems := [*validation.layout_problems(config), *validation.conflicts(config, own)]:
        raise InputError(*problems)
    return replace(config, began=leg.began)


def _passed_over(given: Choices, leg: Leg) -> Iterator[Note]:
    others = [
        spell(name)
        for name, value in given.values.items()
        if name not in (*_OWN, *DATA_FLAGS) and value != leg.flags.get(name, value)
    ]
    if others:
        yield Note(f"a replay has the run's own flags and writes nothing, so these have no effect: {' '.join(others)}")
