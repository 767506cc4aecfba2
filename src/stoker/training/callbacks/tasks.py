"""Accuracy on tasks during a run."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.engine.loading import LoadedModel
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import Transformer
from stoker.parallel.assembly import Assembly
from stoker.scoring import TaskScore, accuracy
from stoker.scoring.fewshot import TaskDataset, read_task_datasets
from stoker.scoring.likelihood import Likelihood, Request, Rows, batches, judge, score_batch, targets_at_once
from stoker.tokenizer import Tokenizer
from stoker.training.callbacks.builtin import EventLogger, spread
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, Trainer

_IDLE = [Request((0,), (0,))]  # for a rank with no batch left, whose shards the others still need


def task_datasets_of(settings: RunSettings) -> list[TaskDataset]:
    """Reads the files, and refuses what the layout cannot score."""
    own, data = settings.tasks, settings.data
    if not (own.field or own.ignore_field):  # `--field` and `--ignore-field` then hold for the tasks' records too
        roles = tuple(each for each in data.field if not each.startswith("text="))
        own = own.model_copy(update={"field": roles, "ignore_field": data.ignore_field})
    datasets, parallel = read_task_datasets(own.files, own), settings.parallel
    generated = [dataset.name for dataset in datasets if dataset.kind == "generated"]
    if generated and parallel.splits_model:
        raise StokerError(
            f"The task {generated[0]} has generated answers, which need the whole model on each device, and this "
            f"layout is {parallel.describe()}. Use ZeRO 2 or lower alone, or run `stoker eval` on the checkpoints."
        )
    return datasets


class Tasks(Callback):
    """The data-parallel ranks share the rows, and every rank learns the scores."""

    def __init__(self, tokenizer: Tokenizer, trainer: Trainer, steps: int, logger: EventLogger) -> None:
        settings, context = trainer.settings, trainer.settings.model.context
        self._tokenizer, self._logger, self._every = tokenizer, logger, settings.tasks.every_steps
        self._datasets: list[tuple[TaskDataset, Any]] = []
        tokens = 1
        for dataset in task_datasets_of(settings):
            if dataset.kind == "generated":
                self._datasets.append((dataset, prompts := dataset.prompts(tokenizer, context)))
                tokens += sum(len(ids) + 4 * dataset.settings.max_tokens for ids in prompts)  # writing is slower
            else:
                self._datasets.append((dataset, rows := dataset.requests(tokenizer, context)))
                tokens += sum(len(row[0].context) + sum(len(each.continuation) for each in row) for row in rows)
        affordable = int(0.15 * settings.tokens_by(steps) / tokens)  # as for validation
        self._at = {steps} if self._every else spread(max(1, min(10, affordable)), steps)
        if settings.base.model and not trainer.state.step:  # what the run starts from
            trainer.model.eval()
            self._report(trainer)
            trainer.model.train()

    def should_sync(self, step: int) -> bool:
        return bool(self._datasets) and (step in self._at or bool(self._every and step % self._every == 0))

    def on_sync(self, trainer: Trainer) -> None:
        if self.should_sync(trainer.state.step):
            self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        step = trainer.state.step
        for dataset, rows in self._datasets:
            if dataset.kind == "generated":
                score = _generated(trainer, self._tokenizer, dataset, rows)
            else:
                score = accuracy.by_likelihood(dataset, rows, partial(_likelihoods, trainer))
            fields = score.as_json()
            fields.pop("kind")  # in an event, that is a kind of trouble
            self._logger.event("task", step=step, **fields)
            shown = [key for key in ("accuracy", "accuracy_norm", "word_perplexity", "stopped") if key in fields]
            self._logger.tracker.scalars(step, {f"tasks/{dataset.name}/{key}": fields[key] for key in shown})
            error = 100 * (score.accuracy_stderr or 0)
            log.info("step %d: %s, accuracy %.1f%% ± %.1f", step, dataset.name, 100 * score.accuracy, error)


def _own(trainer: Trainer) -> tuple[Transformer, int, int]:
    """This rank's last stage, its place among the data-parallel ranks, and their number."""
    if isinstance(model := trainer.model, Transformer):
        return model, 0, 1
    return cast(Transformer, model.stages[-1]), model.mesh.data_index, trainer.settings.parallel.data


def _pooled(trainer: Trainer, table: np.ndarray) -> list[list[float]]:
    """Each row comes from one rank, and is zero on the others."""
    return np.sum(trainer.ranks.gather(table.ravel().tolist()), axis=0).reshape(table.shape).tolist()


def _generated(
    trainer: Trainer, tokenizer: Tokenizer, dataset: TaskDataset, prompts: Sequence[Sequence[int]]
) -> TaskScore:
    (network, index, ranks), settings = _own(trainer), trainer.settings
    table, rows = np.zeros((len(prompts), 2)), range(index, len(prompts), ranks)
    model = LoadedModel(network, tokenizer, settings.kernels)
    # A small cache, since the step's memory stays reserved, and no graphs to record anew at each pause.
    engine = accuracy.engine_for(model, dataset, prompts, settings.model.context, max_sequences=32, cuda_graphs=False)
    for row, record in zip(rows, accuracy.reply(engine, dataset, prompts, rows), strict=True):
        table[row] = record["correct"], record["stopped"]
    return accuracy.by_replies(
        dataset, [{"correct": right, "stopped": ended} for right, ended in _pooled(trainer, table)]
    )


def _likelihoods(trainer: Trainer, requests: list[Request]) -> list[Likelihood]:
    (network, index, ranks), parallel = _own(trainer), trainer.settings.parallel
    split = parallel.tensor > 1 or parallel.pipeline > 1
    runs = list(batches(requests, trainer.micro_batch_size * trainer.settings.context))
    table = np.zeros((len(requests), 2))
    for batch in (runs + [[]] * (-len(runs) % ranks))[index::ranks]:
        some = [requests[at] for at in batch] or _IDLE
        found = _score_split(cast(Assembly, trainer.model), some) if split else score_batch(network, some)
        if batch and found:
            table[batch] = found
    pooled = _pooled(trainer, table)
    trainer.require_finite(sum(logprob for logprob, _ in pooled), trainer.state.step)
    return [Likelihood(logprob, bool(greedy)) for logprob, greedy in pooled]


@torch.no_grad()
def _score_split(model: Assembly, requests: Sequence[Request]) -> list[Likelihood] | None:
    """As whole rows, which is what stages and tensor ranks pass on. One of the ranks that share them has the result."""
    axis, spec, last = model.mesh.tensor, model.spec, cast(Transformer, model.stages[-1])
    rows = Rows.of(requests, axis.size)
    tokens, scored, targets = (torch.from_numpy(x).to(model.device) for x in (rows.ids, rows.scored, rows.targets))

    def score(hidden: Tensor) -> Tensor:
        whole, step = (axis.stack(hidden) if axis.size > 1 else hidden).flatten(0, -2), targets_at_once(spec.vocab_size)
        judged = []
        for places, ids in zip(scored.split(step), targets.split(step), strict=True):
            # The split head gathers its input, so each rank brings an equal share of the scored positions.
            share = F.pad(places, (0, -len(places) % axis.size)).view(axis.size, 1, -1)[axis.index]
            judged.append(judge(last.logits(whole[share], torch.float32)[0, : len(ids)], ids))
        return torch.cat(judged)

    hidden = model.evaluate(tokens.clamp(min=0))
    judged = None if hidden is None else score(hidden)
    return None if judged is None or axis.index else rows.results(judged)
