"""Prompts with no reply to learn from: for a teacher to answer, or for a reward to judge the answers to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from stoker import corpus
from stoker.corpus import Origin, SourceFile, shown
from stoker.data import DataSettings, RawText
from stoker.data.dataset import show_ids
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.records import Reading, Row, Schema, chats, examples, names
from stoker.records.usage import Usage
from stoker.records.values import parsed
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.messages import TRANSCRIPT_STOPS, Message, Tool
from stoker.training.data_source import DataSource, SourcePaths


def _check_stops(stops: tuple[str, ...]) -> tuple[str, ...]:
    if stops:  # every run validates these settings, and most never need the engine
        from stoker.engine.sampling import MAX_STOP_LENGTH, MAX_STOPS

        limit = MAX_STOPS - len(TRANSCRIPT_STOPS)  # `Prompt.stops` are added to them
        if len(stops) > limit or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise ValueError(f"it takes at most {limit} strings, each of 1 to {MAX_STOP_LENGTH} characters")
    return stops


# The type of a setting that has the strings at which a completion ends, or one such string.
Stops = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop),
    AfterValidator(_check_stops),
]


@dataclass(frozen=True)
class Prompt:
    where: str  # "prompts.jsonl, line 3"
    messages: list[Message]  # the last is the user's
    is_chat: bool  # otherwise the model continues that one message's text as it stands
    fields: dict[str, Any]  # the whole record
    tools: list[Tool] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]

    def stops(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        """The strings that end a reply to it, beside the model's stop tokens."""
        return tokenizer.chat_stops if self.is_chat else ()


class PromptRecord(NamedTuple):
    prompt: Prompt
    ids: list[int]  # those that generation would give the model


def _as_prompt(row: Row, format: str, has_template: bool) -> Prompt:
    """A chat that ends with a reply is its prompt, and that reply is its `answer`."""
    examples.refuse_media(row)
    if row.reading.text_fields or not (examples.chat_key(row) or row.fields.keys() & set(names.QUESTION)):
        _find_prompt(row)
    as_turns = [chats.is_chat(parsed(row.fields[key]), by_name=True) for key in examples.prompt_keys(row)]
    turns, tools = examples.take_prompt(row)
    messages, fields = [turn.message for turn in turns], dict(row.record)
    if answer := next((key for key in examples.REPLY_SIDE if row.is_given(key)), None):
        fields["answer"] = row.take(answer)
    if messages and messages[-1]["role"] == "assistant":
        reply = messages.pop()["content"]
        if not (answer or row.first(["answer"])):
            fields["answer"] = reply
    is_chat = bool(examples.chat_key(row) or any(as_turns) or tools)
    if is_chat and (not messages or messages[-1]["role"] not in ("user", "tool")):
        raise StokerError(f"{row.where}, has no message from the user at its end. Add one, or remove the record.")
    if not messages or messages[-1]["role"] == "system" or not messages[-1]["content"].strip():
        raise StokerError(f"{row.where}, has an empty prompt. Fill it in, or remove the record.")
    if format == "completion" and (len(messages) > 1 or tools):
        raise StokerError(f"{row.where}, has {len(messages)} messages, and data.format=completion takes one text.")
    if format == "auto":
        return Prompt(row.where, messages, is_chat or has_template or len(messages) > 1, fields, tools)
    return Prompt(row.where, messages, format == "chat", fields, tools)


def _find_prompt(row: Row) -> None:
    """A record's text is its prompt, if it has no other or the user named it. Then it alone is."""
    if row.reading.text_fields and "text" in row.fields:
        for key in row.fields.keys() & {*names.QUESTION, *names.MESSAGES, *names.SPEAKER, *names.TITLE}:
            row.rename(key, f"other {key}")
    elif examples.prompt_keys(row) and not row.reading.text_fields:
        return
    if "text" not in row.fields:
        raise StokerError(
            f"{row.where}, has no prompt. Its fields are: {row.listed}. "
            "Call it `prompt`, `question` or `messages`, or name its field with --field prompt=NAME."
        )
    row.rename("text", "prompt")


def _rows(origin: Origin, reading: Reading) -> Iterator[Row]:
    """A text file has a prompt on each line. Beside files of records it counts only if it was named."""
    others = list[SourceFile]()
    rows = list(corpus.read_rows(origin.files, reading, others.append))
    yield from rows
    for file in others:
        if rows and not file.named:
            log.warning("Skipped %s, which is not a file of records. Name it to use its lines.", shown(file.path))
            continue
        lines = (line for document in corpus.read_documents([file]) for line in "".join(document).split("\n"))
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield Row({"prompt": line}, f"{shown(file.path)}, line {number}", Schema(), Reading())


class PromptFiles(DataSource):
    """The sources of a run on prompts."""

    text: RawText

    def __init__(self, paths: SourcePaths, out: Path, settings: DataSettings) -> None:
        super().__init__(RawText(paths.sources, out, settings.text_field, paths.val))
        self._data_settings = settings
        if paths.quality or paths.exclude or any(origin.weight for origin in self.text.inputs.origins):
            raise StokerError("Prompts are all used, and equally often. Leave out --quality, --exclude and weights.")

    def uses(self, name: str) -> bool:
        """Whether the run has another use for this field than to show it to the model."""
        return False

    def read(self, tokenizer: Tokenizer) -> tuple[list[Prompt], list[Prompt]]:
        """Those to train on, and those of --val. A text goes through the chat template if `tokenizer` has one."""
        train, val = list[Prompt](), list[Prompt]()
        for origin in self.text.inputs.origins:
            usage = Usage()
            for row in _rows(origin, origin.reading(self._data_settings.reading(for_model=True))):
                prompt = _as_prompt(row, self._data_settings.format, tokenizer.chat_template is not None)
                row.taken.update(key for key, own in row.names.items() if self.uses(own[0]))
                if not row.reading.text_fields:
                    could_be = "may be part of the prompt"
                    examples.refuse_left_over(row, prompt.messages, could_be, ["context"], but=examples.REPLY_SIDE)
                usage.add(row)
                (val if origin.is_val else train).append(prompt)
            usage.report(origin.name)
        if not train:
            raise StokerError("The sources hold no prompt.")
        if self.names["val"] and not val:
            raise StokerError("--val holds no prompt.")
        return train, val


def _ids(prompt: Prompt, tokenizer: Tokenizer) -> list[int]:
    try:
        if not prompt.is_chat:
            return tokenizer.encode_prompt(prompt.text)
        return tokenizer.encode_with_tools(prompt.messages, prompt.tools)
    except StokerError as error:
        raise StokerError(f"{prompt.where}: {error}") from None


def show_prompt(prompt: Prompt, tokenizer: Tokenizer) -> None:
    show_ids("A prompt", _ids(prompt, tokenizer), [], tokenizer)


def encode_prompts(prompts: Sequence[Prompt], tokenizer: Tokenizer, context: int) -> list[PromptRecord]:
    """Only the prompts that leave room for a reply are kept."""
    kept, too_long = [], []
    for prompt in prompts:
        ids = _ids(prompt, tokenizer)
        if len(ids) < context:
            kept.append(PromptRecord(prompt, ids))
        else:
            too_long.append(prompt.where)
    if too_long and not kept:
        raise StokerError(f"Every prompt fills the context of {context:,} tokens, such as {too_long[0]}. Shorten them.")
    if too_long:
        dropped = plural(len(too_long), "prompt")
        log.warning("Dropped %s that would fill the context of %d. The first is %s.", dropped, context, too_long[0])
    return kept
