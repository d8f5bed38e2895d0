"""Tokenizers, behind one interface. Text that spells a special token stays text."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from megatron_ext.config import schema
from megatron_ext.errors import InputError

SENTENCEPIECE_FILE = "tokenizer.model"
HUGGING_FACE_FILE = "tokenizer.json"
HUGGING_FACE_CONFIG = "tokenizer_config.json"
_SPACE_MARK = "\u2581"


class Tokenizer(ABC):
    kind: str
    size: int
    eod: int

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def _pieces(self) -> list[str]:
        """The text of each id."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What to put in a folder, for `stored_flags` to open."""

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever their files' names or formats."""
        return hashlib.sha256(json.dumps([self.size, self.eod, self._pieces()]).encode()).hexdigest()[:16]

    def describe(self) -> str:
        return f"{self.kind} with {self.size:,} tokens ({self.fingerprint[:8]})"


class NullTokenizer(Tokenizer):
    """The text is the ids."""

    kind = "NullTokenizer"

    def __init__(self, vocab_size: int) -> None:
        self.size, self.eod = vocab_size + 1, vocab_size

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._id(word) for word in text.split()] for text in texts]

    def _id(self, word: str) -> int:
        if not (word.isascii() and word.isdigit() and len(word) < 12 and int(word) < self.size):
            raise ValueError(f"NullTokenizer reads ids from 0 to {self.eod} (--vocab-size), not {word[:20]!r}")
        return int(word)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def _pieces(self) -> list[str]:
        return []

    def files(self) -> dict[str, bytes]:
        return {}


class SentencePiece(Tokenizer):
    def __init__(self, kind: str, path: str) -> None:
        import sentencepiece

        self.kind = kind
        try:
            self._proto = Path(path).read_bytes()
            self._model = sentencepiece.SentencePieceProcessor()
            self._model.load_from_serialized_proto(self._proto)
        except OSError as error:
            raise InputError(f"--tokenizer-model {path}: {error.strerror}") from None
        except RuntimeError:
            raise InputError(
                f"--tokenizer-model {path} is not a SentencePiece model; check it, or --tokenizer-type"
            ) from None
        self.size, self.eod = self._model.get_piece_size(), self._model.eos_id()
        if self.eod < 0:
            raise InputError(f"--tokenizer-model {path} has no end-of-sentence piece to end documents with")
        self.bos = self._model.bos_id() if kind == "Llama2Tokenizer" else -1
        # SentencePiece writes a space as U+2581, and so would read that character back as a space.
        mark = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        adds_prefix = self._model.encode("a", out_type=str)[0].startswith(_SPACE_MARK)
        self._mark = mark if all(map(self._model.is_byte, mark)) and not adds_prefix else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._model.encode(list(texts), add_bos=self.bos >= 0, num_threads=1)
        for index, text in enumerate(texts):
            if self._mark and _SPACE_MARK in text:
                ids = [id for part in text.split(_SPACE_MARK) for id in self._mark + self._model.encode(part)]
                encoded[index] = [self.bos] * (self.bos >= 0) + ids[len(self._mark) :]
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode([id for id in ids if id < self.size])

    def _pieces(self) -> list[str]:
        return self._model.id_to_piece(list(range(self.size)))

    def files(self) -> dict[str, bytes]:
        return {SENTENCEPIECE_FILE: self._proto}


class HuggingFace(Tokenizer):
    kind = "HuggingFaceTokenizer"

    def __init__(self, definition: bytes, settings: dict, source: str) -> None:
        import tokenizers

        try:
            self._model = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{source} is not a tokenizer.json ({error}); check it, or --tokenizer-type") from None
        self._model.no_truncation()
        self._model.no_padding()
        self._model.encode_special_tokens = True
        self._vocab = self._model.get_vocab(with_added_tokens=True)
        named = settings.get("eos_token")
        usual = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]
        names = [named.get("content") if isinstance(named, dict) else named, *usual]
        end = next((name for name in names if name in self._vocab), None)
        if end is None:
            raise InputError(f'{source} has no end-of-text token; name one as "eos_token" in {HUGGING_FACE_CONFIG}')
        self.size, self.eod = max(self._vocab.values()) + 1, self._vocab[end]
        self._definition, self._settings = definition, settings | {"eos_token": end}

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._model.encode_batch_fast(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids), skip_special_tokens=False)

    def _pieces(self) -> list[str]:
        return sorted(self._vocab, key=lambda piece: (self._vocab[piece], piece))

    def files(self) -> dict[str, bytes]:
        return {HUGGING_FACE_FILE: self._definition, HUGGING_FACE_CONFIG: json.dumps(self._settings).encode()}


