"""Task files: which kind of task the fields make, and its questions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from stoker import corpus
from stoker.corpus import Source
from stoker.errors import StokerError
from stoker.records import Reading, Row, chats, choices, examples, names
from stoker.records.names import key_of
from stoker.records.usage import Usage
from stoker.records.values import as_text, is_blank, parsed, well_formed
from stoker.tokenizer.messages import Message, Tool

Kind = Literal["last-word", "multiple-choice", "generated"]

# A field with one of these names goes between "Question:" and "Answer:". Any other prompt stands as it is.
_ASKED = ("question", "questionstem", "problem", "goal", "instruction", "instructions")
_AS_IT_IS = ("query", "prompt", "context", "ctx", "input", "inputs", "text", *names.SPEAKER)
_ANSWERS = (*names.ANSWER, "solution", *names.RESPONSE, "reference", "label")
_FIELD = re.compile(r"\{(\w[\w -]*)\}")
_LEAD = re.compile(r"[^\W\d][^\n:{]{0,40}:|#+ \w+")  # such as "Q:" and "### Instruction"
_ENDINGS = re.compile(
    r"(\.(jsonl?|ndjson|jsonlines|[ct]sv|parquet|arrow|xlsx|t?gz|xz|zstd?|bz2|zip|tar))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class Question:
    prompt: str  # for a base model to continue
    message: str  # for a chat model to reply to
    answers: tuple[str, ...]  # all that are right, as the file has them; for multiple choice, every choice
    gold: int = 0  # the right choice, or the answer that an example shows
    history: tuple[Message, ...] = ()  # the messages before `message`
    where: str = ""
    tools: tuple[Tool, ...] = ()


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    questions: Sequence[Question]
    opening: str = ""  # what starts every question, such as "Question:"
    chat: bool = False  # its rows are chats


def read_task(source: Source, template: str | None = None, reading: Reading | None = None) -> Task:
    """A file, or a folder or glob of files of one task. `template` makes each prompt, from fields in braces."""
    if template is not None:
        template = well_formed(template)
        if not _FIELD.search(template):
            raise StokerError("--template needs a field in braces, as in 'Question: {question}'.")
    (location,) = corpus.as_paths(source)
    parts = (_ENDINGS.sub("", part).strip("*") for part in PurePosixPath(corpus.shown(location)).parts[::-1])
    name = next(filter(None, parts), "task")  # piqa/*.jsonl is piqa
    rows = list(corpus.read_rows(corpus.find_files([location]), reading or Reading()))
    if not rows:
        raise StokerError(f"{corpus.shown(location)} has no records. Give JSON Lines, JSON, CSV or Parquet files.")
    if _is_chat(rows[0]):
        if template is not None:
            raise StokerError(f"The rows of {name} are chats, which take no --template.")
        task = Task(name, "generated", [_chat(row) for row in rows], chat=True)
    else:
        kind = _kind(rows[0], template)
        questions = [_question(row, kind, template) for row in rows]
        is_asked = template is None and "Question: " in questions[0].prompt and rows[0].first(_ASKED)
        task = Task(name, kind, questions, "Question:" if is_asked else _opening(template or "", questions))
    usage = Usage()
    for row in rows:
        usage.add(row)
    usage.report(name)
    return task


def _kind(row: Row, template: str | None) -> Kind:
    if template is not None or row.fields.keys() & {*_ASKED, *_AS_IT_IS}:
        if choices.has_choices(row):
            return "multiple-choice"
        if "continuation" in row.fields:
            return "last-word"
        if row.fields.keys() & set(_ANSWERS):
            return "generated"
        if "text" in row.fields and not row.first(_ASKED):
            return "last-word"
    raise StokerError(
        f"{row.where}, is not a task that Stoker knows. Its fields are: {row.listed}. A task has context and "
        "continuation; query, choices and gold; or question and answer. Name other fields as in --field question=NAME "
        "--field answer=NAME, or make a prompt of them with --template '{NAME}'."
    )


def _question(row: Row, kind: Kind, template: str | None) -> Question:
    examples.refuse_media(row)
    gold = 0
    if kind == "multiple-choice":
        offer = choices.take_offer(row)
        answers, gold = offer.texts, choices.right_choice(row, offer, row.schema.gold)
    else:
        answers = (_continuation(row),) if kind == "last-word" else _answers(row)
    if template is None:
        prompt, message = _prompt_and_message(row)
    else:
        prompt = message = _filled(template, row)
    turns, tools = examples.take_setting(row, [])
    history = tuple(turn.message for turn in turns)
    if template is None:
        said = [*history, {"role": "user", "content": prompt}, *({"role": "assistant", "content": a} for a in answers)]
        examples.refuse_left_over(row, said, "may be part of the question", ["context"], but=examples.REPLY_SIDE)
    return Question(prompt, message, answers, gold, history, row.where, tuple(tools))


def _required(row: Row, keys: Sequence[str]) -> str:
    if key := row.first(keys):
        return key
    if blank := next((key for key in keys if row.fields.get(key) is not None), None):
        raise StokerError(f"{row.where}, has an empty '{row.name(blank)}'. Fill it in, or remove the row.")
    raise StokerError(f"{row.where}, has no value for '{keys[0]}'. Its fields are: {row.listed}.")


def _continuation(row: Row) -> str:
    """LAMBADA as it was published has one text, whose last space comes before the word."""
    if "continuation" in row.fields or "text" not in row.fields:
        return examples.take_text(row, _required(row, ["continuation"]))
    context, _, word = as_text(row.fields[_required(row, ["text"])]).strip().rpartition(" ")
    if not context:
        raise StokerError(f"{row.where}, has one word, and so no last word to predict. For plain text, use --text.")
    row.fields["text"] = context
    return word


def _answers(row: Row) -> tuple[str, ...]:
    key = _required(row, _ANSWERS)
    answers = examples.take_answers(row, key)
    value = parsed(row.fields[key])
    if isinstance(value, dict) and key != "answers" and "text" in value:
        value = value["text"] if isinstance(value["text"], list) else [value["text"]]
    # Any of a list is right. In a cell, [1, 2] is more likely one answer.
    is_list = isinstance(value, list) and (value is row.fields[key] or all(isinstance(item, str) for item in value))
    if value and is_list and key != "answers":
        answers = [as_text(answer) for answer in value]
    if any(map(is_blank, answers)):
        raise StokerError(f"{row.where}, has an empty '{row.name(key)}'. Fill it in, or remove the row.")
    for more in row.present(names.ALIASES):
        answers += choices.items(row.take(more))
    return tuple(dict.fromkeys(answers))


def _prompt_and_message(row: Row) -> tuple[str, str]:
    """The prompt, which ends with its question; and the message, which has the same parts as fine-tuning puts them."""
    if asked := [key for key in _ASKED if row.fields.get(key) is not None]:
        _required(row, [*asked, *_AS_IT_IS])
    keys = examples.prompt_keys(row)
    keys += [key for key in row.present(names.TEXT) if key not in keys and (not keys or row.is_content(key))]
    parts = examples.take_distinct(row, keys)
    if not parts and not any(row.fields.get(key) is not None for key in _AS_IT_IS):
        _required(row, _ASKED)
    main = next((key for key in (*_ASKED, *_AS_IT_IS) if key in parts), None)
    last = f"Question: {parts[main]}\nAnswer:" if main in _ASKED else parts.get(main or "", "")
    return "\n".join([*(text for key, text in parts.items() if key != main), last]), "\n\n".join(parts.values())


def _opening(template: str, questions: Sequence[Question]) -> str:
    """What a template has at the start of a line before a field, or else a label that starts every prompt."""
    for at, literal in enumerate(_FIELD.split(template)[:-1:2]):
        if literal.strip() and (not at or literal.startswith("\n")):
            return literal.strip()
    lead = _LEAD.match(questions[0].prompt)
    return lead[0] if lead and all(each.prompt.startswith(lead[0]) for each in questions) else ""


def _filled(template: str, row: Row) -> str:
    def text(field: re.Match[str]) -> str:
        wanted = key_of(field[1])
        key = next((key for key, own in row.names.items() if key_of(own[0]) == wanted), wanted)
        if row.fields.get(key) is None:
            raise StokerError(f"{row.where}, has no value for '{field[1]}'. Its fields are: {row.listed}.")
        return examples.take_text(row, key)

    return _FIELD.sub(text, template).lstrip("\n")


def _is_chat(row: Row) -> bool:
    """In any shape that fine-tuning reads: all the messages in one field, or those before the reply."""
    prompts = (parsed(row.fields[key]) for key in examples.prompt_keys(row))
    is_chat = examples.chat_key(row) or any(chats.is_chat(prompt, by_name=True) for prompt in prompts)
    return bool(is_chat) and not choices.has_choices(row)


def _chat(row: Row) -> Question:
    example = examples.as_example(row)
    messages = example.messages
    if [each["role"] for each in messages[-2:]] != ["user", "assistant"] or not messages[-1]["content"].strip():
        raise StokerError(f"{row.where}, must end with a user's message and the assistant's right reply.")
    if len(messages) - 1 not in example.replies:
        raise StokerError(f"{row.where}, has a reply that is labelled as not right. Remove the row.")
    asked, reply = (each["content"] for each in messages[-2:])
    return Question(asked, asked, (reply,), 0, tuple(messages[:-2]), row.where, tuple(example.tools))
