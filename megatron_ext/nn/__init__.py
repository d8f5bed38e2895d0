"""The modules that run an `architecture`, inside megatron-core's `GPTModel`."""
