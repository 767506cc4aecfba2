"""A tokenizer as one of llama.cpp's.

A GGUF file holds tokens and merges, but only names its rule for cutting words, from a list in llama.cpp's source.
So a tokenizer is matched step by step with the rules of that list, and one that matches none is refused.
"""

import json
import re
from collections.abc import Callable

import tokenizers
from gguf import GGUFWriter, TokenType

from stoker.errors import StokerError
from stoker.interop.gguf import ollama
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.definition import (
    DIGIT_CUTS,
    FALLBACK_TOKENS,
    GPT2_CUTS,
    QWEN_PATTERN,
    WORD_PATTERN,
    Parts,
    cuts,
    split_by,
    steps,
)

_SPACE = "\u2581"  # SentencePiece's
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name, the steps, and whether a word that is a token skips the merges.
_WORD_RULES = [
    ("llama-bpe", split_by(WORD_PATTERN), True),
    ("smaug-bpe", split_by(WORD_PATTERN), False),
    ("qwen2", split_by(QWEN_PATTERN), False),
    ("tekken", split_by(_TEKKEN_PATTERN), True),
    ("gpt-2", GPT2_CUTS, False),
    ("smollm", DIGIT_CUTS, False),
]
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}

Spell = Callable[[str], str]  # from a token's spelling to the one in the file


class _RefusalError(StokerError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"GGUF cannot hold this model's tokenizer, so llama.cpp would give the model other token ids: "
            f"{self.reason}. Use --format hf or `stoker serve`, or train with the default --tokenizer bpe."
        )


def tokenizer_obstacle(tokenizer: Tokenizer) -> str | None:
    """Why an export would refuse this tokenizer, found by writing it to no file."""
    if tokenizer.kind == "bpe" and tokenizer.end_id is not None:  # Stoker's own, which is made to fit
        return None
    try:
        add_vocabulary(GGUFWriter(None, "llama"), tokenizer)
    except _RefusalError as refusal:
        return refusal.reason
    return None


def add_vocabulary(writer: GGUFWriter, tokenizer: Tokenizer) -> list[str]:
    """Returns the warnings that the user should see."""
    parts, warnings = tokenizer.parts(), list[str]()
    model, spell = parts["model"], _add_model(writer, tokenizer, parts, warnings)
    added = {token["id"]: token for token in parts["added_tokens"]}
    spellings, types = [], []
    for i in range(tokenizer.vocab_size):
        spelling = tokenizer.spelling(i)
        if not spelling:
            spelling, kind = f"[PAD{i}]", TokenType.UNUSED
        elif spelling == model["unk_token"]:
            kind = TokenType.UNKNOWN
            writer.add_unk_token_id(i)
        elif i in added:
            kind = TokenType.CONTROL if added[i]["special"] else TokenType.USER_DEFINED
        else:
            kind = TokenType.NORMAL if tokenizer.fallback_byte(i) is None else TokenType.BYTE
        spellings.append(spell(spelling))
        types.append(kind)
    if len(set(spellings)) < len(spellings) or any("\0" in spelling for spelling in spellings):
        raise _RefusalError(f"llama.cpp cannot spell a NUL character, or tell {_SPACE} from a space")
    for token in added.values():
        if token["lstrip"] or token["rstrip"] or token["single_word"]:
            warnings.append(
                _differs(f"beside {token['content']}, because llama.cpp does not look at a token's neighbours")
            )
            break
    writer.add_token_list(spellings)
    writer.add_token_types(types)
    _add_special(writer, tokenizer, warnings)
    return warnings


def _differs(where: str) -> str:
    return f"llama.cpp's token ids can differ {where}."


def _add_model(writer: GGUFWriter, tokenizer: Tokenizer, parts: Parts, warnings: list[str]) -> Spell:
    """Write the kind of tokenizer, with its merges or scores."""
    model = parts["model"]
    if tokenizer.kind == "char":
        return _add_characters(writer, tokenizer)
    if model["type"] == "Unigram":
        raise _RefusalError("llama.cpp's unigram tokenizer neither cuts words first nor falls back to bytes")
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _RefusalError(f"it is no byte-level or SentencePiece BPE, but a {model['type']} of whole words")
    if tokenizer.end_id is None:
        raise _RefusalError("it has no end token, and llama.cpp would take an ordinary token for one")
    if model["byte_fallback"]:
        return _add_sentencepiece(writer, tokenizer, parts, warnings)
    return _add_byte_level(writer, parts, warnings)


def _add_byte_level(writer: GGUFWriter, parts: Parts, warnings: list[str]) -> Spell:
    """Byte-level BPE."""
    model, normalizer = parts["model"], steps(parts["normalizer"])
    name = next((name for name, *rule in _WORD_RULES if rule == [cuts(parts), model["ignore_merges"]]), None)
    if name is None:
        raise _RefusalError(f"it cuts words by none of the rules {', '.join(name for name, *_ in _WORD_RULES)}")
    if normalizer == [{"type": "NFC"}]:
        warnings.append(_differs("for text with decomposed accents, because llama.cpp does not normalise it to NFC"))
    elif normalizer:
        raise _RefusalError("it normalises text, and llama.cpp does not")
    if name == "tekken":
        warnings.append(
            _differs(
                "for words of mixed case or with combining marks outside ASCII, where its rule is an approximation"
            )
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    # llama.cpp needs at least one merge. No word has a space in this spelling, so that one never applies.
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or ["   "])
    return str


