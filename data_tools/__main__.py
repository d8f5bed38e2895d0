"""Turn text into the token files that pretrain_gpt.py reads."""

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from data_tools import convert, corpus, encoding, foreign_files, inputs, inspection, merge, preprocess, train_tokenizer
from data_tools.chats.messages import read_options
from data_tools.shuffle import DEFAULT_SEED
from megatron_ext.common.arguments import Parser, local, local_or_remote, local_path, positive
from megatron_ext.common.errors import InputError, exit_status
from megatron_ext.config import schema
from megatron_ext.config.flag import spell
from megatron_ext.runtime.ranks import host_cores

# Options of Megatron-LM's tools/preprocess_data.py that cannot change the tokens, and how many values each takes.
_IGNORED = {
    "--dataset-impl": 1,
    "--chunk-size": 1,
    "--log-interval": 1,
    "--partitions": 1,
    "--keep-sequential-samples": 0,
    "--legacy-tokenizer": 0,
}


def _add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input", nargs="+", type=local_or_remote, required=True, metavar="F", help="files, globs or folders of text")
    add("--json-keys", nargs="+", default=["text"], metavar="KEY", help="keys of texts or chats, such as a.b [text]")
    add("--text-unit", choices=corpus.TEXT_UNITS, help="one document of a plain text file")
    add("--max-document-mb", type=positive, default=16, metavar="N", help="millions of characters in a document [16]")
    add("--skip-bad-lines", action="store_true", help="count and list broken lines, instead of stopping")


def _add_tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    for name in schema.names_in(schema.TokenizerFlags):
        flag = schema.FLAGS[name]
        parser.add_argument(
            spell(name), nargs="+" if flag.many else 1, type=local if flag.path else str, help=flag.help
        )


def _add_output_flags(parser: argparse.ArgumentParser, shuffles: bool, has_switch: bool = True) -> None:
    parser.add_argument("--output-prefix", type=local_or_remote, required=True, metavar="P")
    parser.set_defaults(shuffle=shuffles, seed=None)
    if has_switch:
        parser.add_argument(
            "--shuffle", action=argparse.BooleanOptionalAction, default=True, help="the documents [yes]"
        )
    if shuffles:
        parser.add_argument("--seed", type=int, metavar="N", help=f"of the shuffle [{DEFAULT_SEED}]")


def _seed(options: argparse.Namespace) -> int | None:
    if not options.shuffle and options.seed is not None:
        raise InputError("--seed is that of the shuffle, which --no-shuffle turns off; give one of them")
    return (DEFAULT_SEED if options.seed is None else options.seed) if options.shuffle else None


def _json_object(word: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(word), dict):
            return json.dumps(read_options(options))
    raise argparse.ArgumentTypeError("""needs a JSON object, such as '{"enable_thinking": false}'""")


def _tokenizer_flags(options: argparse.Namespace) -> schema.TokenizerFlags:
    given = {name: vars(options)[name] for name in schema.names_in(schema.TokenizerFlags)}
    given = {name: words for name, words in given.items() if words not in (None, [""])}
    return schema.TokenizerFlags(**{name: schema.FLAGS[name].parse(words) for name, words in given.items()})


def _reading(options: argparse.Namespace) -> corpus.Reading:
    keys = tuple(dict.fromkeys(options.json_keys))
    return corpus.Reading(keys, options.text_unit, min(options.max_document_mb, 10**9) * 10**6, options.skip_bad_lines)


def _part(word: str) -> tuple[int, int]:
    index, _, count = word.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count) <= 10**6):
        raise argparse.ArgumentTypeError(f"needs INDEX/COUNT with 0 <= INDEX < COUNT <= 1000000, not {word!r}")
    return int(index), int(count)


