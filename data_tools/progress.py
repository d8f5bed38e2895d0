"""The progress bar of a long command."""

import sys
from typing import Any

from tqdm import tqdm


def bar(total: int, unit: str, initial: int = 0) -> tqdm:
    """In a log file, it is one line a minute."""
    pace: dict[str, Any] = (
        {} if sys.stderr.isatty() else {"mininterval": 60, "maxinterval": 60, "delay": 60, "ncols": 0}
    )
    tqdm.monitor_interval = 0
    return tqdm(total=total, initial=initial, unit=unit, unit_scale=True, **pace)
