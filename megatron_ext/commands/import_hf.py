"""Turn a Hugging Face model into a checkpoint that any layout can load."""

import shlex
from collections.abc import Sequence

from megatron_ext.architecture import architecture_of
from megatron_ext.common.arguments import Parser, local, local_or_remote
from megatron_ext.common.termination import unwinding_on_term
from megatron_ext.common.text import printable


def main(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext import-hf", __doc__)
    parser.add_argument("source", type=local, metavar="NAME_OR_DIR", help="a model's name on the Hub, or its folder")
    parser.add_argument("--save", type=local_or_remote, required=True, metavar="DIR", help="for the new checkpoint")
    options = parser.parse_args(argv)
    from megatron_ext.hf.importing import import_model

    with unwinding_on_term():
        config, tokenizer = import_model(options.source, options.save, lambda note: print(printable(str(note))))
    print(f"imported {architecture_of(config).size_in_words()}, and {tokenizer.describe()}")
    print(printable(f"train from it with: --load {shlex.quote(options.save)} --finetune"))
