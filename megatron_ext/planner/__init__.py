"""Memory and time of a layout, worked out without running it. Nothing here imports torch."""
