"""How many ranks a job can use, and on which nodes."""

from collections.abc import Mapping, Sequence

from megatron_ext.common.errors import InputError
from megatron_ext.job.layouts import Checked, in_phase_named, no_layout
from megatron_ext.planner import hardware, search
from megatron_ext.planner.hardware import Machine

# How far above --min-ranks a valid layout is looked for, when the flags are checked.
_SEARCHED = 4096


class Sizes:
    def __init__(self, phases: Sequence[Checked], fewest: int, most: int | None) -> None:
        self.fewest, self.most = fewest, most
        self._phases = phases
        self._known: dict[tuple[int, Machine], bool] = {}

    def allows(self, ranks: int, machine: Machine) -> bool:
        if (ranks, machine) not in self._known:
            self._known[ranks, machine] = all(_fits(phase, ranks, machine) for phase in self._phases)
        return self._known[ranks, machine]

    def first_valid(self) -> int:
        last = min(self.most or self.fewest + _SEARCHED, self.fewest + _SEARCHED)
        for ranks in range(self.fewest, last + 1):
            if self.allows(ranks, hardware.BOUNDLESS):
                return ranks
        problem = f"no number of ranks from {self.fewest} to {last} will do (--min-ranks, --max-ranks)"
        unfit = next(phase for phase in self._phases if not _fits(phase, self.fewest, hardware.BOUNDLESS))
        with in_phase_named(unfit.name):
            raise InputError(problem, *no_layout(unfit.flags, self.fewest, on_gpu=False).problems)

    def place(self, slots: Mapping[str, int], gpu: hardware.GPU | None) -> dict[str, int]:
        """The ranks on each node, for the most ranks that have a layout that fits. Nothing if none has."""
        total = sum(slots.values())
        for ranks in range(min(total, self.most or total), self.fewest - 1, -1):
            placed = fill(slots, ranks)
            if self.allows(ranks, hardware.machine_of(gpu, min(placed.values()))):
                return placed
        return {}


def _fits(phase: Checked, ranks: int, machine: Machine) -> bool:
    return any(plan.fits for plan in search.layouts(phase.flags, phase.vocab, ranks, machine))


def fill(slots: Mapping[str, int], ranks: int) -> dict[str, int]:
    """On as few nodes as can be; and evenly if that takes no more of them, so that no TP group spans two."""
    placed: dict[str, int] = {}
    for node in sorted(slots, key=lambda node: -slots[node]):
        if (left := ranks - sum(placed.values())) > 0:
            placed[node] = min(slots[node], left)
    each, spare = divmod(ranks, len(placed))
    return dict.fromkeys(placed, each) if not spare and all(slots[node] >= each for node in placed) else placed
