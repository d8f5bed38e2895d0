"""Devices, ranks, process groups, and what adapts megatron-core to them."""
