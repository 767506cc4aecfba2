"""Page-locked host memory, which a GPU reads and writes at the full speed of its bus."""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from stoker.messages import log

_PORTABLE = 1  # cudaHostRegisterPortable: locked for every device, not only the current one


def pinned(size: int, dtype: torch.dtype) -> Tensor:
    """`size` uninitialised elements, locked until the last view of them is freed. Without CUDA, ordinary memory.

    PyTorch's own `pin_memory` rounds up to a power of two, and never gives the memory back.
    Wait for any `non_blocking` copy before dropping the tensor.
    """
    if not size or not torch.cuda.is_available():
        return torch.empty(size, dtype=dtype, device="cpu")
    # Whole pages of its own, because CUDA refuses to lock a page twice.
    length = size * dtype.itemsize
    padded = length + -length % mmap.PAGESIZE
    block = np.empty(padded + mmap.PAGESIZE, np.uint8)
    start = -block.ctypes.data % mmap.PAGESIZE
    pages = block[start : start + padded]
    address, device = int(pages.ctypes.data), torch.cuda.current_device()
    if code := int(torch.cuda.cudart().cudaHostRegister(address, padded, _PORTABLE)):
        with suppress(RuntimeError):  # the next kernel launch reports the error again, and that clears it
            torch.ones(1, device="cuda")
        log.warning("Cannot lock %.3g GB of memory (CUDA error %d), so copies will be slower.", length / 1e9, code)
    else:
        # The tensor's storage owns `pages`, and the finalizer keeps `block` allocated until it has run.
        weakref.finalize(pages, _unlock, address, device, block).atexit = False
    return torch.from_numpy(pages)[:length].view(dtype)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A small tensor on `device`. From ordinary memory, the copy would wait for all the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _unlock(address: int, device: int, _block: object) -> None:
    with torch.cuda.device(device):  # this may run on any thread, and a new thread starts on device 0
        torch.cuda.cudart().cudaHostUnregister(address)
