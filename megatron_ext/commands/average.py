"""Average the weights of several checkpoints of one model, for --eval-only, --finetune or export-hf."""

import re
from collections.abc import Iterator, Sequence

from megatron_ext.architecture.comparison import differences
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.folder import Folder
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.checkpoint.plugin_records import is_edited
from megatron_ext.checkpoint.start import open_start
from megatron_ext.common.arguments import Parser, local_or_remote
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import unwritable
from megatron_ext.common.places import Place, real
from megatron_ext.common.termination import unwinding_on_term
from megatron_ext.common.text import printable
from megatron_ext.config import schema
from megatron_ext.config.flag import spell


def _unequal(first: Manifest, second: Manifest) -> Iterator[str]:
    if first.tokenizer["fingerprint"] != second.tokenizer["fingerprint"]:
        yield "their tokenizers"
    models = [manifest.section(schema.Model) for manifest in (first, second)]
    if first.needed_plugins != second.needed_plugins:
        yield "their plugins"
    elif first.needed_plugins:  # which are not loaded, so the flags are compared as they are spelled
        defining = (name for name in vars(models[0]) if schema.FLAGS[name].defines_weights)
        yield from (spell(name) for name in defining if first.flags[name] != second.flags[name])
        for name in first.needed_plugins:
            one, other = first.plugins[name], second.plugins[name]
            # Before version 3, a checkpoint does not say which of them define weights.
            flags = one.get("defining", other.get("defining", one["flags"]))
            yield from (spell(flag) for flag in flags if one["flags"].get(flag) != other["flags"].get(flag))
            if is_edited(one, other):
                yield f"the code of the plugin {name!r}"
    else:
        yield from map(spell, differences(*models))


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext average", __doc__)
    parser.add_argument(
        "checkpoints",
        nargs="+",
        type=local_or_remote,
        metavar="CHECKPOINT",
        help="iter_* folders, or a run's for its latest",
    )
    parser.add_argument("--save", type=local_or_remote, required=True, metavar="DIR", help="for the new checkpoint")
    parser.add_argument("--allow-unrelated", action="store_true", help="also of runs that share no earlier checkpoint")
    options = parser.parse_args(argv)
    target = Folder(options.save)
    if (reason := unwritable(options.save, is_folder=True)) or target.is_used():
        raise InputError(f"--save {options.save}: {reason or 'already holds checkpoints'}; give another folder")
    paths = [open_start("", folder).candidates[0] for folder in options.checkpoints]
    if len({real(path) for path in paths}) < max(2, len(paths)):
        raise InputError("give two or more checkpoints, each once; DIR/iter_??????? names all of a run's")
    if aside := next(
        (path for path in paths if re.fullmatch(r"iter_\d+\.(superseded|damaged)(-\d+)?", path.name)), None
    ):
        raise InputError(f"{aside} was set aside, and is no part of its run; DIR/iter_??????? names those that are")
    found: dict[Place, Manifest] = {}
    try:
        for path in paths:
            found[path] = manifests.read(path)
            if difference := next(_unequal(found[paths[0]], found[path]), None):
                raise InputError(f"{paths[0]} and {path} differ in {difference}; give checkpoints of one model")
        for path, manifest in found.items():
            manifests.verify_for_reading(path, manifest, manifest.files)
    except Damaged as damage:
        raise InputError(f"{path} is damaged ({damage}); leave it out") from None
    if not (options.allow_unrelated or set.intersection(*(set(manifest.lineage) for manifest in found.values()))):
        raise InputError(
            "these checkpoints descend from no common run or model, so their mean would be no model; give those of one "
            "run, its branches or fine-tunes of one model, or give --allow-unrelated"
        )
    from megatron_ext.checkpoint.average import average

    try:
        with unwinding_on_term():
            average(found, target)
    except Damaged as damage:
        raise InputError(f"{damage.folder} is damaged ({damage}); leave it out") from None
    print(printable(f"saved the mean of {', '.join(map(str, paths))} as {target.checkpoint(0)}"))
