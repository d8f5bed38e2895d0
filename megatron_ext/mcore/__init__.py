"""The adapter to megatron-core, with every patch and private name. Call `loading.import_megatron` first."""
