"""Sizes a run by the cost model: whether it fits in memory, its micro-batch, and the tokens that a time buys."""

import math
from typing import NamedTuple

import torch

from stoker import hardware
from stoker.cost_model import memory, step_time
from stoker.cost_model.layouts import MOST_TOKENS, MOST_TOKENS_ELSEWHERE
from stoker.cost_model.workload import Workload
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.hardware.host_memory import available_memory
from stoker.kernels.backend import wants_triton
from stoker.messages import count
from stoker.model import ModelSpec, parameter_count
from stoker.optim import OptimizerSettings
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext
from stoker.training.objective import Objective
from stoker.training.sampled_softmax import logits_share
from stoker.training.settings import RunSettings

_CAUTION = 0.75  # the share of the predicted speed that a model is sized for


def workload(
    settings: RunSettings,
    itemsize: int = 2,
    fused: bool = True,
    spec: ModelSpec | None = None,
    card: Card | None = None,
) -> Workload:
    """Describe a run to the cost model. Unless the user has chosen the micro-batch, it is the largest of any use."""
    spec = spec or settings.trained_spec
    train = settings.train
    rows = train.batch_size // settings.parallel.data
    useful = MOST_TOKENS // spec.context
    if settings.parallel.pipeline > 1:  # four micro-batches for each stage keep the bubble under a fifth
        useful = min(useful, rows // (4 * settings.parallel.pipeline))
    micro = min(rows, train.micro_batch_size or max(1, useful))
    fp8 = train.precision == "fp8"
    share = logits_share(settings, spec) if train.sampled_softmax else 1.0
    is_hopper = card is not None and card.name.startswith("NVIDIA H")
    hopper_bf16 = is_hopper and itemsize == 2 and train.precision in ("auto", "bf16")
    return Workload(
        spec,
        settings.optimizer,
        settings.parallel,
        train.batch_size,
        micro,
        train.recompute,
        itemsize,
        fp8,
        fused,
        share,
        hopper_bf16,
    )


def tokens_in(seconds: float, settings: RunSettings, spec: ModelSpec, card: Card) -> float:
    """Return the tokens that a time budget can be trusted to buy for the model `spec`."""
    return seconds * _CAUTION * step_time.tokens_per_second(workload(settings, spec=spec), card)


class StateBytes(NamedTuple):
    device: float
    host: float  # with offload


def state_bytes(
    spec: ModelSpec, optimizer: OptimizerSettings, parallel: ParallelSettings, itemsize: int = 2
) -> StateBytes:
    """Return the bytes of the weights, gradients and optimizer state on the fullest rank, whatever its batch."""
    work = Workload(spec, optimizer, parallel, parallel.data, 1, itemsize=itemsize)
    device, host = memory.state(work)
    return StateBytes(sum(device) + memory.fresh_gradients(work), host)


def micro_batch_size(
    settings: RunSettings, objective: Objective, device: torch.device, dtype: torch.dtype, dist: DistContext
) -> int:
    """Return the user's choice, or equal parts of a rank's batch that should fit on every rank.

    A model whose state alone does not fit is refused.
    """
    free = _memory_beside_state(settings, device, dtype, dist.local_size) - objective.held_bytes
    rows = settings.train.batch_size // settings.parallel.data
    if settings.train.micro_batch_size:
        return min(settings.train.micro_batch_size, rows)
    if device.type == "cuda":
        free *= 0.6 if settings.parallel.distributed else 0.75  # ranks cannot try again after running out
    else:
        free *= 0.25
    work = workload(settings, dtype.itemsize, wants_triton(device))
    sequence_bytes = settings.context * (sum(memory.token_bytes(work)) + objective.token_bytes)
    fitting = min(int(free / sequence_bytes), work.micro_batch_size)
    if device.type != "cuda":
        fitting = min(fitting, MOST_TOKENS_ELSEWHERE // settings.context)
    parts = math.ceil(rows / max(1, fitting))
    return int(min(dist.gather([math.ceil(rows / parts)]))[0])


def _memory_beside_state(settings: RunSettings, device: torch.device, dtype: torch.dtype, local_ranks: int) -> float:
    state = state_bytes(settings.model, settings.optimizer, settings.parallel, dtype.itemsize)
    total = hardware.memory_bytes(device)
    if device.type == "cpu":
        total //= local_ranks
    training = f"Training {count(parameter_count(settings.model))} parameters"
    if state.device > total:
        adapter = settings.model.adapter
        remedies = ["Choose a smaller model"]
        if (adapter or settings.base.model) and adapter.kind != "qlora":
            remedies.append("--set adapter.kind=qlora")
        if not (adapter or device.type == "cpu" or state.host):
            remedies.append("--set parallel.offload=true")
        raise StokerError(
            f"{training} needs {state.device / 2**30:.0f} GiB for the weights and the optimizer alone, "
            f"and {hardware.describe(device)} has {total / 2**30:.0f} GiB. "
            f"{', '.join(remedies)}, or more --devices with --set parallel.zero=3."
        )
    if state.host:
        needed = state.host * local_ranks
        available = available_memory()
        if needed > available:
            raise StokerError(
                f"{training} with parallel.offload needs {needed / 2**30:.0f} GiB of this machine's memory, and "
                f"{available / 2**30:.0f} GiB is available. Choose a smaller model, or more machines."
            )
    return total - state.device
