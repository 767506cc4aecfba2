"""Records the training step as a CUDA graph, so that each later step is one launch."""

import gc
from collections.abc import Callable, Sequence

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


class CudaGraph:
    """A function of tensors, recorded at its first call and replayed at the later ones.

    It keeps no reference to the function. That is a method of the graph's owner, and a cycle would keep the owner's GPU
    memory until the next garbage collection.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []  # the buffers that the graph reads
        self._output = torch.empty(0)

    def run(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """`inputs` are in pinned host memory, and other shapes are recorded anew. The next call reuses the result."""
        if self._graph is None or [tensor.shape for tensor in inputs] != [buffer.shape for buffer in self._inputs]:
            return self._record(function, inputs)
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._output

    def _record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Run eagerly, which compiles the kernels and gives this call's result. Then record, which computes nothing."""
        if self._graph is not None:
            self.release()
        self._inputs = [tensor.to(self._device) for tensor in inputs]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries make their workspaces for each stream, so warm up on this one
            result = function(*self._inputs)
        graph = torch.cuda.CUDAGraph()
        try:
            with hardware.no_collection(), torch.cuda.graph(graph, stream=stream):
                self._output = function(*self._inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0].rstrip(".")  # ending the capture fails too
            raise StokerError(
                f"The step cannot be recorded as a CUDA graph: {cause}. A plug-in's loss or layer must not wait for "
                "the GPU, as .item(), `if` on a tensor and a boolean index do. Change that, or set "
                "train.cuda_graph=false."
            ) from error
        self._graph = graph
        return result

    def release(self) -> None:
        """Forget the recording, and give its memory back."""
        torch.cuda.synchronize()
        self._graph = None
        self._output = torch.empty(0)
        gc.collect()
        torch.cuda.empty_cache()
