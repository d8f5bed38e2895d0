"""Fits Inductor to the interpreter, whose time goes by the number of programs and hardly by their size."""

from dataclasses import replace

import wrapt
from triton import next_power_of_2

_ELEMENTS = 2**17
# FlexAttention's masks have blocks of this size, which its kernels' own must divide.
_FLEX_BLOCK = 128


def _enlarge_rows(run, kernel, arguments, options):
    from torch._inductor.runtime.hints import TRITON_MAX_BLOCK

    blocks, sizes = kernel.configs[0].kwargs, dict(zip(kernel.fn.arg_names, arguments, strict=False))
    if blocks.keys() <= {"XBLOCK", "YBLOCK", "R0_BLOCK"}:
        room = max(1, _ELEMENTS // blocks.get("R0_BLOCK", next_power_of_2(sizes.get("r0_numel", 1))))
        for axis in "XY":
            if f"{axis}BLOCK" in blocks and (rows := sizes.get(f"{axis.lower()}numel")):
                # Inductor leaves a mask out where the rows are a multiple of its own largest block.
                blocks[f"{axis}BLOCK"] = block = min(next_power_of_2(rows), TRITON_MAX_BLOCK[axis], room)
                room //= block
    return run(*arguments, **options)


def _enlarge_flex(choose, _, arguments, options):
    first = choose(*arguments, **options)[0]
    return [replace(first, **{name: _FLEX_BLOCK for name in vars(first) if name.startswith("block_")})]


def install(heuristics):
    wrapt.wrap_function_wrapper(heuristics, "CachingAutotuner.run", _enlarge_rows)

    @wrapt.when_imported("torch._functorch.config")
    def keep_triton_operators_whole(config):
        """Inductor cannot take an interpreted kernel out of its `torch.library.triton_op`."""
        config.decompose_custom_triton_ops = False

    @wrapt.when_imported("torch._inductor.choices")
    def enlarge_flex(choices):
        for direction in ("fwd", "bwd"):
            wrapt.wrap_function_wrapper(
                choices, f"InductorChoices.get_flex_attention_{direction}_configs", _enlarge_flex
            )
