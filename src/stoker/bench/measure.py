"""Timing on a GPU, and the card's roofline."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

Work = Callable[[], object]

_REPEATS, _ROUNDS = 4, 9


@dataclass(frozen=True)
class Result:
    case: str
    by: str  # the implementation
    milliseconds: float
    flops: float  # the least arithmetic and memory traffic that the case needs, whoever does it
    bytes: float
    memory_gib: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Roofline:
    flops: float  # each second, in a large bf16 matmul
    bytes: float  # read and written each second, in a large copy

    def share(self, result: Result) -> float:
        """The time that the card's limits allow, over the time that it took."""
        return max(result.flops / self.flops, result.bytes / self.bytes) / (result.milliseconds / 1000)


def milliseconds(work: Work) -> float:
    """The median time of `work`, replayed from a CUDA graph so that Python's overhead is left out."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        work()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_REPEATS):
            work()
    timings = []
    for _ in range(_ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / _REPEATS)
    return statistics.median(timings)


def measure_roofline() -> Roofline:
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = torch.randn(2, 2**28, device="cuda")
    matmul = milliseconds(lambda: matrix @ matrix.T)
    copy = milliseconds(lambda: torch.neg(source, out=target))  # in a graph, `copy_` would use the slower copy engine
    return Roofline(2 * 8192**3 / matmul * 1000, 2 * source.nbytes / copy * 1000)
