"""Whether a model fits, and how many sequences fit beside it."""

import torch

from stoker import hardware
from stoker.errors import StokerError
from stoker.kernels.backend import wants_triton
from stoker.messages import count
from stoker.model import ModelSpec, parameter_count, parameter_table
from stoker.optim import OptimizerSettings, state_bytes
from stoker.training.settings import RunSettings


def minimum_bytes(spec: ModelSpec, optimizer: OptimizerSettings) -> int:
    return state_bytes(parameter_table(spec), optimizer)


def _sequence_bytes(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> int:
    """What the backward pass keeps for one sequence. The references keep more, and all the logits."""
    layer = 4 * spec.width + 2 * sum(spec.qkv_widths) + sum(spec.up_widths) + spec.hidden
    if wants_triton(device):
        return spec.context * (spec.layers + 1) * layer * dtype.itemsize
    scores = 3 * spec.heads * spec.context if spec.dropout else 0
    return spec.context * (spec.layers * (2 * layer + scores) + 4 * spec.vocab_size) * 4


def micro_batch_size(settings: RunSettings, device: torch.device, dtype: torch.dtype) -> int:
    """The user's choice, or equal parts of the batch that should fit. Raises if the weights cannot."""
    spec, batch_size = settings.model, settings.train.batch_size
    memory, state = hardware.memory_bytes(device), minimum_bytes(spec, settings.optimizer)
    if state > memory:
        raise StokerError(
            f"Training {count(parameter_count(spec))} parameters needs {state / 2**30:.0f} GiB for the weights "
            f"and the optimizer alone, and {hardware.describe(device)} has {memory / 2**30:.0f} GiB. "
            "Choose a smaller model."
        )
    if settings.train.micro_batch_size:
        return min(settings.train.micro_batch_size, batch_size)
    room = (memory - state) * (0.75 if device.type == "cuda" else 0.25)
    most_tokens = 2**16 if device.type == "cuda" else 2**13  # more is no faster
    fitting = max(1, min(int(room / _sequence_bytes(spec, device, dtype)), most_tokens // spec.context))
    parts = -(-batch_size // fitting)
    return -(-batch_size // parts)
