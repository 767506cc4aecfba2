"""The tokenizer of any MODEL as that model uses it, and how it writes and recognises chats, without PyTorch."""

import json
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stoker.checkpoint.atomic import MANIFEST, holds, read_record
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.tokenizer_file import read_tokenizer, write_tokenizer
from stoker.corpus import Markers, local_path
from stoker.errors import StokerError
from stoker.records import Example
from stoker.tokenizer import Tokenizer, open_tokenizer
from stoker.tokenizer.definition import SEPARATOR
from stoker.tokenizer.extend_vocab import with_end_token
from stoker.tokenizer.huggingface import CONFIG, GENERATION, TOKENIZER, USUAL_FILES, read_json, read_model_tokenizer
from stoker.tokenizer.loading import find_tokenizer
from stoker.tokenizer.messages import Message
from stoker.tokenizer.parsing import parse_chat
from stoker.tokenizer.replies import Labelled, for_chats, labelled_chat, labelled_pair, without_end_marker


def of_model(name: str) -> Tokenizer:
    """A tokenizer that comes without a model is opened as for a new one."""
    run = RunFolder(local_path(name))
    stored: Path = (run.best() if run.path.is_dir() and run.exists() else None) or run.path
    for kind in ("stoker-model", "stoker-data"):
        if holds(stored / MANIFEST, kind):
            return read_tokenizer(stored, read_record(stored / MANIFEST, kind)["tokenizer"])
    folder = find_tokenizer(name, [GENERATION, *USUAL_FILES])[0].parent
    config = {} if stored.is_file() else read_json(folder / CONFIG, optional=True)
    if isinstance(config.get("vocab_size"), int) and "model_type" in config:
        return read_model_tokenizer(folder, name, config, config["vocab_size"])
    return open_tokenizer(name, several_documents=True)


@dataclass(frozen=True)
class StoredTokenizer:
    """A tokenizer in a folder, as a task is sent it. Each worker opens it once."""

    folder: Path
    entry: str  # its entry in a manifest, as JSON
    written: int  # the file's time, since a later job may write another tokenizer into the same folder

    @classmethod
    def write(cls, folder: Path, tokenizer: Tokenizer) -> "StoredTokenizer":
        entry = write_tokenizer(folder, tokenizer)
        stored = cls(folder.resolve(), json.dumps(entry), (folder / TOKENIZER).stat().st_mtime_ns)
        stored._remember(tokenizer)
        return stored

    def open(self) -> Tokenizer:
        tokenizer = _LATEST.get(self)
        if tokenizer is None:
            tokenizer = read_tokenizer(self.folder, json.loads(self.entry))
            self._remember(tokenizer)
        return tokenizer

    def _remember(self, tokenizer: Tokenizer) -> None:
        _LATEST.clear()
        _LATEST[self] = tokenizer


_LATEST: dict[StoredTokenizer, Tokenizer] = {}


def _parse_chat(stored: StoredTokenizer, text: str) -> tuple[list[Message], bool] | None:
    return parse_chat(stored.open(), text)


def markers_of(tokenizer: Tokenizer | None, folder: Path | None = None) -> Markers:
    """How text is written for this model. With a `folder` to keep the tokenizer in, it can be sent to workers."""
    if tokenizer is None:
        return Markers()
    ids = [token for token in (tokenizer.begin_id, tokenizer.end_id) if token in tokenizer.special_ids]
    separators = tuple(dict.fromkeys([SEPARATOR, *(tokenizer.spelling(token) for token in ids if token is not None)]))
    if tokenizer.chat_template is None:
        return Markers(separators)
    if folder is None:
        return Markers(separators, partial(parse_chat, tokenizer))
    return Markers(separators, partial(_parse_chat, StoredTokenizer.write(folder, tokenizer)))


def for_examples(tokenizer: Tokenizer, features: Container[str], template: str | None = None) -> Tokenizer:
    """With an end token and, if any example is a chat, with a template that has a place for all their `features`."""
    if "chats" in features:
        return for_chats(tokenizer, template, tools="tools" in features, reasoning="reasoning" in features)
    if template:
        raise StokerError("A completion follows its prompt with no chat template. To use one, set data.format=chat.")
    return with_end_token(tokenizer)


def labelled(example: Example, tokenizer: Tokenizer) -> list[Labelled]:
    try:
        if example.plain:
            return [labelled_pair(tokenizer, *(message["content"] for message in example.messages))]
        messages = [
            message | {"content": without_end_marker(tokenizer, message["content"])}
            if message["role"] == "assistant"
            else message
            for message in example.messages
        ]
        return labelled_chat(tokenizer, messages, example.replies, example.tools or None)
    except StokerError as error:
        raise StokerError(f"{example.where}: {error}") from None
