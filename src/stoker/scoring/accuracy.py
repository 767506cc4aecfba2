"""A model's accuracy on a task, by the measures of lm-evaluation-harness (Biderman et al. 2024)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import Any

from stoker.engine import Engine, Sampling
from stoker.engine.core import NOT_FINITE
from stoker.engine.loading import LoadedModel
from stoker.errors import StokerError
from stoker.model import Transformer
from stoker.scoring.answers import AnswerKey
from stoker.scoring.fewshot import TaskDataset
from stoker.scoring.likelihood import BATCH_TOKENS, Likelihood, Request, batches, score_batch
from stoker.scoring.progress import counted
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


def likelihoods(network: Transformer, requests: Sequence[Request], what: str = "Scoring") -> list[Likelihood]:
    found: dict[int, Likelihood] = {}
    for batch in counted(batches(requests, BATCH_TOKENS[network.device.type]), what):
        found.update(zip(batch, score_batch(network, [requests[index] for index in batch]), strict=True))
    if any(math.isnan(each.logprob) for each in found.values()):
        raise StokerError(NOT_FINITE)
    return [found[index] for index in range(len(requests))]


def by_likelihood(
    dataset: TaskDataset, requests: Sequence[Sequence[Request]], score: Callable[[list[Request]], list[Likelihood]]
) -> TaskScore:
    """A last word is right if greedy decoding writes it. A choice wins by its likelihood, whole or per character."""
    flat = iter(score([piece for row in requests for request in row for piece in (request, *request.rest)]))
    rows = [[_joined(list(islice(flat, 1 + len(request.rest)))) for request in row] for row in requests]
    if dataset.kind == "last-word":
        logprobs = [row[0].logprob for row in rows]
        perplexity, error = math.exp(min(-fmean(logprobs), 700)), mean_error(logprobs)
        records = [{"correct": any(each.greedy for each in row), "logprob": row[0].logprob} for row in rows]
        return _summary(
            dataset, records, word_perplexity=perplexity, word_perplexity_stderr=error and error * perplexity
        )
    records = list(map(_choice, dataset.questions, rows))
    right = [record["correct_norm"] for record in records]
    chance = fmean(1 / len(row) for row in rows)
    return _summary(dataset, records, accuracy_norm=fmean(right), accuracy_norm_stderr=mean_error(right), chance=chance)


def _joined(pieces: Sequence[Likelihood]) -> Likelihood:
    return Likelihood(sum(piece.logprob for piece in pieces), all(piece.greedy for piece in pieces))


def _choice(question: Question, row: Sequence[Likelihood]) -> dict[str, Any]:
    logprobs = [each.logprob for each in row]
    normalised = [logprob / len(text) for logprob, text in zip(logprobs, question.answers, strict=True)]
    plain, per_character = (scores.index(max(scores)) for scores in (logprobs, normalised))
    marks = {"correct": plain == question.gold, "correct_norm": per_character == question.gold}
    return marks | {"choice": plain, "gold": question.gold, "logprobs": logprobs}


def engine_for(
    model: LoadedModel, dataset: TaskDataset, prompts: Sequence[Sequence[int]], context: int, **settings: Any
) -> Engine:
    """With a cache no larger than the task needs, and without the model's own sampling defaults."""
    needed = min(context, max(map(len, prompts)) + dataset.settings.max_tokens)
    sizes = {"context": needed, "max_sequences": 64 if model.device.type == "cpu" else None}
    return Engine(model, settings={"engine": sizes | settings | {"sampling_defaults": False}})


def reply(engine: Engine, dataset: TaskDataset, prompts: Sequence[Sequence[int]], rows: range) -> list[dict[str, Any]]:
    """The records of greedy replies to some of the questions."""
    stops, step, records = dataset.stops(engine.tokenizer), _PROMPTS_AT_ONCE * engine.settings.max_sequences, []
    for some in counted((rows[at : at + step] for at in range(0, len(rows), step)), dataset.name):
        lengths = (min(dataset.settings.max_tokens, engine.context - len(prompts[row])) for row in some)
        ways = [Sampling(temperature=0, stop=stops, max_tokens=length) for length in lengths]
        for row, delta in zip(some, engine.generate([prompts[row] for row in some], ways), strict=True):
            records.append(_marked(delta.text, delta.finish == "stop", dataset.key(row)))
    return records


def _marked(text: str, stopped: bool, key: AnswerKey) -> dict[str, Any]:
    answers = {"answer": key.answer_in(text), "gold": key.gold}
    return {"correct": key.accepts(text), "stopped": stopped, "reply": text} | answers


def by_replies(dataset: TaskDataset, records: list[dict[str, Any]]) -> TaskScore:
    return _summary(dataset, records, stopped=fmean(record["stopped"] for record in records))


def _summary(dataset: TaskDataset, records: list[dict[str, Any]], **measures: float | None) -> TaskScore:
    right, shots = [record["correct"] for record in records], dataset.settings.shots
    return TaskScore(dataset.name, dataset.kind, len(right), shots, fmean(right), mean_error(right), measures, records)
