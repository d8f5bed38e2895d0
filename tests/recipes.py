"""A small recipe with each kind of boundary, on real text and chats."""

import json

import yaml

from tests import chats
from tests.harness import LLAMA, data_command
from tests.once import once


def write(path, shared, phases):
    """A value of None takes a shared flag out."""
    flags = {name: value for name, value in shared.items() if value is not None} | {"phases": phases}
    path.write_text(yaml.safe_dump(json.loads(json.dumps(flags, default=str)), sort_keys=False))
    return path


def four_phases(corpus):
    """Its shared flags and its phases, which end at iterations 5, 9, 12 and 16."""

    def make(folder):
        second = chats.write_lines(folder / "second.jsonl", [{"text": text.upper()} for text in corpus.documents[:60]])
        data_command(
            "preprocess", "--input", second, "--tokenizer-model", corpus.tokenizer, "--output-prefix", folder / "s"
        )
        return str(folder / "s_text_document"), chats.preprocessed("gemma", corpus.tokenizer, folder, 60).flags

    second, of_chats = once("a recipe's data", make)
    tokenizer = {name: of_chats[name] for name in ("tokenizer_model", "tokenizer_special_tokens")}
    shared = LLAMA | corpus.flags | tokenizer | {"num_layers": 2, "train_iters": None, "lr": 3e-4, "split": "8,2,0"}
    shared |= {"lr_decay_style": "constant", "eval_interval": 4, "save_interval": 2, "keep_checkpoints": 1}
    blend = [1, corpus.prefix, 2, second]
    return shared, [
        {"name": "pretrain", "train_iters": 5, "weight_decay": 0.3, "rampup_batch_size": [6, 6, 12]},
        {"name": "blend", "train_tokens": 4 * 12 * 12, "data_path": blend, "lr": 2e-4},
        {"name": "long", "train_samples": 18, "seq_length": 24, "global_batch_size": 6, "rotary_base": 50000},
        {"name": "chat", "train_iters": 4, "seq_length": 96, "data_path": of_chats["data_path"], "sft": True},
    ]
