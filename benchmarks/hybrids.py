"""Recurrent layers on one CPU core: their speed beside transformers', how they scale, and how well they learn."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from benchmarks import commands, contenders, learning, shapes
from benchmarks.speed import step_memory
from benchmarks.turns import Contender, Step, race, ratio
from megatron_ext.architecture import architecture_of
from megatron_ext.common.text import size, table
from megatron_ext.config.parse import to_argv
from megatron_ext.job import Job, prepare
from megatron_ext.mcore.loading import import_megatron

LENGTH = 2048
_ATTENTION = shapes.shape(4, 384, 6, LENGTH, 8192, 1) | shapes.LLAMA | {"num_query_groups": 2}
_DELTA_NET = {"experimental_attention_variant": "gdn", "linear_attention_freq": "4", "attention_output_gate": True}
_DELTA_NET |= {"qk_layernorm": True}
_NEMOTRON = {"swiglu": False, "activation": "squared-relu", "position_embedding_type": "none", "num_layers": 8}
_NEMOTRON |= {"hybrid_layer_pattern": "M-M-M-*-"}


def _delta_net(heads: int, channels: int) -> shapes.Flags:
    widths = {"linear_key_head_dim": channels, "linear_value_head_dim": channels}
    return _DELTA_NET | widths | {"linear_num_key_heads": heads // 2, "linear_num_value_heads": heads}


def _mamba(heads: int, channels: int) -> shapes.Flags:
    return (
        _NEMOTRON
        | {"mamba_num_heads": heads, "mamba_num_groups": 2, "mamba_head_dim": channels}
        | {"mamba_state_dim": channels}
    )


MODELS = {"gated delta net": _ATTENTION | _delta_net(12, 64), "Mamba-2": _ATTENTION | _mamba(12, 64)}


def first_mixer(job: Job, world: Any) -> Iterator[Step]:
    """Its forward and backward pass, with its two matmuls."""
    from megatron_ext.nn import alone
    from megatron_ext.nn.modules import module_of

    block, model = architecture_of(job.config).blocks[0], job.config.model
    backend = alone.backend(job.config, 1, world.device)
    module, context = (
        module_of(block.mixer, backend),
        alone.context(block, backend, np.zeros((1, model.seq_length), int)),
    )
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    hidden = torch.randn(model.seq_length, 1, model.hidden_size, requires_grad=True)
    yield lambda: torch.autograd.grad(module(hidden, context).sum(), [hidden, *module.parameters()])


def speed(rounds: int) -> None:
    rows = [["", "tokens/s", "over transformers'", "memory in a step", "transformers'"]]
    for (kind, model), compiles in product(MODELS.items(), (False, True)):
        name, flags = f"{kind}, both {'compiled' if compiles else 'eager'}", model | {"compile": compiles}
        field = {"ours": Contender(contenders.ours, flags), "theirs": Contender(contenders.transformers, flags)}
        speeds, memory = race(field, rounds, step_memory)
        rate = f"{statistics.median(speeds['ours']):,.0f}"
        rows.append([name, rate, ratio(speeds["ours"], speeds["theirs"]), size(memory["ours"]), size(memory["theirs"])])
    print(table(rows, ""), end="\n\n", flush=True)


def scaling(rounds: int) -> None:
    rows = [[f"one layer, {10 * LENGTH:,} tokens over {LENGTH:,}", "time", "memory"]]
    for name, flags in MODELS.items():
        field = {str(n): Contender(first_mixer, flags | {"seq_length": n * LENGTH}) for n in (1, 10)}
        speeds, memory = race(field, rounds, step_memory)
        rows.append([name, ratio([10 * one for one in speeds["1"]], speeds["10"]), f"{memory['10'] / memory['1']:.2f}"])
    print(table(rows, ""), end="\n\n", flush=True)


def _mean(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.pstdev(values):.3f}"


def learning_of(text: str, seeds: int) -> None:
    """The MLPs' widths give all models the same number of parameters, within 1%."""
    llama = shapes.LLAMA | {"num_query_groups": 2, "num_layers": 4, "ffn_hidden_size": 320}
    delta_net = llama | _delta_net(4, 24) | {"ffn_hidden_size": 280}
    models = {
        "attention": llama,
        "gated delta net": delta_net,
        "Mamba-2": llama | _mamba(4, 24) | {"ffn_hidden_size": 432},
    }
    models["gated delta net, predicting two tokens"] = delta_net | {"mtp_num_layers": 1}
    rows = [["", "parameters", "validation loss", "second token: first 10 steps", "last 10"]]
    with tempfile.TemporaryDirectory() as folder:
        on_text = learning.small_run(text, folder)
        for name, model in models.items():
            runs = [commands.train(on_text | model | {"seed": seed}) for seed in range(seeds)]
            second = [curve for run in runs if (curve := commands.values(run, "mtp_1_loss"))]
            ends = [
                _mean([statistics.mean(c[end]) for c in second]) if second else ""
                for end in (slice(10), slice(-10, None))
            ]
            count = architecture_of(prepare(to_argv(on_text | model)).config).parameters
            rows.append([name, f"{count:,}", _mean([commands.values(run, "valid_loss")[-1] for run in runs]), *ends])
    print(table(rows, ""))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--text", help="in place of the speeds, compare the losses on this plain text of a megabyte or more"
    )
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.text:
        learning_of(options.text, options.seeds)
    else:
        import_megatron(on_gpu=False)
        speed(options.rounds)
        scaling(options.rounds)


if __name__ == "__main__":
    main()
