"""Timing on a GPU, and the card's roofline."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]

_REPEATS, _ROUNDS = 4, 9
_SIDE = 8192  # of the roofline's matrices


@dataclass(frozen=True)
class Result:
    """The time that one implementation took for one case."""

    case: str
    by: str  # the implementation
    milliseconds: float
    flops: float  # the least arithmetic and memory traffic that the case needs, whoever does it
    bytes: float
    memory_gib: float | None = None
    tokens_per_second: float | None = None
    fp8: bool = False
    waits_for_gpu: bool = False  # so its time is the sum of its kernels' and not a graph's


@dataclass(frozen=True)
class Roofline:
    """The best rates that the card reached."""

    flops: float  # each second, in a large bf16 matmul
    bytes: float  # read and written each second, in a large copy
    fp8_flops: float | None = None

    def share(self, result: Result) -> float:
        """The time that the card's limits allow, over the time that it took."""
        flops = self.fp8_flops if result.fp8 and self.fp8_flops else self.flops
        return max(result.flops / flops, result.bytes / self.bytes) / (result.milliseconds / 1000)

    def __str__(self) -> str:
        fp8 = f" ({self.fp8_flops / 1e12:.0f} in FP8)" if self.fp8_flops else ""
        return f"matmul {self.flops / 1e12:.0f} TFLOP/s{fp8}, copy {self.bytes / 1e12:.2f} TB/s"


class Timing(NamedTuple):
    milliseconds: float
    memory_gib: float  # the peak above what was allocated before the call
    waits_for_gpu: bool


def measure(work: Work) -> Timing:
    """The GPU's time for `work`, without Python's overhead."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # compiles, and allocates what lasts from call to call
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        memory = (torch.cuda.max_memory_allocated() - before) / 2**30
        if _waits_for_gpu(work):
            return Timing(_kernel_milliseconds(work), memory, True)
    return Timing(_graph_milliseconds(work, stream), memory, False)


def _waits_for_gpu(work: Work) -> bool:
    """Such work cannot be recorded in a graph, and a failed recording would spoil the later ones."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return False


def _graph_milliseconds(work: Work, stream: torch.cuda.Stream) -> float:
    graph = torch.cuda.CUDAGraph()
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


def _kernel_milliseconds(work: Work) -> float:
    """Leaves out the gaps in which the GPU waits for Python, as a graph does."""
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA]) as recording:
            for _ in range(_ROUNDS):
                work()
            torch.cuda.synchronize()
        microseconds = sum(event.self_device_time_total for event in recording.key_averages())
    if not microseconds:
        raise RuntimeError("PyTorch's profiler saw no kernels")
    return microseconds / _ROUNDS / 1000


def measure_roofline(fp8: bool = False) -> Roofline:
    """Measures the current GPU's rates, and with `fp8` its rate in FP8 too."""

    def rate(amount: float, work: Work) -> float:
        return amount / measure(work).milliseconds * 1000

    matrix = torch.randn(_SIDE, _SIDE, device="cuda", dtype=torch.bfloat16)
    source, target = torch.randn(2, 2**28, device="cuda")
    matmul = rate(2 * _SIDE**3, lambda: matrix @ matrix.T)
    copy = rate(2 * source.nbytes, lambda: torch.neg(source, out=target))  # `copy_` would use the slower copy engine
    return Roofline(matmul, copy, rate(2 * _SIDE**3, fp8_matmul(matrix)) if fp8 else None)


def fp8_matmul(matrix: torch.Tensor) -> Work:
    rounded, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=matrix.device)
    return lambda: torch._scaled_mm(rounded, rounded.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
