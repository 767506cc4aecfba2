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
from stoker.data.example_encoding import encode_with_tools
from stoker.data.preview import show_ids
from stoker.engine import Sampling
from stoker.engine.loading import prompt_ids
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.scoring.answers import AnswerKey, uses_decimal_comma
from stoker.scoring.likelihood import Request, encode_requests
from stoker.scoring.settings import TaskSettings
from stoker.scoring.tasks import Question, read_task
from stoker.tokenizer import Tokenizer


class TaskDataset:
    """Making one reads and checks the files. It holds nothing of any model."""

    def __init__(self, source: Source, settings: TaskSettings) -> None:
        task = read_task(source, settings.template, settings.reading())
        self.name, self.kind, self.settings, self.chat = task.name, task.kind, settings, settings.chat or task.chat
        self.questions, self._opening = task.questions[: settings.limit], task.opening
        # Only a chat has a place for tools and for earlier turns.
        turns = (turn for each in task.questions for turn in each.history)
        self.chat |= any(each.tools for each in task.questions) or any(turn["role"] != "system" for turn in turns)
        if settings.examples and not settings.shots:
            raise StokerError("--examples needs --shots N, the number of them to show.")
        pool = read_task(settings.examples, settings.template, settings.reading()) if settings.examples else task
        if pool.kind != task.kind:
            raise StokerError(f"{task.name} is a {task.kind} task, and the examples are of a {pool.kind} one.")
        # Every row gets the same examples, which are then computed once. A spare stands in for the row itself.
        distinct = {(each.prompt, each.answers): each for each in pool.questions}
        overlaps = not distinct.keys().isdisjoint((each.prompt, each.answers) for each in self.questions)
        if settings.shots > (most := len(distinct) - overlaps):
            raise StokerError(f"--shots {settings.shots} is too many: {pool.name} has {plural(most, 'example')}.")
        self._examples = random.Random(settings.seed).sample(
            [*distinct.values()], min(settings.shots + 1, len(distinct))
        )
        if self.kind == "generated":
            Sampling.parse({"stop": settings.stop})
            self._decimal_comma = uses_decimal_comma(answer for each in task.questions for answer in each.answers)

    def key(self, row: int) -> AnswerKey:
        """For a task with generated answers."""
        question = self.questions[row]
        return AnswerKey(question.answers, question.message, self.settings.pattern, self._decimal_comma)

    def _shown(self, question: Question) -> list[Question]:
        others = [each for each in self._examples if (each.prompt, each.answers) != (question.prompt, question.answers)]
        return others[: self.settings.shots]

    def _joint(self, prompt: str, answer: str) -> str:
        if self.settings.separator is not None:
            return self.settings.separator
        return "" if not prompt or prompt.endswith(" ") or answer[0].isspace() else " "

    def prompt(self, question: Question) -> str:
        solved = [(each.prompt, each.answers[each.gold]) for each in self._shown(question)]
        system = [message["content"] for message in question.history if message["role"] == "system"]
        shots = [f"{asked}{self._joint(asked, right)}{right}" for asked, right in solved]
        return "\n\n".join([*system, *shots, question.prompt])

    def _chat_ids(self, question: Question, tokenizer: Tokenizer) -> list[int]:
        messages = [message for message in question.history if message["role"] == "system"]
        for each in self._shown(question):
            messages += [{"role": "user", "content": each.message}]
            messages += [{"role": "assistant", "content": each.answers[each.gold]}]
        messages += [message for message in question.history if message["role"] != "system"]
        return encode_with_tools(tokenizer, [*messages, {"role": "user", "content": question.message}], question.tools)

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
        wholes = []
        for question in self.questions:
            with _blaming(question):
                wholes.append(self._requests(question, tokenizer))
        longest_of = [max(request.length for request in row) for row in wholes]
        self._warn_of_cuts([length > context for length in longest_of], context)
        return [[request.in_pieces(context) for request in row] for row in wholes]

    def _requests(self, question: Question, tokenizer: Tokenizer) -> list[Request]:
        if self.chat:
            ids, space = tuple(self._chat_ids(question, tokenizer)), (" " if tokenizer.chat_template is None else "")
            return [Request(ids, tuple(tokenizer.encode(space + answer.strip()))) for answer in question.answers]
        answers = [self._joint(question.prompt, answer) + answer for answer in question.answers]
        return encode_requests(tokenizer, self.prompt(question), answers)

    def prompts(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        """For generated answers, which get at least half of the context if they may need it."""
        room, wholes = context - min(self.settings.max_tokens, context // 2), []
        for question in self.questions:
            with _blaming(question):
                chat = self.chat and self._chat_ids(question, tokenizer)
                wholes.append(chat or prompt_ids(tokenizer, self.prompt(question)))
        self._warn_of_cuts([len(ids) > room for ids in wholes], room)
        return [ids[-room:] for ids in wholes]

    def stops(self, tokenizer: Tokenizer) -> tuple[str, ...]:
        if self.settings.stop is not None or self.chat:
            return (*(self.settings.stop or ()), *tokenizer.chat_stops * self.chat)
        shown = [each.answers[each.gold] for each in self._examples] if self.settings.shots else ["\n\n"]
        unused = [ending for ending in ("\n", "\n\n") if not any(ending in answer for answer in shown)]
        return (*unused[:1], *([f"\n{self._opening[:80]}"] if self._opening else []))

    def _warn_of_cuts(self, cut: Sequence[bool], room: int) -> None:
        if any(cut):
            rows = f"{sum(cut):,} of {plural(len(cut), 'row')}"
            log.warning("%s: in %s, the model sees only the last %s.", self.name, rows, plural(room, "token"))


def read_task_datasets(sources: Sources, settings: TaskSettings) -> list[TaskDataset]:
    """Each with a name of its own: piqa/test.jsonl beside arc/test.jsonl is piqa/test."""
    paths = list(dict.fromkeys(corpus.as_paths(sources)))
    datasets = [TaskDataset(path, settings) for path in paths]
    for rename in (lambda path, name: f"{Path(corpus.shown(path)).parent.name}/{name}", lambda p, _: corpus.shown(p)):
        uses = Counter(dataset.name for dataset in datasets)
        for dataset, path in zip(datasets, paths, strict=True):
            dataset.name = rename(path, dataset.name) if uses[dataset.name] > 1 else dataset.name
    return datasets


@contextmanager
def _blaming(question: Question) -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise StokerError(f"{question.where}: {error}") from None
