"""megatron-core's wrappers of Transformer Engine's layers. Only a GPU can import this package's modules."""
