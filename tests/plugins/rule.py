"""An update rule that uses all that a rule is given, and in which every element depends on the whole matrix."""

from megatron_ext import Plugin

plugin = Plugin("factored")
plugin.flag("kept-columns", 2, "A size of its state.")


def shapes(rows, columns, flags):
    return {"momentum": (rows, columns), "rows": (rows, 1), "columns": (flags.kept_columns,), "count": ()}


@plugin.update_rule("factored", shapes, reads_weights=True, mup_power=1)
def factored(gradient, state, matrix):
    state.count += 1
    state.momentum.lerp_(gradient, 0.5)
    state.rows.lerp_(gradient.square().mean(1, keepdim=True), 0.3)
    state.columns.lerp_(gradient[:, : len(state.columns)].square().mean(0), 0.3)
    update = state.momentum / (state.rows + state.rows.mean() + state.columns.mean() + 1e-12).sqrt()
    by_place = 1 + (matrix.layer + 2 * (matrix.expert or 0) + 3 * matrix.section + len(matrix.name)) % 7 / 7
    return update * by_place * state.count / matrix.step + matrix.lr * 100 * matrix.weights.flip(0, 1)
