"""The JSON files of a Hugging Face folder, and the tokenizer, stop tokens and chat template that they describe."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from stoker.errors import StokerError
from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import QWEN_PATTERN
from stoker.tokenizer.loading import read_backend

Record = dict[str, Any]

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_SPECIAL, _ADDED = "special_tokens_map.json", "added_tokens.json"
_TEMPLATE, _TEMPLATE_RECORD = "chat_template.jinja", "chat_template.json"
_VOCABULARIES = [[TOKENIZER], ["tokenizer.model"], ["vocab.json", "merges.txt"]]
USUAL_FILES = [TOKENIZER, SETTINGS, _SPECIAL, _ADDED, _TEMPLATE, _TEMPLATE_RECORD]
OLDER_FILES = [file for files in _VOCABULARIES[1:] for file in files]

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def read_json(path: Path, optional: bool = False) -> Record:
    """An `optional` file may be absent, but not damaged: a model that lost its stop tokens would seem to work."""
    if optional and not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StokerError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(record, dict):
        raise StokerError(f"{path} does not hold a JSON object.")
    return record


def write_json(path: Path, record: Record) -> None:
    path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def vocabulary_files(folder: Path) -> list[str]:
    return next((files for files in _VOCABULARIES if all((folder / file).is_file() for file in files)), [])


def require_vocabulary(folder: Path, name: str) -> list[Path]:
    files = vocabulary_files(folder)
    if files != [TOKENIZER] and read_json(folder / SETTINGS, optional=True).get("auto_map"):
        raise StokerError(f"The tokenizer of {name} needs remote code, which Stoker never runs. Add a {TOKENIZER}.")
    if not files:
        raise StokerError(f"{name} has no {TOKENIZER}, no tokenizer.model, and no vocab.json with merges.txt.")
    return [folder / file for file in files]


def read_model_tokenizer(folder: Path, name: str, config: Record, vocab_size: int) -> Tokenizer:
    """The tokenizer as transformers builds it for a model with this config.json and this many rows."""
    files = require_vocabulary(folder, name)
    backend, declared = read_backend(files)
    settings = read_json(folder / SETTINGS, optional=True)
    if "added_tokens_decoder" not in settings:  # transformers' sign that the older file is the one to trust
        settings |= read_json(folder / _SPECIAL, optional=True)
    if len(files) == 2:
        declared = dict.fromkeys(["eos"] if _is_qwen(config, settings) else ["bos", "eos"], "<|endoftext|>")
    settings = {f"{role}_token": token for role, token in declared.items()} | settings
    _add_tokens(backend, settings, read_json(folder / _ADDED, optional=True), name)
    named = {key: token for key in settings if key.endswith("_token") and (token := _spelling(settings[key]))}
    _mark_special(backend, settings, list(named.values()))
    _follow_class(backend, files[0].name, config, settings, named.get("bos_token"))

    generation = read_json(folder / GENERATION, optional=True)

    def ids_of(role: str) -> list[int]:
        key = f"{role}_token"
        return _ids(
            [config.get(f"{key}_id"), generation.get(f"{key}_id"), _id(backend, named.get(key))], vocab_size, name
        )

    begins, ends = ids_of("bos"), ids_of("eos")
    # The token that the tokenizer puts before a text outranks a config that kept its class's default.
    begins = [token for token in backend.encode("").ids[:1] if token in begins] + begins
    begin, end = next(iter(begins), None), next(iter(ends), None)
    template = read_template(folder, settings)
    written = [template or "", *(token for key, token in named.items() if key in (template or ""))]
    definition, dropped = _definition_within(backend, vocab_size, " ".join([*written, *backend.encode("").tokens]))
    named = {key: token for key, token in named.items() if token not in dropped}
    tokenizer = Tokenizer(definition, begin, end, stop_ids=ends, chat_template=template, named_tokens=named)
    if tokenizer.vocab_size > vocab_size:
        raise StokerError(f"The tokenizer of {name} has more tokens than its model's {vocab_size:,}.")
    return tokenizer


def tokenizer_settings(tokenizer: Tokenizer, context: int) -> Record:
    """The `tokenizer_config.json` of an export."""
    usual = {"bos_token": tokenizer.begin_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.end_id}
    named = {role: tokenizer.spelling(token) for role, token in usual.items() if token is not None}
    if tokenizer.named_tokens:
        # A trainer needs the end token. A template must get only the names that it got before.
        needed = ["eos_token"] if tokenizer.chat_template is None else []
        named = {role: named[role] for role in needed if role in named} | tokenizer.named_tokens
    chat = {} if tokenizer.chat_template is None else {"chat_template": tokenizer.chat_template}
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # Trainers and templates write the end token as text, so transformers must read its spelling as that token.
        "split_special_tokens": False,
        **named,
        **chat,
    }


def _spelling(entry: Any) -> str | None:
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    return spelling if isinstance(spelling, str) else None


def _id(backend: tokenizers.Tokenizer, spelling: str | None) -> int | None:
    return backend.token_to_id(spelling) if spelling else None


def _ids(entries: list[Any], vocab_size: int, name: str) -> list[int]:
    """A home-made model often keeps its class's default ids, which lie outside its vocabulary."""
    ids = [i for entry in entries for i in (entry if isinstance(entry, list) else [entry]) if i is not None]
    if wrong := [i for i in ids if type(i) is not int]:
        raise StokerError(
            f"{name} has {wrong[0]!r} as a bos_token_id or eos_token_id, in {CONFIG} or {GENERATION}. Give an integer."
        )
    return [i for i in ids if 0 <= i < vocab_size]


