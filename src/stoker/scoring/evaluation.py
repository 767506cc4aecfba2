"""`stoker eval`: models on a text and on tasks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker import corpus, hardware, kernels
from stoker.corpus import CleaningSettings, Source, Sources
from stoker.data.inputs import one_source
from stoker.engine import LanguageModel, load
from stoker.engine.strategies import Scorer
from stoker.errors import StokerError
from stoker.interop import open_model, reopening
from stoker.messages import log
from stoker.model import ModelSpec, eval_mode
from stoker.outputs import ChartFile, RecordsFile
from stoker.records import Example
from stoker.scoring import accuracy
from stoker.scoring.fewshot import TaskDataset, read_task_datasets
from stoker.scoring.held_out import held_out_windows, read_text
from stoker.scoring.perplexity import Windows, check_context
from stoker.scoring.results import Evaluation, as_chart
from stoker.scoring.settings import TaskSettings
from stoker.scoring.test_time_compute import Point, Searches, search_points
from stoker.tokenizer import Tokenizer

Model = Source | LanguageModel
_PLACEMENT = ("device", "precision", "kernels")


def evaluate(model: Model | list[Model] | tuple[Model, ...], text: Sources | None = None, **options: Any) -> Any:
    """Score a model on `text`, on the files of `task`, or on both. The `options` are those of `compare`.

    Returns a `TextScore` for a text alone, and otherwise an `Evaluation`. A list of models gives a list of those.
    """
    models = model if isinstance(model, list | tuple) else [model]
    results = [found if found.tasks else found.text for found in compare(models, text, **options)]
    return results if isinstance(model, list | tuple) else results[0]


def compare(
    models: Sequence[Model],
    text: Sources | None = None,
    *,
    task: Sources | None = None,
    context: int | None = None,
    limit: int | None = None,
    text_field: str | None = None,
    format: str | None = None,
    scorer: Scorer | None = None,
    chart: Source | None = None,
    records: Source | None = None,
    **options: Any,
) -> list[Evaluation]:
    """Score each model on the first `limit` documents or rows, with `context` tokens in sight, by default its own.

    `options` are `load`'s, and the fields of `TaskSettings` and `Searches`. One model is in memory at a time.
    """
    for flag, value in (("--context", context), ("--limit", limit)):
        if value is not None and value < 1:
            raise StokerError(f"{flag} must be at least 1, not {value}.")
    texts, task_files = corpus.as_paths(text), corpus.as_paths(task)
    if not models or not (texts or task_files):
        raise StokerError("Give a model, and something to score it on: --text SOURCE, --task FILE, or both.")
    if options.get("examples") is not None:
        options["examples"] = os.fspath(one_source(options["examples"], "--examples"))
    fields = {key: value for key in ("field", "ignore_field") if (value := options.pop(key, None))}
    reading = CleaningSettings.parse(fields | {"text_field": text_field, "format": format or "auto"}).reading(True)
    if format and not texts:
        raise StokerError("--format goes with --text.")
    options = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in options.items()}
    placement = {key: options.pop(key) for key in _PLACEMENT if key in options}
    if placement and any(isinstance(model, LanguageModel) for model in models):
        raise StokerError("A model that is loaded has its device, precision and kernels. Give them to `load`.")
    searches = Searches.parse({key: options.pop(key) for key in Searches.model_fields if key in options})
    settings = TaskSettings.parse(options | fields | {"limit": limit})
    if not task_files and (options or records):
        flag = next(iter(options), "records").replace("_", "-")
        raise StokerError(f"--{flag} goes with --task.")
    chart_file = None if chart is None else ChartFile(chart)
    inputs = [*task_files, *texts, *corpus.as_paths(settings.examples)]
    records_file = None if records is None else _records_file(records, inputs)
    datasets = read_task_datasets(task_files, settings)
    _check_searches(searches, datasets, scorer, chart_file)
    held_out = read_text(texts, limit, reading) if texts else []
    evaluator = _Evaluator(held_out, limit, datasets, context, searches, scorer)

    names = [
        f"model {number}" if isinstance(model, LanguageModel) else corpus.shown(Path(model))
        for number, model in enumerate(models, 1)
    ]
    # What a later model cannot take must not wait for its turn, when the figures before it would be lost.
    ahead = [None, *map(evaluator.encode_ahead, models[1:], names[1:])]
    found: list[Evaluation] = []
    for model, name, encoded in zip(models, names, ahead, strict=True):
        if len(models) > 1:
            log.info("Scoring %s.", name)
        with reopening() if encoded else nullcontext():
            loaded = model if isinstance(model, LanguageModel) else load(model, **placement)
            result = evaluator.score(loaded, name, encoded)
            del loaded  # before the next model is loaded
        found.append(result.against(found[0]) if found else result)
    if records_file:
        records_file.save(_records(found))
    if chart_file:
        chart_file.save(as_chart(found))
    return found


def _check_searches(searches: Searches, datasets: list[TaskDataset], scorer: Scorer | None, chart: object) -> None:
    if not searches and (scorer or chart or searches.model_fields_set - {"best_of", "vote", "beam"}):
        raise StokerError("--chart, --scorer, --temperature and --step go with --best-of, --vote or --beam.")
    if searches and not any(dataset.kind == "generated" for dataset in datasets):
        raise StokerError("--best-of, --vote and --beam need a --task with generated answers: question and answer.")


def _records_file(name: Source, inputs: Sequence[Source]) -> RecordsFile:
    local = [each for each in inputs if isinstance(each, Path)]
    return RecordsFile(name, [Path(file.path) for file in corpus.find_files(local)] if local else [])


def _records(evaluations: Sequence[Evaluation]) -> Iterator[dict[str, Any]]:
    for evaluation in evaluations:
        for task in evaluation.tasks:
            for row, record in enumerate(task.records):
                yield {"model": evaluation.model, "task": task.task, "row": row} | record


class _Encoded(NamedTuple):
    """The text and the tasks in one model's tokens."""

    windows: Windows | None
    rows: list[Any]  # of each task
    context: int  # of the engine, which takes no more than the model's own


