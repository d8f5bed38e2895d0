"""The GPT, built from megatron-core's layers."""
