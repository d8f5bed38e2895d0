"""Token files, the order of samples, and the loader. Nothing here imports torch."""
