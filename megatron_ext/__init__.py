"""LLM pretraining on megatron-core: one seed, one run, on any layout."""

__version__ = "0.1.0"