def _add_sentencepiece(writer: GGUFWriter, tokenizer: Tokenizer, parts: Parts, warnings: list[str]) -> Spell:
    """SentencePiece's BPE, which has no merges: it joins the neighbours that make the token with the best score."""
    model, chain = parts["model"], steps(parts["normalizer"]) + cuts(parts)
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    plain = [[_ESCAPE], [metaspace | {"prepend_scheme": "never"}]]
    spaced = [[{"type": "Prepend", "prepend": space}, _ESCAPE] for space in (" ", _SPACE)]
    nearly = [[metaspace | {"prepend_scheme": scheme}] for scheme in ("first", "always")]
    vocab, ranks = model["vocab"], dict[str, int]()
    if chain not in plain + spaced + nearly or model["ignore_merges"] or not vocab.keys() >= set(FALLBACK_TOKENS):
        raise _RefusalError(
            "it normalises text, cuts it into words or lacks some bytes, unlike Llama 2's SentencePiece"
        )
    if chain in nearly:
        after = " or follows a special token" if chain == nearly[0] else ""
        warnings.append(
            _differs(
                f"where text begins with a space{after}: llama.cpp always adds a space there, as SentencePiece does"
            )
        )
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    # The two ways agree on a token if every way to halve it is a merge, or if its own text merges into it.
    listed, merger = set(map(tuple, model["merges"])), tokenizers.Tokenizer.from_str(tokenizer.definition).model
    for token in vocab.keys() - {token["content"] for token in parts["added_tokens"]} - set(FALLBACK_TOKENS):
        halves = [(token[:at], token[at:]) for at in range(1, len(token))]
        unlisted = any(pair not in listed and pair[0] in vocab and pair[1] in vocab for pair in halves)
        if unlisted and len(merger.tokenize(token)) > 1:
            raise _RefusalError(f"llama.cpp would join {token!r}, and its merges do not")
    _add_scores(writer, [-float(ranks.get(tokenizer.spelling(i), 0)) for i in range(tokenizer.vocab_size)])
    writer.add_add_space_prefix(chain not in plain)
    return str


def _add_characters(writer: GGUFWriter, tokenizer: Tokenizer) -> Spell:
    """As SentencePiece with nothing to join. That must have an end token, and RWKV's longest match need not."""
    writer.add_add_space_prefix(False)
    if tokenizer.end_id is None:
        writer.add_tokenizer_model("rwkv")
        return lambda spelling: "".join(f"\\x{byte:02x}" for byte in spelling.encode())
    _add_scores(writer, [0.0] * tokenizer.vocab_size)
    return lambda spelling: _SPACE if spelling == " " else spelling


def _add_scores(writer: GGUFWriter, scores: list[float]) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores(scores)


def _add_special(writer: GGUFWriter, tokenizer: Tokenizer, warnings: list[str]) -> None:
    """Where an id is not given, llama.cpp assumes one that is an ordinary token here."""
    writer.add_add_bos_token(bool(tokenizer.prompt_prefix))
    writer.add_add_eos_token(False)
    if tokenizer.end_id is None:
        return
    named_end = tokenizer.named_tokens.get("eos_token")
    stops = sorted(tokenizer.stop_ids, key=lambda i: (tokenizer.spelling(i) != named_end, i != tokenizer.end_id, i))
    begin = tokenizer.end_id if tokenizer.begin_id is None else tokenizer.begin_id
    writer.add_bos_token_id(begin)
    roles = [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]
    for add, token in zip(roles, stops, strict=False):
        add(token)
    if more := stops[len(roles) :]:
        warnings.append(f"GGUF holds three stop tokens, so llama.cpp may go on after {tokenizer.spelling(more[0])}.")
    if len(stops) > 1:  # Ollama's own engine reads this list, and not the roles
        writer.add_array("tokenizer.ggml.eos_token_ids", stops)
    if tokenizer.chat_template is not None:
        given = {"bos_token": tokenizer.spelling(begin), "eos_token": tokenizer.spelling(stops[0])}
        writer.add_chat_template(_template(tokenizer, tokenizer.chat_template, given, warnings))


def _template(tokenizer: Tokenizer, source: str, given: dict[str, str], warnings: list[str]) -> str:
    """llama.cpp tells a template only the `given` tokens, and leaves undefined what transformers gives as none.

    Whatever the template would miss is set at its start.
    """
    named = dict.fromkeys(given, "") | tokenizer.template_tokens
    tags = [
        f"{{% set {name} = {json.dumps(spelling, ensure_ascii=False)} %}}"
        for name, spelling in named.items()
        if spelling != given.get(name) and re.search(rf"\b{name}\b", source)
    ]
    for name in ("tools", "documents"):
        tests = set(re.findall(rf"\b{name} is (?:not )?(none|defined|undefined)", source))
        if tests == {"none"}:
            tags.append(f"{{% if {name} is undefined %}}{{% set {name} = none %}}{{% endif %}}")
    if tokenizer.prompt_prefix and "bos_token" not in source and given["bos_token"] not in source:
        warnings.append(_differs("in chats, because it starts each with the begin token, and the template does not"))
    # Jinja drops the line feed after a tag, so the template's own first line stays as it was.
    return "\n".join([*ollama.template_padding(source), *tags, source])
