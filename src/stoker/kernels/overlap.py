"""Work that nothing waits for, such as a weight's gradient, on streams beside the main one.

A small model's kernels last microseconds, and the GPU is half empty as each begins and ends. Work on another
stream fills those gaps. Results are the same, bit for bit.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from typing import Any, Self, TypeVar

import torch

Result = TypeVar("Result")

_STREAMS = 8  # about as many as the optimizer has groups, each of which is a chain of short kernels
_IN_FLIGHT = 8  # the most calls whose arguments are kept alive


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_STREAMS)]


class SideStreams:
    """Nothing may read what `run` returns before the block ends. Off CUDA, `run` just does the work."""

    def __init__(self, device: torch.device, count: int = _STREAMS) -> None:
        self._next = cycle(_streams(device)[:count]) if device.type == "cuda" else None
        self._pending: deque[tuple[torch.cuda.Event, Any]] = deque()  # holding arguments keeps their memory

    def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._next is None:
            return work(*arguments)
        stream = next(self._next)
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        self.join(leaving=_IN_FLIGHT - 1)
        try:
            with torch.cuda.stream(stream):
                return work(*arguments)
        finally:  # after a failure too, because a graph's recording cannot end with a stream not joined
            self._pending.append((stream.record_event(), arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.join()

    def join(self, leaving: int = 0) -> None:
        """Makes the current stream wait for all but the last `leaving` calls."""
        while len(self._pending) > leaving:
            done = self._pending[0][0]
            torch.cuda.current_stream(done.device).wait_event(done)
            self._pending.popleft()


_active: SideStreams | None = None  # a global, because autograd runs the backward pass on a thread of its own


@contextmanager
def overlapping(device: torch.device) -> Iterator[None]:
    """Let `aside` leave the main stream. Nothing may read its results before this block ends.

    Around a backward pass, that means that no linear layer or norm may be used twice or have a gradient hook.
    """
    global _active
    try:
        with SideStreams(device) as _active:
            yield
    finally:
        _active = None


def on_side_stream(work: Callable[..., Result], *arguments: Any) -> Result:
    """`work(*arguments)`, on another stream inside `overlapping`."""
    return work(*arguments) if _active is None else _active.run(work, *arguments)
