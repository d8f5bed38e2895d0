"""Any of our tokenizers as files that `transformers.AutoTokenizer` opens."""

import json
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, processors

from megatron_ext.tokenizer import HUGGING_FACE_CONFIG, HUGGING_FACE_FILE, SENTENCEPIECE_FILE, SentencePiece, Tokenizer

_SPACE = "\u2581"
# For a tokenizer that names no class. This one takes tokenizer.json as it is; a model's own may rebuild it.
_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}


def exported_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    files = tokenizer.files()
    if isinstance(tokenizer, SentencePiece):
        converted, settings = _from_sentencepiece(files[SENTENCEPIECE_FILE], tokenizer)
        files = {HUGGING_FACE_FILE: converted.to_str().encode(), HUGGING_FACE_CONFIG: json.dumps(settings).encode()}
    if files:
        files[HUGGING_FACE_CONFIG] = json.dumps(_CLASS | json.loads(files[HUGGING_FACE_CONFIG]), indent=2).encode()
    return files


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


def _from_sentencepiece(content: bytes, source: SentencePiece) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    result, spec = tokenizers.Tokenizer(_model(proto)), proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    steps += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")] * spec.remove_extra_whitespaces
    steps += [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
    result.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    result.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1, 0)] * spec.add_dummy_prefix)
    for piece in proto.pieces:
        if piece.type in (piece.CONTROL, piece.UNKNOWN, piece.USER_DEFINED):
            result.add_tokens([AddedToken(piece.piece, normalized=False, special=piece.type != piece.USER_DEFINED)])
    settings = {"eos_token": proto.pieces[source.eod].piece, "clean_up_tokenization_spaces": False}
    if source.bos >= 0:
        first = settings["bos_token"] = proto.pieces[source.bos].piece
        result.post_processor = processors.TemplateProcessing(f"{first} $A", special_tokens=[(first, source.bos)])
    return result, settings
