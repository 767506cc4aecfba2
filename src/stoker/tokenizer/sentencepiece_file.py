"""Convert a SentencePiece model into a `tokenizer.json` with the same ids."""

from pathlib import Path

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from stoker.errors import StokerError

Piece = tuple[str, float, int]  # its spelling, score and role

_SPACE = "\u2581"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_NEVER = -1e4  # the score of a piece that text must not match
_PROBES = [
    "The stoker's shovel feeds the boiler, and 12 valves hiss at once.",
    "  two  blanks,\ta tab and\na line end ",
    "def f(x):\n    return x[0] + 1\n",
    "Zoë, naïve café. Привет, мир. 日本語のテキスト 😀",
]


def convert(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and its 'bos' and 'eos' tokens if it has them."""
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    data, original = path.read_bytes(), sentencepiece.SentencePieceProcessor()
    damaged = StokerError(
        f"{path} is not a SentencePiece model, or is damaged. Fetch it again, or give the model's tokenizer.json."
    )
    try:
        original.LoadFromSerializedProto(data)
        model = ModelProto.FromString(data)
    except (RuntimeError, OSError, ValueError):
        raise damaged from None
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    if original.unk_id() < 0 or any(isinstance(piece, bytes) for piece, _, _ in pieces):  # bytes: it is not UTF-8
        raise damaged

    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    model_type, fallback, character_map = trainer.model_type, trainer.byte_fallback, normalizer.precompiled_charsmap
    prefix, squeeze = normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces
    if model_type not in (trainer.UNIGRAM, trainer.BPE) or trainer.treat_whitespace_as_suffix:
        raise StokerError(
            f"{path} is a word or character model, or puts spaces after words. "
            "Give a unigram or BPE model that puts them before, or a tokenizer.json."
        )

    backend = (_unigram if model_type == trainer.UNIGRAM else _bpe)(pieces, original.unk_id(), fallback)
    backend.normalizer = normalizers.Sequence(
        ([normalizers.Precompiled(character_map)] if character_map else [])
        + ([normalizers.Prepend(" ")] if prefix else [])
        + ([normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r" \z"), "")] if squeeze else [])
        + ([normalizers.Replace(Regex(r"\A "), "")] if squeeze and not prefix else [])
        + [normalizers.Replace(" ", _SPACE)]
    )
    decoding: list[decoders.Decoder] = [decoders.Replace(_SPACE, " ")]
    if fallback:
        decoding.append(decoders.ByteFallback())
    decoding.append(decoders.Fuse())
    if prefix:
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.decoder = decoders.Sequence(decoding)
    backend.add_special_tokens([piece for piece, _, role in pieces if role in (_UNKNOWN, _CONTROL)])

    backend.encode_special_tokens = True
    learnt = [piece.replace(_SPACE, " ") for piece, _, role in pieces if role == _NORMAL]
    for probe in [*_PROBES, *_user_defined(pieces), *learnt[:200]]:
        if backend.encode(probe).ids != original.Encode(probe):
            raise StokerError(
                f"{path} cannot be converted exactly: the ids of {probe!r} would change. "
                "Give the model's tokenizer.json, or use --tokenizer unigram."
            )
    declared = {"bos": original.bos_id(), "eos": original.eos_id()}
    return backend, {role: pieces[i][0] for role, i in declared.items() if i >= 0}


def _unigram(pieces: list[Piece], unknown: int, fallback: bool) -> tokenizers.Tokenizer:
    """SentencePiece never matches text to a control or byte piece; `tokenizers` would, so those are priced out."""
    matched = {piece for piece, _, role in pieces if role in (_NORMAL, _USER_DEFINED)}
    vocab = [(piece, score if piece in matched else _NEVER) for piece, score, _ in pieces]
    backend = tokenizers.Tokenizer(models.Unigram(vocab, unknown, fallback))
    # An unknown character costs even more. No learnt piece spans one, so cutting there is harmless.
    known = {char for piece, _, role in pieces if role == _NORMAL for char in piece}
    if absent := {char for piece, _, _ in pieces if piece not in matched for char in piece} - known:
        pattern = Regex(_any_of([*_user_defined(pieces), *sorted(absent)]))
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated" if fallback else "contiguous")
    return backend


def _bpe(pieces: list[Piece], unknown: int, fallback: bool) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours that make the best piece, so every way to halve a piece is a merge."""
    vocab = {piece: i for i, (piece, _, _) in enumerate(pieces)}
    scores = {piece: score for piece, score, role in pieces if role == _NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    whole = _user_defined(pieces)
    options = {"fuse_unk": True, "byte_fallback": fallback, "ignore_merges": bool(whole)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=pieces[unknown][0], **options))
    if whole:
        # What lies between them is looked up whole too, so a stretch that spells a control piece is cut.
        reserved = _any_of([piece for piece, _, role in pieces if role not in (_NORMAL, _USER_DEFINED)])
        patterns = [_any_of(whole), rf"\A(?=(?:{reserved})\z)."]
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in patterns])
    return backend


def _user_defined(pieces: list[Piece]) -> list[str]:
    """The pieces that are always kept whole, the longest first."""
    return sorted((piece for piece, _, role in pieces if role == _USER_DEFINED), key=len, reverse=True)


def _any_of(texts: list[str]) -> str:
    return "|".join("".join(f"\\x{{{ord(char):x}}}" for char in text) for text in texts)
