"""Checkpoints that any layout can load, in megatron-core's torch_dist format."""
