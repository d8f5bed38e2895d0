"""Show what a folder of checkpoints holds, and check the latest against its checksums."""

import shlex
from collections.abc import Sequence

from megatron_ext.architecture import describe
from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint import retention
from megatron_ext.checkpoint.folder import Folder, is_checkpoint, is_ours, other_format
from megatron_ext.checkpoint.manifest import Damaged, Manifest
from megatron_ext.common import text
from megatron_ext.common.arguments import Parser, local_or_remote
from megatron_ext.common.errors import InputError
from megatron_ext.common.places import Place
from megatron_ext.config import schema
from megatron_ext.config.parse import to_argv


def _describe(manifest: Manifest) -> list[tuple[str, str]]:
    model, progress = manifest.section(schema.Model), manifest.progress
    stated = {name: value for name, value in vars(model).items() if value != schema.FLAGS[name].default}
    parameters = manifest.parameters or describe(model, manifest.vocab).parameters
    rows = [
        ("format", f"torch_dist, megatron-ext version {manifest.version}"),
        ("model", f"{parameters:,} parameters, vocabulary {manifest.vocab:,}"),
        ("flags", shlex.join(to_argv(stated))),
        ("tokenizer", manifest.tokenizer["description"]),
        ("precision", manifest.section(schema.Precision).name),
        ("optimizer", "saved" if manifest.has_optimizer else "not saved"),
    ]
    for name, plugin in manifest.plugins.items():
        rows.append(("plugin", f"{name}: {shlex.join(to_argv({'plugin': plugin['source']} | plugin['flags']))}"))
    if manifest.parent:
        rows.append(("branch of", "{path}, run {run_id}".format(**manifest.parent)))
    if manifest.progress and (recipe := manifest.read_recipe()):
        rows.append(("phase", recipe.describe()))
    if manifest.progress and manifest.excluded:
        rows.append(("excludes", text.plural(len(manifest.excluded["documents"]), "document")))
    if manifest.progress and (skipped := manifest.flags["iterations_to_skip"]):
        rows.append(("skips", f"iterations {text.ranges(sorted(set(skipped)))}"))
    if manifest.averaged:
        return [*rows, ("average of", shlex.join(manifest.averaged))]
    if not progress:
        return [*rows, ("progress", "none: imported weights")]
    counts = (progress["iteration"], progress["consumed_samples"], progress["consumed_tokens"], progress["skipped"])
    return [
        *rows,
        ("progress", "iteration {:,}, {:,} samples, {:,} tokens, {:,} skipped".format(*counts)),
        ("run", manifest.run_id),
    ]


def _why_kept(path: Place, manifest: Manifest) -> str:
    marks = [
        f"for the branch in {mark.read_text(errors='replace').strip()}" if mark.suffix else f"by its file {mark.name}"
        for mark in retention.marks(path)
    ]
    reason, recipe = retention.reason_of(manifest), manifest.read_recipe()
    words = f"as the end of phase {recipe.name}" if recipe and reason is retention.Kept.PHASE else reason.value
    return "kept " + ", and ".join([words, *marks])


def main(argv: Sequence[str]) -> int:
    parser = Parser("megatron-ext inspect", __doc__)
    parser.add_argument("folder", type=local_or_remote, metavar="CHECKPOINT_DIR")
    parser.add_argument("--quick", action="store_true", help="check only the files' sizes")
    options = parser.parse_args(argv)
    folder = Folder(options.folder)
    candidates = folder.candidates()
    if reason := other_format(candidates[0] if candidates else folder.path):
        raise InputError(reason)
    if not candidates:
        raise InputError(f"{folder.path} holds no checkpoint; give the folder that --save wrote")
    rows, shown, status = [], None, 0
    for path in candidates:
        verified = path == candidates[0] and not options.quick
        try:
            manifest = manifests.read(path)
            (manifests.verify if verified else manifests.check_sizes)(path, manifest, manifest.files)
        except Damaged as damage:
            foreign = is_checkpoint(path) and not is_ours(path)
            rows.append(
                [path.name, "", "not ours; --finetune takes its weights" if foreign else f"damaged: {damage}", ""]
            )
            status |= not foreign
        else:
            shown, size = shown or manifest, sum(size for size, _ in manifest.files.values())
            rows.append(
                [
                    path.name,
                    text.size(size),
                    "checksums match" if verified else "sizes match",
                    _why_kept(path, manifest),
                ]
            )
    rows += [[name, "", "set aside", ""] for name in sorted(path.name for path in folder.path.glob("iter_*.*"))]
    if shown:
        print(text.printable(text.table(_describe(shown), "")))
    print(text.printable(text.table(rows)))
    if warning := folder.tracker_warning():
        print(text.printable(str(warning)))
    return status
