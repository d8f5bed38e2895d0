"""Python runs this as it starts, since build.py puts this folder on its path. So each rank, however it was started,
gets the emulator's parts as it imports the libraries that they belong to."""

from wrapt import register_post_import_hook

_PARTS = {
    "torch": "aten",
    "triton": "triton_kernels",
    "torch._inductor.runtime.triton_heuristics": "inductor",
    "transformer_engine.pytorch": "transformer_engine_calls",
}

for library, part in _PARTS.items():
    register_post_import_hook(f"tests.dry_run.emulated_gpu.{part}:install", library)
