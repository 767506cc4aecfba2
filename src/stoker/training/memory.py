"""Whether a rank's share of a model fits, and how many sequences fit beside it, by the planner's model."""

from typing import NamedTuple

import torch

from stoker import hardware
from stoker.checkpoint.headroom import available_memory
from stoker.cost_model import memory as memory_model
from stoker.cost_model.layouts import MOST_TOKENS_ELSEWHERE
from stoker.cost_model.workload import Workload
from stoker.errors import StokerError
from stoker.kernels.backend import wants_triton
from stoker.messages import count
from stoker.model import ModelSpec, parameter_count, trained_count, trained_table
from stoker.optim import OptimizerSettings, moment_bytes
from stoker.parallel import ParallelSettings
from stoker.training.settings import RunSettings
from stoker.training.sizing import workload


class StateBytes(NamedTuple):
    device: float
    host: float  # with offload


def state_bytes(
    spec: ModelSpec, optimizer: OptimizerSettings, parallel: ParallelSettings, itemsize: int = 2
) -> StateBytes:
    """On the fullest rank, whatever its batch."""
    work = Workload(spec, optimizer, parallel, parallel.data, 1, itemsize=itemsize)
    device, host = memory_model.state(work)
    return StateBytes(sum(device) + memory_model.fresh_gradients(work), host)


def require_room(settings: RunSettings, device: torch.device, dtype: torch.dtype, neighbours: int = 1) -> float:
    """The device's bytes that the state leaves. `neighbours` ranks share this machine. Raises if it does not fit."""
    state = state_bytes(settings.model, settings.optimizer, settings.parallel, dtype.itemsize)
    memory, model = hardware.memory_bytes(device), f"Training {count(parameter_count(settings.model))} parameters"
    memory //= neighbours if device.type == "cpu" else 1
    if state.device > memory:
        offload = "" if device.type == "cpu" or state.host else ", --set parallel.offload=true"
        if (adapter := settings.model.adapter) or settings.base.model:
            offload = (", --set adapter.kind=qlora" if adapter.kind != "qlora" else "") + ("" if adapter else offload)
        raise StokerError(
            f"{model} needs {state.device / 2**30:.0f} GiB for the weights and the optimizer alone, "
            f"and {hardware.describe(device)} has {memory / 2**30:.0f} GiB. "
            f"Choose a smaller model{offload}, or more --devices with --set parallel.zero=3."
        )
    if state.host and state.host * neighbours > (free := available_memory()):
        raise StokerError(
            f"{model} with parallel.offload needs {state.host * neighbours / 2**30:.0f} GiB of this machine's "
            f"memory, and {free / 2**30:.0f} GiB is available. Choose a smaller model, or more machines."
        )
    return memory - state.device


def micro_batch_size(settings: RunSettings, device: torch.device, dtype: torch.dtype, room: float) -> int:
    """The user's choice, or equal parts of a rank's batch that should fit in `room` bytes."""
    parallel, rows = settings.parallel, settings.train.batch_size // settings.parallel.data
    if settings.train.micro_batch_size:
        return min(settings.train.micro_batch_size, rows)
    room *= (0.6 if parallel.distributed else 0.75) if device.type == "cuda" else 0.25  # ranks cannot try again
    work = workload(settings, dtype.itemsize, wants_triton(device))
    fitting = min(int(room / (settings.context * sum(memory_model.token_bytes(work)))), work.micro_batch_size)
    if device.type != "cuda":
        fitting = min(fitting, MOST_TOKENS_ELSEWHERE // settings.context)
    parts = -(-rows // max(1, fitting))
    return -(-rows // parts)


def checkpoint_bytes(settings: RunSettings) -> int:
    """Without frozen weights, which all checkpoints share."""
    return 4 * trained_count(settings.model) + moment_bytes(trained_table(settings.model), settings.optimizer)