def model_file(name_or_folder: str, file: str) -> Path | None:
    """A file of a local folder or of a repository on the Hugging Face Hub; None if it has no such file."""
    if os.path.isdir(name_or_folder):
        return Path(name_or_folder, file) if Path(name_or_folder, file).is_file() else None
    if name_or_folder.startswith(("/", ".")) or name_or_folder.endswith((".json", ".model")):
        raise InputError(f"{name_or_folder}: no such folder or file")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache first: compute nodes often have no network, and a thousand ranks should not all ask the Hub.
        if cached := try_to_load_from_cache(name_or_folder, file):
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name_or_folder, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # its errors share no base class
        raise InputError(
            f"{name_or_folder} is neither a local folder nor to be had from the Hugging Face Hub "
            f"({type(error).__name__}); check the name, or download it and give the folder"
        ) from None


def read_json_object(path: Path) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def _load_hugging_face(name: str) -> Tokenizer:
    try:
        definition = Path(name) if os.path.isfile(name) else model_file(name, HUGGING_FACE_FILE)
        if definition is None:
            raise InputError(f"{name} has no {HUGGING_FACE_FILE}")
        settings = model_file(str(definition.parent) if os.path.isfile(name) else name, HUGGING_FACE_CONFIG)
        return HuggingFace(definition.read_bytes(), read_json_object(settings) if settings else {}, name)
    except InputError as error:
        raise InputError(f"--tokenizer-model {error}") from None


def _load_gpt2(vocab_file: str, merge_file: str) -> Tokenizer:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    files = {"--vocab-file": vocab_file, "--merge-file": merge_file}
    if absent := [f"{flag} {path}: no such file" for flag, path in files.items() if not os.path.isfile(path)]:
        raise InputError(*absent)
    try:
        model = Tokenizer(models.BPE.from_file(vocab_file, merge_file))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"--vocab-file {vocab_file} and --merge-file {merge_file} are not GPT-2's: {error}") from None
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if model.token_to_id("<|endoftext|>") is not None:
        model.add_special_tokens(["<|endoftext|>"])
    return HuggingFace(model.to_str().encode(), {}, f"--vocab-file {vocab_file}")


def _kind(flags: schema.Tokenizer) -> str:
    if flags.tokenizer_type:
        return flags.tokenizer_type
    if flags.tokenizer_model:
        is_sentencepiece = os.path.isfile(flags.tokenizer_model) or flags.tokenizer_model.endswith(".model")
        is_sentencepiece &= not flags.tokenizer_model.endswith(".json")
        return "SentencePieceTokenizer" if is_sentencepiece else "HuggingFaceTokenizer"
    if flags.vocab_file or flags.merge_file:
        return "GPT2BPETokenizer"
    if flags.vocab_size:
        return "NullTokenizer"
    raise InputError("no tokenizer: give --tokenizer-model, or --vocab-file and --merge-file, or only --vocab-size")


def load_tokenizer(flags: schema.Tokenizer) -> Tokenizer:
    kind = _kind(flags)
    paths = {"--tokenizer-model": flags.tokenizer_model, "--vocab-file": flags.vocab_file}
    paths["--merge-file"] = flags.merge_file
    needed = {"NullTokenizer": [], "GPT2BPETokenizer": ["--vocab-file", "--merge-file"]}.get(kind, [*paths][:1])
    if absent := [flag for flag in needed if not paths[flag]]:
        raise InputError(f"--tokenizer-type {kind} needs {' and '.join(absent)}")
    if unused := [flag for flag, path in paths.items() if path and flag not in needed]:
        raise InputError(f"--tokenizer-type {kind} does not read {' or '.join(unused)}; remove it, or change the type")
    if kind == "NullTokenizer":
        if not flags.vocab_size:
            raise InputError("--tokenizer-type NullTokenizer needs --vocab-size")
        return NullTokenizer(flags.vocab_size)
    if kind == "GPT2BPETokenizer":
        tokenizer = _load_gpt2(flags.vocab_file, flags.merge_file)
    elif kind == "HuggingFaceTokenizer":
        tokenizer = _load_hugging_face(flags.tokenizer_model)
    else:
        tokenizer = SentencePiece(kind, flags.tokenizer_model)
    if 0 < flags.vocab_size < tokenizer.size:
        raise InputError(
            f"--vocab-size {flags.vocab_size} is below the tokenizer's {tokenizer.size}; use that, or leave it out"
        )
    return tokenizer


def stored_flags(kind: str, size: int, folder: Path) -> schema.Tokenizer:
    """The flags that open a tokenizer whose `files` were written to `folder`."""
    if kind == "NullTokenizer":
        return schema.Tokenizer(kind, vocab_size=size - 1)
    return schema.Tokenizer(kind, str(folder if kind == "HuggingFaceTokenizer" else folder / SENTENCEPIECE_FILE))
