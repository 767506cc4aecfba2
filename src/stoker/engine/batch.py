"""A step's chunks as arrays, and the tables that stay on the device from step to step."""

import collections.abc

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.engine.scheduler import ScheduledChunk, SchedulerOutput
from stoker.engine.sequences import Sequence
from stoker.pinning import upload

# The lines of a packed batch. The first three describe each row, and the others each row that needs logits.
SLOT, POSITION, SOURCE, DRAWN_AT, TARGET, ROW, SEED_LOW, SEED_HIGH, TEMPERATURE = range(LINES := 9)


class Tables:
    """Each slot's tokens and blocks. A drawn token goes straight into `tokens`, so no step waits for the host.

    One more slot, with a block of its own, takes the rows that pad a batch and the draws that nobody wants.
    """

    def __init__(self, slots: int, context: int, blocks: int, block_size: int, device: torch.device) -> None:
        self.block_size, self.spare_slot, self.width = block_size, slots, context + 1
        self._blocks_width = -(-context // block_size)
        self._blocks_start = -(-(slots + 1) * self.width // 4) * 4
        self.flat = torch.zeros(self._blocks_start + (slots + 1) * self._blocks_width, dtype=torch.int32, device=device)
        self.tokens = self.flat[: (slots + 1) * self.width].view(slots + 1, -1)
        self.blocks = self.flat[self._blocks_start :].view(slots + 1, -1)
        self.blocks[slots] = blocks
        self.draw_settings = np.zeros((3, slots), np.int32)  # the seed's halves and the temperature's bits

    def update(self, scheduled: SchedulerOutput, guesses: collections.abc.Mapping[Sequence, list[int]]) -> None:
        """One copy brings everything that the scheduler changed."""
        stretches: list[tuple[int, list[int]]] = []
        for sequence in scheduled.admitted:
            assert sequence.slot is not None
            stretches.append((sequence.slot * self.width, sequence.tokens))
            stretches.append((self._first_block(sequence), sequence.blocks))
            settings = self.draw_settings[:, sequence.slot]
            settings[:2] = np.array([sequence.seed], np.uint64).view(np.int32)
            settings[2] = np.float32(sequence.sampling.temperature).view(np.int32)
        for sequence, index in scheduled.grown:
            stretches.append((self._first_block(sequence) + index, sequence.blocks[index : index + 1]))
        for sequence, tokens in guesses.items():
            assert sequence.slot is not None
            stretches.append((sequence.slot * self.width + len(sequence.tokens), tokens))
        if stretches:
            starts, lengths = np.array([(start, len(values)) for start, values in stretches]).T
            values = np.concatenate([np.array(values, np.int32) for _, values in stretches])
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


def ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The ranges of these starts and lengths, end to end."""
    offsets = (starts - lengths.cumsum() + lengths).repeat(lengths)
    return offsets + np.arange(len(offsets))


class Batch:
    """Its rows are those of `chunks`, with the chunks of one row first. The rows of `logits_indices` need logits."""

    def __init__(self, chunks: list[ScheduledChunk], tables: Tables) -> None:
        self.chunks, self._tables = sorted(chunks, key=lambda chunk: chunk.stop - chunk.start > 1), tables
        numbers = [
            (p.sequence.slot, p.start, p.stop, p.num_logits, p.num_tokens, p.sequence.shaped) for p in self.chunks
        ]
        slots, starts, stops, wanted, known, shaped = np.array(numbers, np.int64).T
        lengths = stops - starts
        self.runs = tuple(lengths[lengths > 1].tolist())
        self.slots, self.positions = slots.repeat(lengths), ranges(starts, lengths)
        self.logits_indices = ranges(lengths.cumsum() - wanted, wanted)
        self.owners = np.arange(len(chunks)).repeat(wanted)  # each pick's chunk
        self.draws = self.positions[self.logits_indices] >= known[self.owners] - 1  # the other picks score a prompt
        self.shaped: list[int] = shaped[self.owners].nonzero()[0].tolist()  # the picks whose logits are shaped

    def pack(self, rows: int) -> NDArray[np.int32]:
        tables, count, num_logits = self._tables, len(self.slots), len(self.logits_indices)
        packed, sources = tables.padding(rows), self.slots * tables.width + self.positions
        packed[:DRAWN_AT, :count] = self.slots, self.positions, sources
        packed[ROW, :num_logits], packed[DRAWN_AT, :num_logits] = (
            self.logits_indices,
            self.positions[self.logits_indices],
        )
        packed[SEED_LOW:, :num_logits] = tables.draw_settings[:, self.slots[self.logits_indices]]
        np.copyto(packed[TARGET, :num_logits], sources[self.logits_indices] + 1, where=self.draws)
        return packed