def _parser() -> Parser:
    parser = Parser("python -m data_tools", __doc__)
    verbs: Any = parser.add_subparsers(dest="verb", required=True)

    verb = verbs.add_parser("train-tokenizer", help="train a lossless SentencePiece tokenizer")
    _add_corpus_flags(verb)
    verb.add_argument("--vocab-size", type=positive, required=True, metavar="N")
    verb.add_argument("--output", type=local_path, required=True, metavar="tok.model")

    verb = verbs.add_parser("preprocess", help="tokenize a corpus into P_KEY_document.bin and .idx")
    _add_corpus_flags(verb)
    _add_tokenizer_flags(verb)
    _add_output_flags(verb, shuffles=True)
    verb.add_argument(
        "--parse-special-tokens", action="store_true", help="the corpus is already formatted, and means those it spells"
    )
    verb.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="options that the chat template takes"
    )
    verb.add_argument(
        "--append-eod",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="end each document with the end-of-document token [yes]",
    )
    verb.add_argument("--prepend-bos", action="store_true", help="begin each document with the start token")
    verb.add_argument("--bos-token", default="", metavar="TEXT", help="the start token [the tokenizer's own]")
    for flag, values in _IGNORED.items():
        ignored: Any = {"nargs": values} if values else {"action": "store_true"}
        verb.add_argument(flag, dest=flag, help=argparse.SUPPRESS, **ignored)
    verb.add_argument("--workers", type=positive, metavar="N", help="processes that tokenize [all cores]")
    verb.add_argument("--part", type=_part, metavar="I/N", help="take only the I-th of N runs of the input files")

    for name, does in (("merge", "in the order given"), ("shuffle", "and shuffle their documents")):
        verb = verbs.add_parser(name, help=f"join token files, {does}")
        what = "prefixes, .idx files, or a folder"
        verb.add_argument("--input", nargs="+", type=local_or_remote, required=True, metavar="P", help=what)
        _add_output_flags(verb, shuffles=name == "shuffle", has_switch=False)

    verb = verbs.add_parser("convert", help="turn the token files of another tool into P.bin and .idx")
    add = verb.add_argument
    add("--format", choices=foreign_files.ENDINGS, help="the tool that wrote them [as the files tell]")
    add("--input", nargs="+", type=local_or_remote, required=True, metavar="F", help="files, globs or folders")
    _add_output_flags(verb, shuffles=True)
    _add_tokenizer_flags(verb)
    add("--token-bytes", type=int, choices=(2, 4), help="the width of a token, where no file records it")
    add("--append-eod", action="store_true", help="the documents have no end token, even if they seem to")
    add("--drop-loss-masks", action="store_true", help="go on without datatrove's .ds.loss files")

    verb = verbs.add_parser("inspect", help="show a token file's counts, lengths and some documents")
    verb.add_argument("prefix", type=local_or_remote, metavar="P")
    verb.add_argument("--samples", type=positive, default=3, metavar="N", help="documents to show [3]")
    _add_tokenizer_flags(verb)
    return parser


def _run(argv: Sequence[str]) -> None:
    options = _parser().parse_args(argv)
    if options.verb == "train-tokenizer":
        found = inputs.find_files(options.input)
        print(found.report(), flush=True)
        train_tokenizer.train(found.files, _reading(options), options.vocab_size, options.output)
    elif options.verb == "preprocess":
        cores = host_cores()
        if (options.workers or 0) > 1024:
            raise InputError(f"--workers {options.workers} is over the limit of 1024; this machine has {cores} cores")
        if ignored := [flag for flag in _IGNORED if vars(options)[flag]]:
            print(f"note: ignored, as they cannot change the result: {' '.join(ignored)}")
        ends = (options.append_eod, options.prepend_bos, options.bos_token)
        for_chats = (options.parse_special_tokens, options.chat_template_kwargs or "", date.today())
        task = encoding.Task(_reading(options), _tokenizer_flags(options), *ends, *for_chats, _seed(options))
        preprocess.run(task, options.input, options.output_prefix, options.workers or cores, options.part)
    elif options.verb in ("merge", "shuffle"):
        merge.merge(options.input, options.output_prefix, _seed(options))
    elif options.verb == "convert":
        choices = (options.format, options.token_bytes, options.append_eod, options.drop_loss_masks, _seed(options))
        convert.run(convert.Task(_tokenizer_flags(options), *choices), options.input, options.output_prefix)
    else:
        inspection.show(options.prefix, _tokenizer_flags(options), options.samples)


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


if __name__ == "__main__":
    sys.exit(main())
