"""A model's accuracy on a task, by the measures of lm-evaluation-harness (Biderman et al. 2024)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

from stoker.engine import NOT_FINITE, Engine, Sampling
from stoker.engine.loading import LoadedModel
from stoker.errors import StokerError
from stoker.messages import with_progress
from stoker.model import Transformer
from stoker.scoring.answers import AnswerKey
from stoker.scoring.fewshot import TaskDataset
from stoker.scoring.likelihood import BATCH_TOKENS, Likelihood, Request, batches, score_batch
from stoker.scoring.tasks import Kind, Question
from stoker.scoring.uncertainty import mean_error

_PROMPTS_AT_ONCE = 4  # times the sequences that the engine runs together


@dataclass(frozen=True)
class TaskScore:
    task: str
    kind: Kind
    rows: int
    shots: int
    accuracy: float
    accuracy_stderr: float | None
    measures: dict[str, float | None]  # those of its kind, such as accuracy_norm
    records: list[dict[str, Any]] = field(repr=False)  # what the model made of each row

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("measures", "records")} | self.measures


def likelihoods(network: Transformer, requests: Sequence[Request], title: str = "Scoring") -> list[Likelihood]:
    """Score the requests in batches, and return the results in their order."""
    found: dict[int, Likelihood] = {}
    for batch in with_progress(batches(requests, BATCH_TOKENS[network.device.type]), title):
        found.update(zip(batch, score_batch(network, [requests[index] for index in batch]), strict=True))
    if any(math.isnan(each.logprob) for each in found.values()):
        raise StokerError(NOT_FINITE)
    return [found[index] for index in range(len(requests))]


def by_likelihood(
    dataset: TaskDataset, requests: Sequence[Sequence[Request]], score: Callable[[list[Request]], list[Likelihood]]
) -> TaskScore:
    """A last word is right if greedy decoding writes it. A choice wins by its likelihood, whole or per character."""
    pieces = iter(score([piece for row in requests for request in row for piece in (request, *request.rest)]))
    rows = [[_joined(list(islice(pieces, 1 + len(request.rest)))) for request in row] for row in requests]
    return _last_word_score(dataset, rows) if dataset.kind == "last-word" else _multiple_choice_score(dataset, rows)


def _joined(pieces: Sequence[Likelihood]) -> Likelihood:
    return Likelihood(sum(piece.logprob for piece in pieces), all(piece.greedy for piece in pieces))


def _last_word_score(dataset: TaskDataset, rows: Sequence[Sequence[Likelihood]]) -> TaskScore:
    records = [{"correct": any(answer.greedy for answer in row), "logprob": row[0].logprob} for row in rows]
    logprobs = [row[0].logprob for row in rows]
    perplexity, error = math.exp(min(-fmean(logprobs), 700)), mean_error(logprobs)
    perplexity_error = None if error is None else error * perplexity
    return _task_score(dataset, records, word_perplexity=perplexity, word_perplexity_stderr=perplexity_error)


def _multiple_choice_score(dataset: TaskDataset, rows: Sequence[Sequence[Likelihood]]) -> TaskScore:
    records = list(map(_choice_record, dataset.questions, rows))
    correct = [record["correct_norm"] for record in records]
    chance = fmean(1 / len(row) for row in rows)
    return _task_score(
        dataset, records, accuracy_norm=fmean(correct), accuracy_norm_stderr=mean_error(correct), chance=chance
    )


def _choice_record(question: Question, row: Sequence[Likelihood]) -> dict[str, Any]:
    logprobs = [answer.logprob for answer in row]
    per_character = [logprob / len(text) for logprob, text in zip(logprobs, question.answers, strict=True)]
    choice = logprobs.index(max(logprobs))
    return {
        "correct": choice == question.gold,
        "correct_norm": per_character.index(max(per_character)) == question.gold,
        "choice": choice,
        "gold": question.gold,
        "logprobs": logprobs,
    }


def engine_for(
    model: LoadedModel, dataset: TaskDataset, prompts: Sequence[Sequence[int]], context: int, **settings: Any
) -> Engine:
    """Make an engine whose cache is no larger than the task needs, without the model's own sampling defaults."""
    needed = min(context, max(map(len, prompts)) + dataset.settings.max_tokens)
    sizes = {"context": needed, "max_sequences": 64 if model.device.type == "cpu" else None}
    return Engine(model, settings={"engine": sizes | settings | {"sampling_defaults": False}})


def reply(engine: Engine, dataset: TaskDataset, prompts: Sequence[Sequence[int]], rows: range) -> list[dict[str, Any]]:
    """Write a greedy reply to each question in `rows`, and return their records."""
    stops, step = dataset.stops(engine.tokenizer), _PROMPTS_AT_ONCE * engine.settings.max_sequences
    records = []
    for start in with_progress(range(0, len(rows), step), dataset.name):
        batch = rows[start : start + step]
        lengths = (min(dataset.settings.max_tokens, engine.context - len(prompts[row])) for row in batch)
        samplings = [Sampling(temperature=0, stop=stops, max_tokens=length) for length in lengths]
        for row, completion in zip(batch, engine.generate([prompts[row] for row in batch], samplings), strict=True):
            records.append(_reply_record(completion.text, completion.finish == "stop", dataset.key(row)))
    return records


def _reply_record(text: str, stopped: bool, key: AnswerKey) -> dict[str, Any]:
    answer = key.answer_in(text)
    return {"correct": key.accepts(text), "stopped": stopped, "reply": text, "answer": answer, "gold": key.gold}


def by_replies(dataset: TaskDataset, records: list[dict[str, Any]]) -> TaskScore:
    return _task_score(dataset, records, stopped=fmean(record["stopped"] for record in records))


def _task_score(dataset: TaskDataset, records: list[dict[str, Any]], **measures: float | None) -> TaskScore:
    correct = [record["correct"] for record in records]
    accuracy, error = fmean(correct), mean_error(correct)
    return TaskScore(
        dataset.name, dataset.kind, len(records), dataset.settings.shots, accuracy, error, measures, records
    )
