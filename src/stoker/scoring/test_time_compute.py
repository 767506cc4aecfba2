"""Accuracy against the FLOPs spent at test time (Snell et al. 2024)."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field, field_validator

from stoker.config import Section
from stoker.engine import Engine, search
from stoker.engine.sampling import MAX_CHOICES, MAX_STOP_LENGTH, child_seed
from stoker.engine.strategies import Scorer
from stoker.messages import with_progress
from stoker.scoring.fewshot import TaskDataset
from stoker.scoring.uncertainty import mean_error

Counts = tuple[Annotated[int, Field(gt=0, le=MAX_CHOICES)], ...]
_THREADS = 64  # searches under way at once, which share the engine's steps


class Searches(Section):
    """The numbers of samples to try with each strategy."""

    best_of: Counts = ()
    vote: Counts = ()
    beam: Counts = ()
    temperature: float = Field(0.8, gt=0, le=1e6)
    step: str | None = Field(None, min_length=1, max_length=MAX_STOP_LENGTH)  # what ends a step of a beam search

    @field_validator("best_of", "vote", "beam", mode="before")
    @classmethod
    def _listed(cls, counts: Any) -> Any:
        return re.split(r"[,\s]+", str(counts).strip()) if isinstance(counts, str | int) else counts

    def __bool__(self) -> bool:
        return bool(self.best_of or self.vote or self.beam)


@dataclass(frozen=True)
class Point:
    """The accuracy and the cost of one strategy with one number of samples."""

    task: str
    strategy: str  # greedy, best-of, vote or beam
    samples: int
    flops: float  # for each question, in the model's matmuls
    accuracy: float
    accuracy_stderr: float | None


def search_points(
    new_engine: Callable[[], Engine],
    dataset: TaskDataset,
    prompts: Sequence[Sequence[int]],
    searches: Searches,
    scorer: Scorer | None,
) -> Iterator[Point]:
    """Each count gets a new engine, so that none finds its prompts in the cache. Best-of and vote share samples."""
    plans = [("best-of", samples) for samples in sorted({*searches.best_of, *searches.vote})]
    plans += [("beam", samples) for samples in sorted(set(searches.beam))]
    for strategy, samples in plans:
        ranked, flops = _search_all(new_engine(), dataset, prompts, strategy, samples, searches, scorer)
        winners = {}
        if strategy == "beam" or samples in searches.best_of:
            winners[strategy] = [texts[0] for texts in ranked]
        if strategy != "beam" and samples in searches.vote:
            winners["vote"] = [dataset.key(row).majority(texts) for row, texts in enumerate(ranked)]
        for name, texts in winners.items():
            correct = [dataset.key(row).accepts(text) for row, text in enumerate(texts)]
            yield Point(dataset.name, name, samples, flops / len(prompts), fmean(correct), mean_error(correct))


def _search_all(
    engine: Engine,
    dataset: TaskDataset,
    prompts: Sequence[Sequence[int]],
    strategy: str,
    samples: int,
    searches: Searches,
    scorer: Scorer | None,
) -> tuple[list[list[str]], int]:
    """Each question's candidates, the best first, and the FLOPs of them all."""
    scorer_lock = threading.Lock()  # the user's function need not be safe for threads
    flops_before = engine.stats().flops
    options: dict[str, Any] = {
        "temperature": searches.temperature,
        "max_tokens": dataset.settings.max_tokens,
        "stop": dataset.stops(engine.tokenizer),
        "step": searches.step if strategy == "beam" else None,
    }

    def solve(row: int) -> list[str]:
        def score(_: str, completion: str) -> float:
            assert scorer
            question = dataset.questions[row]
            with scorer_lock:
                return scorer(question.message if dataset.chat else question.prompt, completion)

        seed = child_seed(dataset.settings.seed, row)
        found = search(engine, prompts[row], strategy, samples, scorer=score if scorer else None, seed=seed, **options)
        return [candidate.text for candidate in found.candidates]

    with ThreadPoolExecutor(max(1, min(_THREADS, engine.settings.max_sequences // samples))) as pool:
        solved = pool.map(solve, range(len(prompts)))  # leaving it early cancels the rest
        try:
            ranked = list(with_progress(solved, f"{dataset.name}, {samples} samples", len(prompts)))
        finally:
            pool.shutdown(cancel_futures=True)
    return ranked, engine.stats().flops - flops_before
