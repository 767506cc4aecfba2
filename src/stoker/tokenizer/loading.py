"""Open someone else's tokenizer: a file, a Hugging Face folder or a hub name."""

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from stoker.errors import StokerError
from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import SEPARATOR
from stoker.tokenizer.sentencepiece_file import convert

_KINDS = ["bpe", "unigram", "char"]
_CHOICES = (
    "--tokenizer takes bpe, unigram, char, a tokenizer.json, a SentencePiece .model file, "
    "a folder that holds one, or a hub name such as openai-community/gpt2."
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.model)")
_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "config.json"]
_USUAL = {
    "bos": ["<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"],
    "eos": ["</s>", "<eos>", "<|end_of_text|>", SEPARATOR, "[SEP]"],
}
_LARGEST_FILE = 2**28


def open_tokenizer(name: str, several_documents: bool) -> Tokenizer:
    """A tokenizer to train a new model with. Its ids stay; what it would add around a text is taken out.

    Several documents are separated by its begin token, or else its end token, or else a new one. That token
    also ends generation, as it is the only one that the model sees after a document.
    """
    files = find_tokenizer(name)
    backend, declared = read_backend(files, advice=f" {_CHOICES}")
    backend.post_processor = None
    settings = [_read_settings(files[0].parent / file) for file in _SETTINGS]
    begin, end = (declared.get(role) or _special(backend, role, settings) for role in ("bos", "eos"))
    if several_documents:
        end = begin or end or SEPARATOR
    if end is None:
        return Tokenizer(backend.to_str())
    backend.add_special_tokens([end])
    end_id = backend.token_to_id(end)
    return Tokenizer(backend.to_str(), end_id if several_documents else None, end_id)


def find_tokenizer(name: str, more: Sequence[str] = ()) -> list[Path]:
    """The files of its vocabulary. From the hub, those of `more` that it has are put beside them."""
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if name and path.is_dir():
        return [path / file for file in _choose(name, [file.name for file in path.iterdir()])]
    if _HUB_NAME.fullmatch(name):
        return _download(name, more)
    near = difflib.get_close_matches(name.lower(), _KINDS, 1)
    raise StokerError(f"There is no tokenizer {name!r}. " + "".join(f"Did you mean {k}? " for k in near) + _CHOICES)


def _choose(name: str, files: list[str]) -> list[str]:
    pieces = sorted(file for file in files if file.endswith(".model") and "/" not in file)
    if "tokenizer.json" in files:
        return ["tokenizer.json"]
    if len(pieces) > 1:
        raise StokerError(f"{name} holds several SentencePiece models: {', '.join(pieces)}. Give the path of one.")
    if pieces:
        return pieces
    if {"vocab.json", "merges.txt"} <= set(files):
        return ["vocab.json", "merges.txt"]
    raise StokerError(f"{name} has no tokenizer.json, no .model file, and no vocab.json with merges.txt. {_CHOICES}")


def _download(name: str, more: Sequence[str]) -> list[Path]:
    import huggingface_hub

    try:
        try:
            files = huggingface_hub.list_repo_files(name)
        except Exception:
            # Without the hub, an earlier download serves.
            for file in ["tokenizer.json", "vocab.json", *_SETTINGS]:
                if isinstance(cached := huggingface_hub.try_to_load_from_cache(name, file), str):
                    return find_tokenizer(str(Path(cached).parent))
            raise
        chosen = _choose(name, files)
        wanted = chosen + [file for file in [*_SETTINGS, *more] if file in files]
        return [Path(huggingface_hub.hf_hub_download(name, file)) for file in wanted][: len(chosen)]
    except StokerError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between releases
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise StokerError(
            f"{name} is not a file or folder here, and the Hugging Face hub did not give it: {reason}. {_CHOICES}"
        ) from None


def read_backend(files: list[Path], advice: str = "") -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The tokenizer, and the begin and end tokens that its own file declares."""
    path = files[0]
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise StokerError(f"{path} is over {_LARGEST_FILE // 2**20} MiB, too large for a tokenizer.{advice}")
        refuse_pointer(path)
        if len(files) == 2:
            backend = tokenizers.Tokenizer(models.BPE.from_file(*map(str, files)))
            if backend.token_to_id("Ġ") is None:
                raise ValueError("its vocabulary is not byte-level")
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
        elif path.suffix.lower() == ".model":
            return convert(path)
        else:
            backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        if not backend.get_vocab_size():
            raise ValueError("its vocabulary is empty")
    except StokerError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise StokerError(f"Cannot read {path} as a tokenizer: {error}.{advice}") from None
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
    return backend, {}


def refuse_pointer(path: Path) -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise StokerError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")


def _read_settings(path: Path) -> dict[str, Any]:
    """These files only hint at the special tokens, and a neighbour of the same name may be something else."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _special(backend: tokenizers.Tokenizer, role: str, settings: list[dict[str, Any]]) -> str | None:
    special = {i: token.content for i, token in backend.get_added_tokens_decoder().items() if token.special}
    named = [record.get(f"{role}_token") for record in settings]
    named = [entry.get("content") if isinstance(entry, dict) else entry for entry in named]
    # A model's config often keeps its class's default ids, so they count only if they are special tokens.
    numbered = [special.get(i) for record in settings if isinstance(i := record.get(f"{role}_token_id"), int)]
    # In a vocabulary that marks its special tokens, an unmarked <s> is ordinary text.
    usual = [token for token in _USUAL[role] if token in special.values() or not special]
    found = (token for token in [*named, *numbered, *usual] if isinstance(token, str))
    return next((token for token in found if backend.token_to_id(token) is not None), None)