@dataclass(frozen=True)
class _Evaluator:
    """The text and the tasks of a command, read once for all its models."""

    held_out: list[str | Example]
    limit: int | None
    datasets: list[TaskDataset]
    context: int | None
    searches: Searches
    scorer: Scorer | None

    def encode(self, spec: ModelSpec, tokenizer: Tokenizer, name: str) -> _Encoded:
        context = self.context or spec.context
        check_context(spec, context)
        longest = min(context, spec.context)
        rows = [
            dataset.prompts(tokenizer, longest) if dataset.kind == "generated" else dataset.requests(tokenizer, context)
            for dataset in self.datasets
        ]
        windows = held_out_windows(self.held_out, self.limit, tokenizer, context, name) if self.held_out else None
        return _Encoded(windows, rows, longest)

    def encode_ahead(self, model: Model, name: str) -> _Encoded:
        opened = model if isinstance(model, LanguageModel) else open_model(model, merge=False)
        spec = opened.network.spec if isinstance(opened, LanguageModel) else opened.spec
        try:
            return self.encode(spec, opened.tokenizer, name)
        except StokerError as error:
            raise StokerError(f"For {name}: {error}") from None

    def score(self, model: LanguageModel, name: str, encoded: _Encoded | None) -> Evaluation:
        network = model.transformer
        windows, encoded_rows, context = encoded or self.encode(network.spec, model.tokenizer, name)
        if encoded is None:  # the first model
            if windows:
                windows.show_first()
            for dataset, rows in zip(self.datasets, encoded_rows, strict=True):
                dataset.show_first(model.tokenizer, rows[0])
        if model.device.type == "cpu":
            hardware.keep_freed_memory()
        with kernels.use(model.kernels), hardware.current(model.device), eval_mode(model.network):
            result = Evaluation(name, windows.score(network) if windows else None)
            for dataset, rows in zip(self.datasets, encoded_rows, strict=True):
                if dataset.kind == "generated":
                    self._generate(model, dataset, rows, context, result)
                else:
                    score = partial(accuracy.likelihoods, network, title=dataset.name)
                    result.tasks.append(accuracy.by_likelihood(dataset, rows, score))
        return result

    def _generate(
        self, model: LanguageModel, dataset: TaskDataset, prompts: Any, context: int, result: Evaluation
    ) -> None:
        new_engine = partial(accuracy.engine_for, model, dataset, prompts, context)
        engine = new_engine()
        before = engine.stats().flops
        score = accuracy.by_replies(dataset, accuracy.reply(engine, dataset, prompts, range(len(prompts))))
        flops = (engine.stats().flops - before) / score.rows
        result.tasks.append(score)
        cut = sum(not record["stopped"] for record in score.records)
        if cut > score.rows / 2:
            advice = "Give --stop if they go on past their answers, or more --max-tokens if they are cut short."
            log.warning("%s: %d of %d replies did not end. %s", dataset.name, cut, score.rows, advice)
        if self.searches:
            del engine  # its cache first
            result.searches.append(Point(dataset.name, "greedy", 1, flops, score.accuracy, score.accuracy_stderr))
            result.searches.extend(search_points(new_engine, dataset, prompts, self.searches, self.scorer))
