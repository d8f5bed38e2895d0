"""Measurements. Each compares things side by side, in one run. `docs/performance.md` has the results."""

import os

# Keeps the profiler's own messages out of the tables. torch reads these as it loads.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