def _add_tokens(backend: tokenizers.Tokenizer, settings: Record, older: Record, name: str) -> None:
    try:
        if "added_tokens_decoder" in settings:
            listed = {
                int(i): AddedToken(entry["content"], **{flag: entry[flag] for flag in _FLAGS if flag in entry})
                for i, entry in settings["added_tokens_decoder"].items()
            }
        else:
            listed = {int(i): AddedToken(token) for token, i in older.items() if _id(backend, token) is None}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StokerError(f"The added tokens of {name} are malformed, in {SETTINGS} or {_ADDED}.") from None
    backend.add_tokens([listed[i] for i in sorted(listed)])
    for i, token in listed.items():
        if _id(backend, token.content) != i:
            raise StokerError(f"The tokenizer files of {name} disagree: {token.content!r} cannot have the id {i}.")


def _mark_special(backend: tokenizers.Tokenizer, settings: Record, named: list[str]) -> None:
    """A token that the settings name is special, whatever the vocabulary says."""
    lists = [settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    more = [_spelling(entry) for entries in lists if isinstance(entries, list) for entry in entries]
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    tokens = [added.get(token, token) for token in [*named, *more] if token and _id(backend, token) is not None]
    backend.add_special_tokens([token for token in tokens if not getattr(token, "special", False)])


def _definition_within(backend: tokenizers.Tokenizer, vocab_size: int, written: str) -> tuple[str, set[str]]:
    """The definition without the special tokens, often <pad>, that the model has no row for and nothing writes."""
    beyond = (token for i, token in backend.get_added_tokens_decoder().items() if i >= vocab_size)
    if not (dropped := {token.content for token in beyond if token.special and token.content not in written}):
        return backend.to_str(), dropped
    parts = json.loads(backend.to_str())
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["content"] not in dropped]
    return json.dumps(parts), dropped


def _is_qwen(config: Record, settings: Record) -> bool:
    return str(settings.get("tokenizer_class") or config["model_type"]).lower().startswith("qwen")


def _follow_class(backend: tokenizers.Tokenizer, file: str, config: Record, settings: Record, bos: str | None) -> None:
    """The steps that transformers takes from a tokenizer's class, and not from its vocabulary's file."""
    if file == "vocab.json":
        spaced, qwen = bool(settings.get("add_prefix_space")), _is_qwen(config, settings)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=not qwen)
        if qwen:
            words = pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated")
            backend.normalizer = normalizers.NFC()
            backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])
    llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    llama &= file != TOKENIZER or config["model_type"] == "llama"
    if llama and isinstance(backend.model, models.BPE) and backend.model.byte_fallback:
        # A `legacy` tokenizer puts a space after each special token, as well as at the start.
        spaced = settings.get("add_prefix_space") is not False
        scheme = "always" if settings.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme if spaced else "never", split=False)
        decoding = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", 1, 0)] if spaced else decoding)
    opens = settings.get("add_bos_token", file == "tokenizer.model" and config["model_type"] != "gpt2")
    if file != TOKENIZER and opens and (begin := _id(backend, bos)) is not None:
        token = {"id": "begin", "ids": [begin], "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing("begin $A", "begin $A begin:1 $B:1", [token])


def read_template(folder: Path, settings: Record) -> str | None:
    if (path := folder / _TEMPLATE).is_file():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise StokerError(f"Cannot read {path} as UTF-8 text: {getattr(error, 'strerror', error)}.") from None
        if not source:
            raise StokerError(f"{path} is empty. Restore it, or delete it if the model has no chat template.")
        return source
    found = read_json(folder / _TEMPLATE_RECORD, optional=True).get("chat_template") or settings.get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if isinstance(found, dict) and found:
        found = found.get("default", next(iter(found.values())))
    if found and not isinstance(found, str):
        raise StokerError(f"The chat_template in {folder} is neither text nor a list of names with templates.")
    return found or None
