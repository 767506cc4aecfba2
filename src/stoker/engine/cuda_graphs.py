"""A model's step as CUDA graphs, one for each size of batch. Launching its kernels from Python takes about 15 ms."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker import hardware
from stoker.engine.batch import Batch
from stoker.kernels.paged import tile_runs

# In these graphs each row reads its own keys, which suits decoding, and prompts whose rows read few keys in all.
_ROWWISE = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_ROWWISE_KEYS = 2**14
# In these the rows of a prompt read their keys together, in tiles. A larger step hides its own launches.
_TILED = (64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_TILED_LOGITS = 256

# From a packed batch, its rows, its rows of logits, its runs and their tiles, to the logits and the drawn tokens.
Compute = Callable[[Tensor, int, int, tuple[int, ...], dict[int, Tensor]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Graph:
    graph: torch.cuda.CUDAGraph
    packed: Tensor
    tiles: dict[int, Tensor]  # as in `Pages`, but of all rows, and filled up with empty tiles
    logits: Tensor
    drawn: Tensor

    def load(self, batch: Batch) -> None:
        _send(batch.pack(self.packed.shape[1]), self.packed)
        for size, table in self.tiles.items():
            tiles = tile_runs(0, (chunk.stop - chunk.start for chunk in batch.chunks), size)
            padded = np.zeros(table.shape, np.int32)
            padded[: len(tiles)] = tiles
            _send(padded, table)

    def replay(self, num_logits: int) -> tuple[Tensor, Tensor]:
        self.graph.replay()
        return self.logits[:num_logits], self.drawn[:num_logits]


class Graphs:
    """Inside a graph, only the device knows which rows belong to one sequence. Stoker's kernels find that out there.

    A plug-in's plain PyTorch cannot, so its graphs are `decode_only`: each of their rows is another sequence's.
    """

    def __init__(self, decode_only: bool) -> None:
        self._decode_only = decode_only
        self._rowwise: list[Graph] = []
        self._tiled: list[Graph] = []

    def capture(
        self, compute: Compute, padding: Callable[[int], Tensor], most_logits: int, most_rows: int, tile_rows: set[int]
    ) -> None:
        """They share their memory, so the largest comes first."""
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

        def captured(rows: int, num_logits: int, tiled: bool) -> Graph:
            graph, packed = torch.cuda.CUDAGraph(), padding(rows)
            tables = {size: packed.new_zeros(rows // size + num_logits + 1, 2) for size in tile_rows if tiled}
            arguments = packed, rows, num_logits, (rows,) if tiled else (), tables
            compute(*arguments)  # cuBLAS sets itself up for the shape
            stream.synchronize()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                return Graph(graph, packed, tables, *compute(*arguments))
            finally:
                graph.capture_end()

        stream.wait_stream(torch.cuda.current_stream())
        with hardware.no_collection(), torch.cuda.stream(stream):
            for rows in () if self._decode_only else _up_to(_TILED, most_rows):
                num_logits = min(rows, most_logits, _TILED_LOGITS)
                self._tiled.insert(0, captured(rows, num_logits, tiled=True))
            for rows in _up_to(_ROWWISE, most_logits):
                self._rowwise.insert(0, captured(rows, rows, tiled=False))
        torch.cuda.current_stream().wait_stream(stream)

    def fitting(self, batch: Batch) -> Graph | None:
        """The smallest that holds the batch. A tiled one has a spare tile for one chunk more than it has logits."""
        if self._decode_only and batch.runs:
            return None
        rows, num_logits = len(batch.slots), len(batch.logits_indices)
        few_keys = num_logits == rows or batch.positions[rows - sum(batch.runs) :].sum() <= _ROWWISE_KEYS
        if few_keys and (size := bisect_left(_ROWWISE, rows)) < len(self._rowwise):
            return self._rowwise[size]
        if (size := bisect_left(_TILED, rows)) < len(self._tiled):
            graph = self._tiled[size]
            return graph if max(num_logits, len(batch.chunks) - 1) <= len(graph.drawn) else None
        return None


def _up_to(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """From the first size that holds `most`, downwards."""
    return sizes[: bisect_left(sizes, most) + 1][::-1]


def _send(values: np.ndarray, to: Tensor) -> None:
    to.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
