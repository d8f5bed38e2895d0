"""An update rule over whole matrices: Muon, with each row scaled by its own second moment. See docs/extending.md.

python pretrain_gpt.py --config examples/tiny.yaml --plugin examples/update_rule.py --optimizer row-muon
"""

from typing import Any

from torch import Tensor

from megatron_ext import Plugin

plugin = Plugin("row-muon")
plugin.flag("row-beta", 0.95, "Decay rate of the momentum, and of each row's second moment.")


def shapes(rows: int, columns: int, flags: Any) -> dict[str, tuple[int, ...]]:
    return {"momentum": (rows, columns), "row_squares": (rows, 1)}


def orthogonalized(x: Tensor) -> Tensor:
    if len(x) > len(x.T):
        return orthogonalized(x.T).T
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


# The update is orthogonal, with elements of a fixed size, so under muP its rate falls with the root of the width.
@plugin.update_rule("row-muon", state=shapes, mup_power=0.5, flops=lambda *sides: 30 * min(sides) ** 2 * max(sides))
def row_muon(gradient: Tensor, state: Any, matrix: Any) -> Tensor:
    share = 1 - matrix.flags.row_beta
    update = orthogonalized(state.momentum.lerp_(gradient, share))
    state.row_squares.lerp_(update.square().mean(1, keepdim=True), share)
    update = update / (state.row_squares.sqrt() + 1e-8)
    return 0.2 * update / (update.square().mean().sqrt() + 1e-8)
