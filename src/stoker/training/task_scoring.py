"""Scores tasks with the model that is being trained, under any layout.

The data-parallel ranks share the rows, and every rank learns the scores.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stoker.engine.loading import LoadedModel
from stoker.errors import StokerError
from stoker.scoring import accuracy
from stoker.scoring.fewshot import TaskDataset, read_task_datasets
from stoker.scoring.likelihood import Likelihood, Request, Rows, batches, score_batch, score_targets, targets_at_once
from stoker.tokenizer import Tokenizer
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

_IDLE = [Request((0,), (0,))]  # for a rank with no batch left, whose shards the others still need


def task_datasets_of(settings: RunSettings) -> list[TaskDataset]:
    """Read the tasks' files, and refuse what the layout cannot score."""
    own = settings.tasks
    data = settings.data
    if not (own.field or own.ignore_field):  # `--field` and `--ignore-field` then hold for the tasks' records too
        roles = tuple(each for each in data.field if not each.startswith("text="))
        own = own.model_copy(update={"field": roles, "ignore_field": data.ignore_field})
    datasets = read_task_datasets(own.files, own)
    parallel = settings.parallel
    generated = [dataset.name for dataset in datasets if dataset.kind == "generated"]
    if generated and parallel.splits_model:
        raise StokerError(
            f"The task {generated[0]} has generated answers, which need the whole model on each device, and this "
            f"layout is {parallel.describe()}. Use ZeRO 2 or lower alone, or run `stoker eval` on the checkpoints."
        )
    return datasets


class EncodedTask:
    """A task's rows in the run's tokens. All ranks score it together, in a sync."""

    def __init__(self, dataset: TaskDataset, tokenizer: Tokenizer, settings: RunSettings) -> None:
        self.dataset = dataset
        self._tokenizer = tokenizer
        if dataset.kind == "generated":
            self._prompts = dataset.prompts(tokenizer, settings.model.context)
            reply_cost = 4 * dataset.settings.max_tokens  # writing a token is slower than scoring one
            self.cost_in_tokens = sum(len(ids) + reply_cost for ids in self._prompts)
        else:
            self._rows = dataset.requests(tokenizer, settings.model.context)
            contexts = sum(len(row[0].context) for row in self._rows)
            self.cost_in_tokens = contexts + sum(len(request.continuation) for row in self._rows for request in row)

    def score(self, trainer: Trainer) -> accuracy.TaskScore:
        if self.dataset.kind == "generated":
            return self._score_replies(trainer)
        return accuracy.by_likelihood(self.dataset, self._rows, partial(_likelihoods, trainer))

    def _score_replies(self, trainer: Trainer) -> accuracy.TaskScore:
        settings = trainer.settings
        model = LoadedModel(trainer.model.whole(), self._tokenizer, settings.kernels)
        # A small cache, since the step's memory stays reserved, and no graphs to record anew at each sync.
        engine = accuracy.engine_for(
            model, self.dataset, self._prompts, settings.model.context, max_sequences=32, cuda_graphs=False
        )
        table = np.zeros((len(self._prompts), 2))
        own_rows = range(trainer.model.data_rank, len(self._prompts), settings.parallel.data)
        for row, record in zip(own_rows, accuracy.reply(engine, self.dataset, self._prompts, own_rows), strict=True):
            table[row] = record["correct"], record["stopped"]
        records = [{"correct": correct, "stopped": stopped} for correct, stopped in _sum_over_ranks(trainer, table)]
        return accuracy.by_replies(self.dataset, records)


def _sum_over_ranks(trainer: Trainer, table: np.ndarray) -> list[list[float]]:
    """Each row comes from one rank, and is zero on the others."""
    return np.sum(trainer.dist.gather(table.ravel().tolist()), axis=0).reshape(table.shape).tolist()


def _likelihoods(trainer: Trainer, requests: list[Request]) -> list[Likelihood]:
    parallel = trainer.settings.parallel
    all_batches = list(batches(requests, trainer.micro_batch_size * trainer.settings.context))
    all_batches += [[]] * (-len(all_batches) % parallel.data)
    whole = None if parallel.splits_model else trainer.model.whole()
    table = np.zeros((len(requests), 2))
    for indices in all_batches[trainer.model.data_rank :: parallel.data]:
        batch = [requests[index] for index in indices] or _IDLE
        found = _score_split(trainer, batch) if whole is None else score_batch(whole, batch)
        if indices and found:
            table[indices] = found
    summed = _sum_over_ranks(trainer, table)
    trainer.require_finite(sum(logprob for logprob, _ in summed), trainer.state.step)
    return [Likelihood(logprob, bool(greedy)) for logprob, greedy in summed]


@torch.no_grad()
def _score_split(trainer: Trainer, requests: Sequence[Request]) -> list[Likelihood] | None:
    """Score whole rows, which is what a split model takes. One of the ranks that share them has the result."""
    model = trainer.model
    rows = Rows.of(requests, trainer.settings.parallel.tensor)
    tokens, scored, targets = (torch.from_numpy(x).to(model.device) for x in (rows.ids, rows.scored, rows.targets))

    def score_chunk(logits: Tensor, chunk: slice) -> Tensor:
        return score_targets(logits, targets[chunk])

    target_scores = model.map_logits(tokens.clamp(min=0), scored, score_chunk, targets_at_once(model.spec.vocab_size))
    return None if target_scores is None else rows.results(torch.cat(target_scores))
