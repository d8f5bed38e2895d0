"""Data parallelism and the weight update, for every ZeRO stage."""
