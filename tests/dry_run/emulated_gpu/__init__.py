"""The null device, with values and a check for races. docs/emulated-gpu.md says what it shows."""
