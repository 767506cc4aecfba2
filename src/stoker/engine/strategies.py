"""Spending more computation on one answer: best-of-n, majority vote (Wang et al. 2023) and step-wise beam search
(Snell et al. 2024)."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stoker.config import Section
from stoker.engine.engine import Engine
from stoker.engine.language_model import DEFAULTS
from stoker.engine.loading import Prompt
from stoker.engine.output import Delta, TextStream
from stoker.engine.sampling import MAX_CHOICES, MAX_STOP_LENGTH, Sampling, child_seed, with_defaults
from stoker.errors import StokerError
from stoker.messages import log

Scorer = Callable[[str, str], float]  # of a prompt and a completion, or the start of one. Higher is better.


class Strategy(Section):
    kind: Literal["best-of", "vote", "beam"]
    samples: int = Field(gt=0, le=MAX_CHOICES)  # in all, or for each step of a beam search
    answer: re.Pattern[str] | None = None  # its last match, or that match's first group; None: the last line
    keep: int | None = Field(None, gt=0)  # beams; None: a quarter of the samples
    step: str | None = Field(None, min_length=1, max_length=MAX_STOP_LENGTH)  # what ends a step; None: a line feed

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.kind != "beam" and (self.keep or self.step):
            raise ValueError("keep and step are for a beam search")
        if (self.keep or 1) > self.samples:
            raise ValueError("keep cannot be more than the samples")
        return self


@dataclass(frozen=True)
class Candidate:
    text: str = ""
    tokens: tuple[int, ...] = ()
    logprob: float = 0.0  # of all its tokens
    score: float = 0.0
    finished: bool = False
    answer: str | None = None


@dataclass(frozen=True)
class SearchResult:
    text: str
    answer: str | None
    candidates: list[Candidate]  # the last ones compared, the winner first
    tokens: int  # generated for all candidates
    flops: int  # of the matmuls in the model and its draft; a scorer's own work is not counted


def search(
    engine: Engine,
    prompt: Prompt,
    strategy: str = "best-of",
    samples: int = 8,
    *,
    scorer: Scorer | None = None,
    answer: str | None = None,
    keep: int | None = None,
    step: str | None = None,
    **options: Any,
) -> SearchResult:
    """The best completion that `strategy` finds. Without a scorer, that is by the mean log-probability of its tokens.

    `options` are fields of `Sampling`. In a vote, the score only breaks ties.
    """
    if not isinstance(engine, Engine):
        raise StokerError("A search needs an engine. Give it stoker.Engine(model).")
    if not (scorer is None or callable(scorer)):
        raise StokerError("The scorer is a function of a prompt and a completion. For likelihood, leave it out.")
    settings = Strategy.parse({"kind": strategy, "samples": samples, "answer": answer, "keep": keep, "step": step})
    defaults = DEFAULTS | engine.sampling_defaults
    if defaults["temperature"] == 0 and samples > 1:  # to ask for several samples is to ask for sampling
        defaults["temperature"] = DEFAULTS["temperature"]
    sampling = with_defaults(defaults, options)
    if sampling.n > 1 or sampling.max_tokens == 0 or (sampling.temperature == 0 and samples > 1):
        raise StokerError("A search needs samples that differ: a temperature and max_tokens above 0, and no n.")
    if settings.kind == "beam" and (sampling.presence_penalty or sampling.frequency_penalty):
        raise StokerError("A beam search cannot take presence_penalty or frequency_penalty. Use repetition_penalty.")
    before = engine.stats()
    tree = _Tree(engine, prompt, sampling, scorer, settings.answer)
    ranked = _beam(tree, settings) if settings.kind == "beam" else tree.grow([Candidate()], samples)
    if settings.kind == "vote":
        votes = Counter(each.answer for each in ranked if each.answer is not None)
        if not votes:
            log.warning("No sample has an answer to vote for, so the best-scored one wins.")
        ranked.sort(key=lambda each: -votes[each.answer or ""])
    after = engine.stats()
    tokens, flops = after.generated_tokens - before.generated_tokens, after.flops - before.flops
    return SearchResult(ranked[0].text, ranked[0].answer, ranked, tokens, flops)


def _beam(tree: "_Tree", settings: Strategy) -> list[Candidate]:
    """A finished beam stays in the running, and the others share the samples."""
    beams, keep = [Candidate()], settings.keep or max(1, settings.samples // 4)
    while growing := [beam for beam in beams if not beam.finished]:
        grown = tree.grow(growing, settings.samples // len(growing), settings.step or "\n")
        distinct = {each.tokens: each for each in [*beams, *grown] if each not in growing}
        beams = sorted(distinct.values(), key=lambda each: -each.score)[:keep]
    return beams


class _Tree:
    """The completions of one prompt. The prefix cache spares a candidate what its parent has computed."""

    def __init__(
        self, engine: Engine, prompt: Prompt, sampling: Sampling, scorer: Scorer | None, answer: re.Pattern[str] | None
    ) -> None:
        self._engine, self._sampling, self._scorer, self._answer = engine, sampling, scorer, answer
        self._ids, self._turns = engine.encode(prompt), count()
        self._prompt = prompt if isinstance(prompt, str) else engine.tokenizer.decode(self._ids)
        engine.check(self._ids, sampling.model_copy(update={"max_tokens": None}))
        self._max_tokens = min(sampling.max_tokens or engine.context, engine.context - len(self._ids))

    def grow(self, parents: list[Candidate], each: int, *step_end: str) -> list[Candidate]:
        """`each` continuations of every parent, the best first."""
        samplings = []
        for parent in parents:
            changes = {
                "n": each,
                "logprobs": 0,
                "stop": (*self._sampling.stop, *step_end),
                "max_tokens": self._max_tokens - len(parent.tokens),
                "seed": child_seed(self._sampling.seed, next(self._turns)),
            }
            samplings.append(self._sampling.model_copy(update=changes))
        deltas = self._engine.generate([[*self._ids, *parent.tokens] for parent in parents], samplings)
        children = [self._child(parents[index // each], delta) for index, delta in enumerate(deltas)]
        scores = {child.tokens: self._score(child) for child in set(children)}
        return sorted((replace(child, score=scores[child.tokens]) for child in children), key=lambda c: -c.score)

    def _child(self, parent: Candidate, delta: Delta) -> Candidate:
        tokenizer, tokens, text = self._engine.tokenizer, (*parent.tokens, *delta.tokens), ""
        stream, ends = TextStream(tokenizer, self._ids, self._sampling.stop), self._sampling.end_ids(tokenizer)
        for length, token in enumerate(tokens, 1):
            text += "" if token in ends else stream.push(token)
            if stream.stopped:  # the engine misses a stop string that spans two steps
                tokens = tokens[:length]
                break
        text += stream.rest()
        logprob = parent.logprob + sum(each.logprob for each in (delta.logprobs or [])[: length - len(parent.tokens)])
        finished = tokens[-1] in ends or stream.stopped or len(tokens) == self._max_tokens
        return Candidate(text, tokens, logprob, 0.0, finished, _answer(text, self._answer))

    def _score(self, candidate: Candidate) -> float:
        if self._scorer is None:
            return candidate.logprob / len(candidate.tokens)
        given: Any = self._scorer(self._prompt, candidate.text)
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if not math.isnan(given):
                return float(given)
        raise StokerError(f"The scorer must return a number, and it returned {given!r:.80}.")


def _answer(text: str, pattern: re.Pattern[str] | None) -> str | None:
    if pattern is None:
        found = text.strip().splitlines()
    else:
        found = [match[1 if pattern.groups else 0] or "" for match in pattern.finditer(text)]
    if not found:
        return None
    return found[-1].strip() or None
