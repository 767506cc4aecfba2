"""A task as a model sees it: the rows to score, after their examples, in tokens."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten
from typing import cast

from stoker import corpus
from stoker.corpus import Source, Sources
from stoker.data.dataset import show_ids
from stoker.engine import Sampling
from stoker.engine.loading import prompt_ids
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.scoring.answers import AnswerKey, uses_decimal_comma
from stoker.scoring.likelihood import Request, encode_requests
from stoker.scoring.settings import TaskSettings
from stoker.scoring.tasks import Question, Task, read_task
from stoker.tokenizer import Tokenizer


class TaskDataset:
    """A task with its few-shot examples. Making one reads and checks the files, and needs no model."""

    def __init__(self, source: Source, settings: TaskSettings) -> None:
        task = read_task(source, settings.template, settings.reading())
        self.name, self.kind, self.settings, self.chat = task.name, task.kind, settings, settings.chat or task.chat
        self.questions, self._opening = task.questions[: settings.limit], task.opening
        # Only a chat has a place for tools and for earlier turns.
        turns = (turn for each in task.questions for turn in each.history)
        self.chat |= any(each.tools for each in task.questions) or any(turn["role"] != "system" for turn in turns)
        self._examples = _draw_examples(task, self.questions, settings)
        if self.kind == "generated":
            Sampling.parse({"stop": settings.stop})
            self._decimal_comma = uses_decimal_comma(answer for each in task.questions for answer in each.answers)

    def key(self, row: int) -> AnswerKey:
        """For a task with generated answers."""
        question = self.questions[row]
        return AnswerKey(question.answers, question.message, self.settings.pattern, self._decimal_comma)

    def _shots(self, question: Question) -> list[Question]:
        others = [each for each in self._examples if (each.prompt, each.answers) != (question.prompt, question.answers)]
        return others[: self.settings.shots]

    def _separator(self, prompt: str, answer: str) -> str:
        if self.settings.separator is not None:
            return self.settings.separator
        return "" if not prompt or prompt.endswith(" ") or answer[0].isspace() else " "

    def prompt(self, question: Question) -> str:
        solved = [(each.prompt, each.answers[each.gold]) for each in self._shots(question)]
        system = [message["content"] for message in question.history if message["role"] == "system"]
        shots = [f"{asked}{self._separator(asked, right)}{right}" for asked, right in solved]
        return "\n\n".join([*system, *shots, question.prompt])

    def _chat_ids(self, question: Question, tokenizer: Tokenizer) -> list[int]:
        messages = [message for message in question.history if message["role"] == "system"]
        for each in self._shots(question):
            messages += [{"role": "user", "content": each.message}]
            messages += [{"role": "assistant", "content": each.answers[each.gold]}]
        messages += [message for message in question.history if message["role"] != "system"]
        return tokenizer.encode_with_tools([*messages, {"role": "user", "content": question.message}], question.tools)

    def show_first(self, tokenizer: Tokenizer, encoded: list[int] | list[Request]) -> None:
        """`encoded` is the first of `prompts` or of `requests`."""
        what = f"The first row of {self.name}"
        if self.kind == "generated":
            show_ids(what, cast(list[int], encoded), [], tokenizer)
            log.info("Its right answer: %s", shorten(self.key(0).gold, 200))
        else:
            request = cast(list[Request], encoded)[self.questions[0].gold]
            ids = [*request.context, *request.continuation]
            show_ids(what, ids, [(len(request.context), len(ids))], tokenizer, "its right answer")

    def requests(self, tokenizer: Tokenizer, context: int) -> list[list[Request]]:
        """For each question, one for each of its answers."""
        tokenizer.expect(sum(len(self.prompt(each)) * len(each.answers) for each in self.questions))
        encoded = []
        for question in self.questions:
            with _errors_at(question):
                encoded.append(self._requests(question, tokenizer))
        longest_of = [max(request.length for request in row) for row in encoded]
        self._warn_of_cuts([length > context for length in longest_of], context)
        return [[request.in_pieces(context) for request in row] for row in encoded]

    def _requests(self, question: Question, tokenizer: Tokenizer) -> list[Request]:
        if self.chat:
            ids = tuple(self._chat_ids(question, tokenizer))
            space = " " if tokenizer.chat_template is None else ""
            return [Request(ids, tuple(tokenizer.encode(space + answer.strip()))) for answer in question.answers]
        answers = [self._separator(question.prompt, answer) + answer for answer in question.answers]
        return encode_requests(tokenizer, self.prompt(question), answers)

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        """For generated answers, which get at least half of the context if they may need it."""
        room = context - min(self.settings.max_tokens, context // 2)
        encoded = []
        for question in self.questions:
            with _errors_at(question):
                if self.chat:
                    encoded.append(self._chat_ids(question, tokenizer))
                else:
                    encoded.append(prompt_ids(tokenizer, self.prompt(question)))
        self._warn_of_cuts([len(ids) > room for ids in encoded], room)
        return [ids[-room:] for ids in encoded]

    def stops(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        """By default a reply ends at a line break that no example's answer has, or where a new question opens."""
        if self.chat:
            return (*(self.settings.stop or ()), *tokenizer.chat_stops)
        if self.settings.stop is not None:
            return self.settings.stop
        stops = []
        if self.settings.shots:
            answers = [example.answers[example.gold] for example in self._examples]
            stops = [ending for ending in ("\n", "\n\n") if not any(ending in answer for answer in answers)][:1]
        if self._opening:
            stops.append(f"\n{self._opening[:80]}")
        return tuple(stops)

    def _warn_of_cuts(self, cut: Sequence[bool], room: int) -> None:
        if any(cut):
            rows = f"{sum(cut):,} of {plural(len(cut), 'row')}"
            log.warning("%s: in %s, the model sees only the last %s.", self.name, rows, plural(room, "token"))


