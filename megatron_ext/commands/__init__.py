"""The verbs of `megatron-ext`, one to a module. Each has `main(argv)`."""
