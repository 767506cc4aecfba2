"""What the parts of a `tokenizer.json` mean."""

import re
from typing import Any, Literal

Parts = dict[str, Any]  # a parsed tokenizer.json
WordRule = Literal["llama3", "gpt2", "gpt2-digits"]

SEPARATOR = "<|endoftext|>"
MIN_VOCAB_SIZE = 257  # every byte, and the separator; the same for BPE and unigram
# Llama 3's rule for cutting text into words. llama.cpp knows it as "llama-bpe".
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = WORD_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

# Byte-level vocabularies spell each byte as a visible character: itself, or else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNSPELL = {0x100 + i: byte for i, byte in enumerate(b for b in range(256) if b not in _VISIBLE)}
_SPELL = {byte: point for point, byte in _UNSPELL.items()}
_SPELLING = re.compile("[!-~\xa1-\xac\xae-\u0143]+")

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
GPT2_CUTS = [_BYTES | {"use_regex": True}]
DIGIT_CUTS = [{"type": "Digits", "individual_digits": True}, *GPT2_CUTS]


def split_by(pattern: str) -> list[Parts]:
    """The steps of a byte-level pre-tokenizer with a pattern of its own."""
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}, _BYTES]


_WORD_RULES: list[tuple[str, list[Parts], WordRule]] = [
    ("BPE", split_by(WORD_PATTERN), "llama3"),
    ("BPE", GPT2_CUTS, "gpt2"),
    ("BPE", DIGIT_CUTS, "gpt2-digits"),
    ("Unigram", split_by(WORD_PATTERN)[:1], "llama3"),
]


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELL)


def unspell(spelling: str) -> bytes | None:
    """The bytes of a byte-level token, or None if it is not spelt as one."""
    return spelling.translate(_UNSPELL).encode("latin-1") if _SPELLING.fullmatch(spelling) else None


def steps(part: Parts | None) -> list[Parts]:
    """The steps of a normaliser, a pre-tokenizer or a decoder, in order."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    members = part.get("normalizers") or part.get("pretokenizers") or part.get("decoders") or []
    return [step for member in members for step in steps(member)]


def cuts(parts: Parts) -> list[Parts]:
    """The steps of the pre-tokenizer, without what changes no id."""
    return [{key: step[key] for key in step if key != "trim_offsets"} for step in steps(parts["pre_tokenizer"])]


def decodes_by_token(parts: Parts) -> bool:
    """Whether a token of whole characters adds the same text wherever it stands, except at the start."""
    chain = steps(parts["decoder"])
    if chain[-1:] and chain[-1]["type"] == "Strip" and chain[-1]["start"] <= 1 and not chain[-1]["stop"]:
        chain.pop()
    usual = (["ByteLevel"], ["Fuse"], ["Metaspace"], ["ByteFallback", "Fuse"], ["Replace", "ByteFallback", "Fuse"])
    return [step["type"] for step in chain] in usual


def word_rule(parts: Parts) -> WordRule | None:
    """The rule that cuts text into words, if the compiled encoder implements every step of this tokenizer."""
    model = parts["model"]
    if parts["normalizer"] or not all(token["special"] for token in parts["added_tokens"]):
        return None
    if model["type"] == "Unigram":
        spellings = [spelling for spelling, _ in model["vocab"]]
        laid_out = spellings[:257] == [SEPARATOR, *FALLBACK_TOKENS] and len(set(spellings)) == len(spellings)
        if not (laid_out and model["byte_fallback"] and model["unk_id"] == 0):
            return None
    elif any(
        map(model.get, ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"))
    ):
        return None
    return next((rule for kind, known, rule in _WORD_RULES if (kind, known) == (model["type"], cuts(parts))), None)


def kind_of(parts: Parts) -> str:
    """'char', 'bpe' or 'unigram' if Stoker could have trained this tokenizer, and otherwise 'other'."""
    model = parts["model"]
    if word_rule(parts) == "llama3":
        if model["type"] == "Unigram":
            return "unigram"
        return "bpe" if model["ignore_merges"] and model["vocab"].get(SEPARATOR) == 0 else "other"
    if model["type"] != "BPE" or model["merges"] or parts["normalizer"] or parts["pre_tokenizer"]:
        return "other"
    plain = parts["decoder"] == {"type": "Fuse"} and all(token["special"] for token in parts["added_tokens"])
    return "char" if plain else "other"
