"""A step's chunks as arrays, and the tables that stay on the device from step to step."""

import collections.abc
import math

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.engine.scheduler import ScheduledChunk, SchedulerOutput
from stoker.engine.sequences import Sequence
from stoker.pinning import upload

# The lines of a packed batch. Each row has a slot, a position, and the place of its token in the tables. Each row of
# logits has the position that it is drawn at, the place for the drawn token, its row, and its sampler's settings.
LINES = 9
SLOT, POSITION, SOURCE, DRAWN_AT, TARGET, ROW, SEED_LOW, SEED_HIGH, TEMPERATURE = range(LINES)


class Tables:
    """Each slot's tokens and blocks. A drawn token goes straight into `tokens`, so no step waits for the host.

    One more slot, with a block of its own, takes the rows that pad a batch and the draws that nobody wants.
    """

    def __init__(self, slots: int, context: int, blocks: int, block_size: int, device: torch.device) -> None:
        self.block_size, self.spare_slot, self.width = block_size, slots, context + 1
        self._blocks_width = math.ceil(context / block_size)
        self._blocks_start = aligned((slots + 1) * self.width)
        self.flat = torch.zeros(self._blocks_start + (slots + 1) * self._blocks_width, dtype=torch.int32, device=device)
        self.tokens = self.flat[: (slots + 1) * self.width].view(slots + 1, -1)
        self.blocks = self.flat[self._blocks_start :].view(slots + 1, -1)
        self.blocks[slots] = blocks
        self.sampler_settings = np.zeros((3, slots), np.int32)  # the seed's halves and the temperature's bits

    def update(self, scheduled: SchedulerOutput, drafts: collections.abc.Mapping[Sequence, list[int]]) -> None:
        """One copy brings everything that the scheduler changed."""
        writes: list[tuple[int, list[int]]] = []
        for sequence in scheduled.admitted:
            assert sequence.slot is not None
            writes.append((sequence.slot * self.width, sequence.tokens))
            writes.append((self._first_block(sequence), sequence.blocks))
            settings = self.sampler_settings[:, sequence.slot]
            settings[:2] = np.array([sequence.seed], np.uint64).view(np.int32)
            settings[2] = np.float32(sequence.sampling.temperature).view(np.int32)
        for sequence, index in scheduled.grown:
            writes.append((self._first_block(sequence) + index, sequence.blocks[index : index + 1]))
        for sequence, tokens in drafts.items():
            assert sequence.slot is not None
            writes.append((sequence.slot * self.width + len(sequence.tokens), tokens))
        if writes:
            starts, lengths = np.array([(start, len(values)) for start, values in writes]).T
            values = np.concatenate([np.array(values, np.int32) for _, values in writes])
            changes = upload(torch.from_numpy(np.stack([ranges(starts, lengths), values])), self.flat.device)
            self.flat.index_copy_(0, changes[0], changes[1].int())

    def _first_block(self, sequence: Sequence) -> int:
        assert sequence.slot is not None
        return self._blocks_start + sequence.slot * self._blocks_width

    def padding(self, rows: int) -> NDArray[np.int32]:
        packed = np.zeros((LINES, rows), np.int32)
        packed[SLOT], packed[SOURCE] = self.spare_slot, self.spare_slot * self.width
        packed[TARGET] = self.spare_slot * self.width + 1
        return packed


def aligned(count: int) -> int:
    """Of int32s. A tensor starts on a multiple of 16 bytes, or Triton would compile variants for the others."""
    return count + -count % 4


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The ranges of these starts and lengths, end to end."""
    offsets = (starts - lengths.cumsum() + lengths).repeat(lengths)
    return offsets + np.arange(len(offsets))


class Batch:
    """A row for each token of the `chunks`, with the chunks of one token first."""

    def __init__(self, chunks: list[ScheduledChunk], tables: Tables) -> None:
        self.chunks, self._tables = sorted(chunks, key=lambda chunk: chunk.stop - chunk.start > 1), tables
        numbers = [
            (
                each.sequence.slot,
                each.start,
                each.stop,
                each.num_logits,
                each.num_tokens,
                each.sequence.processes_logits,
            )
            for each in self.chunks
        ]
        slots, starts, stops, num_logits, num_tokens, processes_logits = np.array(numbers, np.int64).T
        lengths = stops - starts
        self.runs = tuple(lengths[lengths > 1].tolist())  # the lengths of the longer chunks
        self.slots, self.positions = slots.repeat(lengths), ranges(starts, lengths)
        self.logits_indices = ranges(lengths.cumsum() - num_logits, num_logits)  # the rows that need logits
        # For each row of logits: its chunk, and whether a token is drawn from it. The others score a prompt.
        self.logits_chunks = np.arange(len(chunks)).repeat(num_logits)
        self.draws = self.positions[self.logits_indices] >= num_tokens[self.logits_chunks] - 1
        self.processed: list[int] = processes_logits[self.logits_chunks].nonzero()[0].tolist()  # rows of logits

    def pack(self, rows: int) -> NDArray[np.int32]:
        """As one array of (LINES, rows), which a single copy takes to the device."""
        tables, indices = self._tables, self.logits_indices
        packed, sources = tables.padding(rows), self.slots * tables.width + self.positions
        packed[:DRAWN_AT, : len(self.slots)] = self.slots, self.positions, sources
        for_logits = packed[:, : len(indices)]
        for_logits[ROW] = indices
        for_logits[DRAWN_AT] = self.positions[indices]
        for_logits[SEED_LOW:] = tables.sampler_settings[:, self.slots[indices]]
        np.copyto(for_logits[TARGET], sources[indices] + 1, where=self.draws)
        return packed