def _draw_examples(task: Task, questions: Sequence[Question], settings: TaskSettings) -> list[Question]:
    """Every row gets the same examples, which are then computed once. One spare stands in for the row itself."""
    if settings.examples and not settings.shots:
        raise StokerError("--examples needs --shots N, the number of them to show.")
    pool = read_task(settings.examples, settings.template, settings.reading()) if settings.examples else task
    if pool.kind != task.kind:
        raise StokerError(f"{task.name} is a {task.kind} task, and the examples are of a {pool.kind} one.")
    distinct = {(question.prompt, question.answers): question for question in pool.questions}
    available = len(distinct)
    if any((question.prompt, question.answers) in distinct for question in questions):
        available -= 1
    if settings.shots > available:
        raise StokerError(f"--shots {settings.shots} is too many: {pool.name} has {plural(available, 'example')}.")
    return random.Random(settings.seed).sample(list(distinct.values()), min(settings.shots + 1, len(distinct)))


def read_task_datasets(sources: Sources, settings: TaskSettings) -> list[TaskDataset]:
    """Each with a name of its own: piqa/test.jsonl beside arc/test.jsonl is piqa/test."""
    paths = list(dict.fromkeys(corpus.as_paths(sources)))
    datasets = [TaskDataset(path, settings) for path in paths]
    uses = Counter(dataset.name for dataset in datasets)
    for dataset, path in zip(datasets, paths, strict=True):
        if uses[dataset.name] > 1:
            dataset.name = f"{Path(corpus.shown(path)).parent.name}/{dataset.name}"
    uses = Counter(dataset.name for dataset in datasets)
    for dataset, path in zip(datasets, paths, strict=True):
        if uses[dataset.name] > 1:  # their folders have one name too
            dataset.name = corpus.shown(path)
    return datasets


@contextmanager
def _errors_at(question: Question) -> Iterator[None]:
    """Put the question's file and line before the message of an error."""
    try:
        yield
    except StokerError as error:
        raise StokerError(f"{question.where}: {error}") from None
