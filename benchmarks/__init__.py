"""Measurements. Each compares things side by side, in one run. `docs/performance.md` has the results."""
