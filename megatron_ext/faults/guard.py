"""Which updates to skip. It sees only numbers that all ranks share, so all decide alike."""

import math
import statistics

from megatron_ext.checkpoint.progress import Progress
from megatron_ext.config.run_flags import Faults

OVERFLOW, ASKED_FOR = "fp16 overflow", "--iterations-to-skip names it"
_WINDOW, _LEAST_HISTORY = 32, 8


def judge(progress: Progress, settings: Faults, loss: float, norm: float, scale_can_fall: bool) -> str | None:
    """Why this update must be skipped, if it must. Keeps the counts in `progress`."""
    reason = None
    if not math.isfinite(loss):
        reason = "non-finite loss"
    elif not math.isfinite(norm):
        reason = OVERFLOW if scale_can_fall else "non-finite gradient"
    elif settings.spike_factor and len(progress.recent_norms) >= _LEAST_HISTORY:
        usual = statistics.median(progress.recent_norms)
        if norm > settings.spike_factor * usual > 0:
            reason = f"gradient norm {norm:.3g}, where {usual:.3g} is usual"
    if reason:
        progress.skipped += 1
        progress.skipped_in_a_row += reason != OVERFLOW
    else:
        progress.skipped_in_a_row, progress.recent_norms = 0, [*progress.recent_norms, norm][-_WINDOW:]
    return reason


def exhausted(progress: Progress, settings: Faults) -> bool:
    return progress.skipped_in_a_row >= settings.skip_patience


def why_no_rollback(progress: Progress, settings: Faults, has_checkpoint: bool) -> str | None:
    if not settings.spike_factor:
        obstacle = "--spike-factor would roll back"
    elif progress.rollbacks >= settings.max_rollbacks:
        obstacle = f"all {settings.max_rollbacks} rollbacks are used (--max-rollbacks)"
    elif not has_checkpoint:
        obstacle = "there is no checkpoint in --save to roll back to"
    else:
        return None
    return (
        f"the {progress.skipped_in_a_row} updates up to iteration {progress.iteration} were all skipped "
        f"(--skip-patience); {obstacle}. `megatron-ext explain` finds the cause, and "
        "`megatron-ext samples` prints the batches"
    )
