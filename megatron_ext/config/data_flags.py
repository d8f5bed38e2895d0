"""The flags of the data and the tokenizer."""

from dataclasses import dataclass

from megatron_ext.config.flag import of_model, of_run, of_start

_BY_SPLIT = ("train_data_path", "valid_data_path", "test_data_path")
_ALL_SPLITS = ("data_path", "data_args_path", "mock_data")
DATA_FLAGS = (*_ALL_SPLITS, *_BY_SPLIT)
CACHE_FLAGS = ("object_storage_cache_path", "object_storage_cache_gb")


@dataclass(frozen=True)
class Data:
    data_path: tuple[str, ...] = of_run(
        (),
        "Token files: `P`, `P1 P2` weighted by size, or `w1 P1 w2 P2`.",
        path=True,
        remote=True,
        replaces=(*_BY_SPLIT, "data_args_path", "mock_data"),
    )
    split: str = of_run("969,30,1", "Proportions of each --data-path's documents for training, validation and test.")
    train_data_path: tuple[str, ...] = of_run(
        (), "Training files, in place of --data-path.", path=True, remote=True, replaces=_ALL_SPLITS
    )
    valid_data_path: tuple[str, ...] = of_run(
        (), "Validation files, with --train-data-path.", off_values=("",), path=True, remote=True, replaces=_ALL_SPLITS
    )
    test_data_path: tuple[str, ...] = of_run(
        (), "Test files, with --train-data-path.", off_values=("",), path=True, remote=True, replaces=_ALL_SPLITS
    )
    data_args_path: str = of_run(
        "",
        "A text file that holds the value of --data-path.",
        path=True,
        replaces=(*_BY_SPLIT, "data_path", "mock_data"),
    )
    mock_data: bool = of_run(
        False, "Train on seeded random tokens.", replaces=(*_BY_SPLIT, "data_path", "data_args_path")
    )
    num_workers: int = of_start(
        2,
        "Threads that read batches ahead of training. At most 4 are used, and 16 for an object store.",
        least=0,
        below=257,
    )
    object_storage_cache_path: str = of_start(
        "",
        "A folder on each node's own disk, for tokens from an object store. By default it is a temporary one.",
        path=True,
    )
    object_storage_cache_gb: float = of_start(8.0, "The most that this cache holds, in GiB.", least=1e-3, below=10**6)
    reset_position_ids: bool = of_run(False, "Count positions from the start of each document.")
    reset_attention_mask: bool = of_run(False, "Keep attention inside each document.")
    eod_mask_loss: bool = of_run(False, "Take no loss where the input is the end-of-document token.")
    sft: bool = of_run(
        False, "Pack whole chats, keep them apart, and learn only the assistant's turns. Plain text is read as ever."
    )
    pack_documents: bool = of_run(False, "Fill each sample with whole documents, and cut only those that do not fit.")
    exclude_documents: str = of_run(
        "", "A file with a line RAW_FILE:LINE for each document that must not be learned.", path=True
    )
    data_order: str = of_run(
        "blocks",
        "Shuffle each source by large blocks, which are read side by side, or sample by sample.",
        choices=("blocks", "samples"),
    )
    mean_document_length: int = of_run(
        4096, "The mean number of tokens in a document. The planner uses it under --reset-attention-mask."
    )

    @property
    def packs(self) -> bool:
        """Whether samples may have padding."""
        return self.sft or self.pack_documents


@dataclass(frozen=True)
class TokenizerFlags:
    tokenizer_type: str = of_model(
        "",
        "The kind of tokenizer. By default it follows from the other tokenizer flags.",
        choices=(
            "SentencePieceTokenizer",
            "GPTSentencePieceTokenizer",
            "Llama2Tokenizer",
            "HuggingFaceTokenizer",
            "GPT2BPETokenizer",
            "NullTokenizer",
        ),
    )
    tokenizer_model: str = of_model(
        "", "A SentencePiece model, or a Hugging Face name, folder or tokenizer.json.", path=True
    )
    vocab_file: str = of_model("", "GPT-2's vocab.json.", path=True)
    merge_file: str = of_model("", "GPT-2's merges.txt.", path=True)
    vocab_size: int = of_model(
        0,
        "NullTokenizer's end token, above all its other ids. With other tokenizers, a larger model vocabulary.",
        below=2**31,
    )
    eod_token: str = of_model(
        "", "The token that ends a document, as it is spelled. The default is the tokenizer's end token."
    )
    tokenizer_special_tokens: tuple[str, ...] = of_model(
        (), "Special tokens to add to the tokenizer, as they are spelled. Those that it has keep their ids."
    )
    chat_template: str = of_model("", "A Jinja file to use in place of the tokenizer's chat template.", path=True)
