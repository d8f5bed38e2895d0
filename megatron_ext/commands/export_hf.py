"""Turn a checkpoint into a Hugging Face model: safetensors, config and tokenizer."""

from collections.abc import Sequence

from megatron_ext.checkpoint import manifest as manifests
from megatron_ext.checkpoint.start import open_start
from megatron_ext.common.arguments import Parser, local_or_remote, local_path
from megatron_ext.common.errors import InputError
from megatron_ext.common.files import unwritable
from megatron_ext.common.termination import unwinding_on_term
from megatron_ext.common.text import printable
from megatron_ext.hf.servers import SERVERS


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext export-hf", __doc__)
    parser.add_argument(
        "checkpoint", type=local_or_remote, metavar="CHECKPOINT_DIR", help="a run's --save, or one iteration in it"
    )
    parser.add_argument(
        "--output", type=local_path, required=True, metavar="DIR", help="for the model and its tokenizer"
    )
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="the iteration [the latest]")
    parser.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="[what the model was trained in]")
    parser.add_argument(
        "--for",
        dest="servers",
        nargs="+",
        action="extend",
        default=[],
        type=str.lower,
        choices=["transformers", *(server.lower() for server in SERVERS)],
        help="refuse unless the export is right in each of these [in any one server]",
    )
    options = parser.parse_args(argv)
    reason = unwritable(options.output, is_folder=True)
    if reason or (options.output.exists() and any(options.output.iterdir())):
        raise InputError(f"--output {options.output}: {reason or 'is not empty'}; give another folder")
    path = open_start("", options.checkpoint, options.ckpt_step).candidates[0]
    try:
        manifest = manifests.read(path)
        manifests.verify_for_reading(path, manifest, manifest.files)
        from megatron_ext.hf.exporting import export_model
        from megatron_ext.runtime.device import DTYPES

        with unwinding_on_term():
            form = export_model(path, manifest, options.output, DTYPES.get(options.dtype), options.servers)
    except manifests.Damaged as damage:
        raise InputError(f"{path} is damaged ({damage}); choose another with --ckpt-step") from None
    print(printable(f"exported {path} to {options.output}, as {form.class_name}"))
    if form.left_out:
        print(f"note: {form.what_it_leaves_out()}")
    if form.limits:
        print(printable(f"warning: {form.where_it_runs()}"))
