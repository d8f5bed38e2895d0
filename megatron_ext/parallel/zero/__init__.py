"""Data parallelism at every ZeRO stage: which rank holds which elements of the weights and their gradients."""
