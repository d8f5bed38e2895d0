"""`--help` and the flag reference, both made from the declarations. Run it to print `docs/flags.md`."""

import textwrap
from collections.abc import Sequence

from megatron_ext.config import batch_flags, data_flags, layout_flags, model_flags, optimizer_flags, run_flags
from megatron_ext.config.flag import Flag, spell
from megatron_ext.config.schema import FLAGS, names_in

_CONFIG_HELP = "Read flags from a YAML file, as keys with dashes or underscores. The command line wins."
_TOPICS = {
    "Model size": model_flags.SizeFlags,
    "Attention": model_flags.AttentionFlags,
    "Latent attention": model_flags.LatentAttentionFlags,
    "Hybrids": model_flags.HybridFlags,
    "Gated delta net": model_flags.DeltaNetFlags,
    "Mamba-2": model_flags.MambaFlags,
    "Positions": model_flags.PositionFlags,
    "Norms and residuals": model_flags.NormFlags,
    "MLP and biases": model_flags.MLPFlags,
    "Experts": model_flags.ExpertFlags,
    "Loss and load balancing": run_flags.Loss,
    "Seed, initialization and dropout": model_flags.RandomnessFlags,
    "muP": model_flags.MupFlags,
    "Data": data_flags.Data,
    "Tokenizer": data_flags.TokenizerFlags,
    "Batch size and length of the run": batch_flags.Batch,
    "Optimizer": optimizer_flags.Optimizer,
    "Learning rate": run_flags.Schedule,
    "Precision": layout_flags.Precision,
    "Parallelism": layout_flags.Parallel,
    "ZeRO, offload and recomputation": layout_flags.Memory,
    "Kernels": layout_flags.Kernels,
    "Saving and loading": run_flags.Checkpoint,
    "Stopping and faults": run_flags.Faults,
    "Evaluation": run_flags.Evaluation,
    "Logging and profiling": run_flags.Logging,
    "Plugins": run_flags.Extensions,
}
# The code reads these with other flags than those beside which a user looks for them.
_SHOWN_WITH = {
    "moe_router_enable_expert_bias": run_flags.Loss,
    "calculate_per_token_loss": run_flags.Loss,
    "use_distributed_optimizer": layout_flags.Memory,
    "eval_only": run_flags.Evaluation,
}


def _flags_of(section: type) -> list[Flag]:
    own = [name for name in names_in(section) if name not in _SHOWN_WITH]
    return [FLAGS[name] for name in own + [name for name, shown in _SHOWN_WITH.items() if shown is section]]


def _usage(flag: Flag) -> str:
    if flag.kind is bool:
        return spell(flag.name)
    value = {int: "N", float: "X"}.get(flag.kind, "PATH" if flag.path else "TEXT")
    if flag.choices:
        value = "{" + ",".join(map(str, flag.choices)) + "}"
    return f"{spell(flag.name)} {value}{'...' if flag.many else ''}"


def _default(flag: Flag) -> str:
    if flag.many:
        return " ".join(map(str, flag.default))
    return "" if not flag.default else f"{flag.default:.10g}" if flag.kind is float else str(flag.default)


def help_text(of_plugins: Sequence[Flag]) -> str:
    lines = [
        "  --config FILE",
        f"      {_CONFIG_HELP}",
        "  --no-X",
        "      Turn off the switch --X, or any flag that is off by default.",
    ]
    groups = {title: _flags_of(section) for title, section in _TOPICS.items()}
    groups["Plugins"] += of_plugins
    for title, flags in groups.items():
        lines.append(f"\n{title}:")
        for flag in flags:
            text = flag.help + (f" [{_default(flag)}]" if _default(flag) else "")
            lines += [f"  {_usage(flag)}", textwrap.indent(textwrap.fill(text, 94), " " * 6)]
    return "\n".join(lines)


def markdown() -> str:
    lines = [
        "# Flags",
        "",
        "These are the flags of `pretrain_gpt.py`. `make docs` generates this page from their declarations.",
        "",
        "`--no-X` and `--X false` turn the switch `--X` off. `--no-X` also turns off any other flag that is off by",
        "default, and so does a 0 where the flag has no other use for one. If a flag is repeated, the last one wins,",
        "except that each `--plugin` adds one. Whole numbers may have underscores.",
        "",
        "Each flag belongs to the model, to the run or to one start. That decides",
        "[which starts inherit it](checkpoints.md#what-a-start-inherits) from a checkpoint.",
        "",
        "## Config files",
        "",
        "`--config FILE` reads flags from a YAML file, as keys with dashes or underscores. The command line wins over",
        "the file. Relative paths start from the working folder. A file may state `config-version: 1`, which is also",
        "the format that is assumed without it.",
        "",
        "In a file, `$NAME` and `${NAME}` are environment variables, unless a path of that very name exists. An unset",
        "variable is an error, except in free text. An unquoted `null` or `None` means that the flag is not given, so",
        "a resume inherits it. `false` also turns off a flag with a value, as in `hidden-dropout: false`. It means",
        "the same as `null` for one that cannot be off.",
        "",
        "Under the key `phases`, a file can list [the phases of a recipe](recipes.md), each with flags of its own.",
    ]
    for title, section in _TOPICS.items():
        lines += ["", f"## {title}", "", "| Flag | Default | Meaning | Belongs to |", "|---|---|---|---|"]
        lines += [f"| `{_usage(f)}` | {_default(f)} | {f.help} | {f.scope.value} |" for f in _flags_of(section)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
