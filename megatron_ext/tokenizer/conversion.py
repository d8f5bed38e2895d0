"""A SentencePiece model as a `tokenizer.json` that gives the same ids."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors

from megatron_ext.common.errors import InputError
from megatron_ext.tokenizer.hugging_face import PLAIN_CLASS, HuggingFace
from megatron_ext.tokenizer.sentence_piece import SENTENCEPIECE_FILE, SPACE_MARK, SentencePiece


def read_proto(content: bytes) -> Any:
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece import sentencepiece_model_pb2

    try:
        return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    except DecodeError:
        raise InputError(f"{SENTENCEPIECE_FILE} is not a SentencePiece model; download it again") from None


def _model(proto: Any) -> models.Model:
    pieces, spec = [piece.piece for piece in proto.pieces], proto.trainer_spec
    if spec.model_type != spec.BPE:
        return models.Unigram([(piece.piece, piece.score) for piece in proto.pieces], spec.unk_id, spec.byte_fallback)
    # SentencePiece joins whichever neighbours make the piece with the best score.
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = [
        (whole[:cut], whole[cut:])
        for whole in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(whole))
        if whole[:cut] in scores and whole[cut:] in scores
    ]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return models.BPE(vocab, merges, unk_token=pieces[spec.unk_id], fuse_unk=True, byte_fallback=spec.byte_fallback)


def converted(proto: Any, adds_prefix: bool) -> tokenizers.Tokenizer:
    result, spec = tokenizers.Tokenizer(_model(proto)), proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    undo: list[Any] = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    if adds_prefix:
        steps.append(normalizers.Prepend(SPACE_MARK))
        undo.append(decoders.Strip(" ", 1, 0))
    result.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
    result.decoder = decoders.Sequence(undo)
    for piece in proto.pieces:
        if piece.type in (piece.CONTROL, piece.UNKNOWN, piece.USER_DEFINED):
            result.add_tokens([AddedToken(piece.piece, normalized=False, special=piece.type != piece.USER_DEFINED)])
    return result


def add_tokens(tokenizer: tokenizers.Tokenizer, added: Mapping[int, AddedToken], source: str) -> None:
    for id, token in sorted(added.items()):
        tokenizer.add_tokens([token])
        if (found := tokenizer.token_to_id(token.content)) != id:
            raise InputError(
                f"{source} gives the added token {token.content!r} the id {id}, where it would get {found}; "
                "save the tokenizer as a tokenizer.json with `transformers`"
            )


def surround(tokenizer: tokenizers.Tokenizer, first: str | None, last: str | None) -> None:
    """Have it put these tokens around each text."""
    if ends := [(token, tokenizer.token_to_id(token)) for token in dict.fromkeys((first, last)) if token]:
        template = [token for token in (first, "$A", last) if token]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ends)


def as_hugging_face(source: SentencePiece) -> HuggingFace:
    proto = read_proto(source.files()[SENTENCEPIECE_FILE])
    result = converted(proto, proto.normalizer_spec.add_dummy_prefix)
    settings = {
        "tokenizer_class": PLAIN_CLASS,
        "eos_token": source.spelling(source.eod),
        "clean_up_tokenization_spaces": False,
        # llama.cpp's converter reads this beside tokenizer.model.
        "add_prefix_space": proto.normalizer_spec.add_dummy_prefix,
    }
    if (bos := source.own_bos()) is not None:
        settings["bos_token"] = source.spelling(bos)
        surround(result, settings["bos_token"] if source.bos >= 0 else None, None)
    return HuggingFace(result.to_str().encode(), settings, SENTENCEPIECE_FILE, "").keep(source)
