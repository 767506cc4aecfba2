"""Records the training step as a CUDA graph for each of its forms, so that each later step is one launch."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker import hardware
from stoker.errors import StokerError
from stoker.kernels.backend import wants_triton
from stoker.model import ModelSpec
from stoker.model.checks import can_capture
from stoker.training.objective import Objective
from stoker.training.settings import RunSettings

_WIDEST_OVERLAPPED = 1024


def is_on_one_gpu(settings: RunSettings, device: torch.device) -> bool:
    """Return whether the whole step runs in Triton's kernels on one GPU, with no collective and no offload."""
    parallel = settings.parallel
    return device.type == "cuda" and wants_triton(device) and not (parallel.distributed or parallel.offload)


def can_record(settings: RunSettings, objective: Objective, device: torch.device) -> bool:
    if not (settings.train.cuda_graph and is_on_one_gpu(settings, device)):
        return False
    if not (objective.supports_cuda_graph and settings.optimizer.rule.supports_cuda_graph):
        return False
    return can_capture(settings.model, device)


def can_use_side_streams(spec: ModelSpec, objective: Objective) -> bool:
    """A wide model's kernels are too long to gain from sharing the GPU, and sharing holds more memory.

    A plug-in may use a weight twice, and its two gradients would then be added before a side stream has made them.
    """
    return spec.width <= _WIDEST_OVERLAPPED and not (spec.unverified or objective.reuses_weights)


class Call(NamedTuple):
    """Calls with the same `form` and the same shapes of `inputs` must launch the same kernels."""

    form: Hashable
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]  # in pinned host memory

    @property
    def key(self) -> Hashable:
        return self.form, tuple(tensor.shape for tensor in self.inputs)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # the buffers that the graph reads
    output: Tensor


class CudaGraph:
    """A function of tensors, recorded once in each form and then replayed.

    The recordings share one memory pool, since only one runs at a time. It keeps no reference to the function. That is
    a method of the graph's owner, and a cycle would keep the owner's GPU memory until the next garbage collection.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the pool lends a block again only to the same stream
        self._recordings: dict[Hashable, _Recording] = {}

    def run(self, call: Call) -> Tensor:
        """Replay the call's recording, or make one. The next call may reuse the result."""
        recording = self._recordings.get(call.key)
        if recording is None:
            return self.record([call])
        for buffer, tensor in zip(recording.inputs, call.inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        recording.graph.replay()
        return recording.output

    def record(self, calls: Sequence[Call]) -> Tensor:
        """Make the calls eagerly, which compiles their kernels, and return the last result. Then record them.

        Recording computes nothing. An eager call needs its memory beside the pool's, so they all come first, and
        earlier recordings stay only if there is room to spare.
        """
        if self._recordings and torch.cuda.mem_get_info(self._device)[0] < 2 * torch.cuda.memory_reserved(self._device):
            self.release()
        buffers = [[tensor.to(self._device) for tensor in call.inputs] for call in calls]
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # libraries make their workspaces for each stream, so warm up on this one
            results = [call.function(*inputs) for call, inputs in zip(calls, buffers, strict=True)]
        try:
            # Later forms tend to need more memory, and the others then fit in theirs.
            for call, inputs in zip(reversed(calls), reversed(buffers), strict=True):
                if call.key in self._recordings:  # dropping a graph would free the workspaces that the others use
                    continue
                pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
                graph = torch.cuda.CUDAGraph()
                with hardware.no_collection(), torch.cuda.graph(graph, pool=pool, stream=self._stream):
                    output = call.function(*inputs)
                self._recordings[call.key] = _Recording(graph, inputs, output)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0].rstrip(".")  # ending the capture fails too
            raise StokerError(
                f"The step cannot be recorded as a CUDA graph: {cause}. A plug-in's loss or layer must not wait for "
                "the GPU, as .item(), `if` on a tensor and a boolean index do. Change that, or set "
                "train.cuda_graph=false."
            ) from error
        return results[-1]

    def release(self) -> None:
        """Forget the recordings, and give their memory back."""
        torch.cuda.synchronize()
        self._recordings.clear()
        gc.collect()
        torch.cuda.empty_cache()
