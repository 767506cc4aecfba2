"""Speculative decoding (Leviathan et al. 2023): guess some tokens cheaply, and check them all in one step.

The target draws at every guessed position with the noise that it would have used anyway, and keeps its draws as far
as the guesses before them were right. So the output is the same as without a draft, token for token.
"""

import collections.abc
from itertools import pairwise
from weakref import WeakKeyDictionary

from stoker.engine.batch import Batch, Tables
from stoker.engine.model_runner import ModelRunner
from stoker.engine.scheduler import ScheduledChunk
from stoker.engine.sequences import Sequence


class Drafter:
    """A source of draft tokens. The scheduler asks `count`, and they must be in the tables before the target runs."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def count(self, sequence: Sequence, most: int) -> int:
        return min(self._tokens, most)

    def from_host(self) -> collections.abc.Mapping[Sequence, list[int]]:
        """The draft tokens that were found on the host, for the step to upload."""
        return {}

    def run(self, chunks: list[ScheduledChunk]) -> None:
        """Propose the draft tokens that are found on the device."""


class DraftModel(Drafter):
    """A small model that draws with the target's noise. Its own cache has the same blocks as the target's."""

    def __init__(self, tokens: int, runner: ModelRunner, tables: Tables) -> None:
        super().__init__(tokens)
        self._runner, self._tables = runner, tables

    def run(self, chunks: list[ScheduledChunk]) -> None:
        self._runner.propose(Batch([_catch_up(chunk) for chunk in chunks], self._tables))
        for made, wanted in pairwise(sorted({1} | {chunk.drafts for chunk in chunks if chunk.drafts})):
            rows = [
                ScheduledChunk(chunk.sequence, chunk.start + made, chunk.start + made + 1, 1, 0, chunk.num_tokens)
                for chunk in chunks
                if chunk.drafts >= wanted
            ]
            self._runner.propose(Batch(rows, self._tables), wanted - made)


def _catch_up(chunk: ScheduledChunk) -> ScheduledChunk:
    """The chunk without its drafts. The draft model never computed its last one, so it starts a position earlier."""
    start = chunk.start - 1 if chunk.start >= chunk.sequence.prompt_length else chunk.start
    return ScheduledChunk(chunk.sequence, start, chunk.stop - chunk.drafts, min(1, chunk.drafts), 0, chunk.num_tokens)


class PromptLookup(Drafter):
    """Guesses that the last few tokens go on as they did the last time that they came (Saxena 2023)."""

    _LENGTHS = (4, 3, 2)

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self._seen: WeakKeyDictionary[Sequence, tuple[int, dict[tuple[int, ...], int]]] = WeakKeyDictionary()
        self._proposals: dict[Sequence, list[int]] = {}

    def count(self, sequence: Sequence, most: int) -> int:
        tokens = sequence.tokens
        indexed, follows = self._seen.get(sequence, (0, {}))  # for each n-gram, where the token after it is
        for end in range(indexed, len(tokens)):
            follows.update({tuple(tokens[end - length : end]): end for length in self._LENGTHS if length <= end})
        self._seen[sequence] = len(tokens), follows
        start = next(filter(None, (follows.get(tuple(tokens[-length:])) for length in self._LENGTHS)), None)
        if start is None or not most:
            return 0
        period = len(tokens) - start  # a match that reaches the end repeats
        self._proposals[sequence] = [tokens[start + at % period] for at in range(super().count(sequence, most))]
        return len(self._proposals[sequence])

    def from_host(self) -> collections.abc.Mapping[Sequence, list[int]]:
        proposals, self._proposals = self._proposals, {}
        return {sequence: tokens for sequence, tokens in proposals.items() if sequence.slot is not None}
