"""From text to Megatron's token files: `python -m data_tools --help`."""
