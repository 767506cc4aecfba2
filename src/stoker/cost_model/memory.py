"""The memory of a rank: its state, what the backward pass keeps, and the buffers on top at the worst moment."""

from typing import NamedTuple

from stoker.cost_model import sublayers
from stoker.cost_model.workload import Workload
from stoker.kernels.activation import is_recomputed
from stoker.model.adapters.token_rows import padded_count

_LOGITS = 2**29  # in a chunk of the fused loss
_WORKSPACES = 0.2 * 2**30  # of cuBLAS, on each stream


class Memory(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0.0
    buffers: float = 0.0


def zero_state(
    parameters: float, shards: int, stage: int, weight: float = 2, gradient: float = 4, optimizer: float = 12
) -> Memory:
    """ZeRO's stages shard the optimizer, then the gradients, then the weights (Rajbhandari et al. 2020).

    The last three arguments are bytes for each parameter. The paper's gradients take 2, and Stoker's 4.
    """
    parts = ((weight, 3), (gradient, 2), (optimizer, 1))
    return Memory(*(size * parameters / (shards if stage >= first else 1) for size, first in parts))


def state(work: Workload) -> tuple[Memory, float]:
    """What lasts from step to step, on the device and with offload on the host."""
    held, parallel, itemsize = work.held, work.parallel, work.itemsize
    stage, shard = parallel.stage, held.trained / parallel.shards
    sizes = (itemsize, 4, 4 + held.moment_bytes)
    together = zero_state(held.trained - work.apart, parallel.shards, stage, *sizes)
    whole = Memory(*map(sum, zip(together, zero_state(work.apart, parallel.shards, 3, *sizes), strict=True)))
    weights = whole.weights + (itemsize * held.frozen + held.packed_bytes) / (parallel.shards if stage == 3 else 1)
    if parallel.offload:
        waiting = whole.gradients - 4 * shard if stage == 1 else 0  # the other ranks' shards
        return Memory(weights + itemsize * shard * (stage in (1, 2)), waiting, 0), 4 * shard + whole.optimizer
    shared = itemsize == 4 and stage in (0, 3)  # the model then reads the fp32 weights themselves
    return Memory(weights, whole.gradients, whole.optimizer - 4 * shard * shared), 0


def fresh_gradients(work: Workload) -> float:
    """One device takes all gradients from the backward pass at once. Ranks and offload take them one by one."""
    return 0 if work.parallel.distributed or work.parallel.offload else work.itemsize * work.held.trained


def _kept_by_a_layer(work: Workload, mixer_kind: str, feed_forward: str) -> tuple[float, float]:
    """For each token: in all, and inside the feed-forward."""
    spec, tensor, itemsize = work.spec, work.parallel.tensor, work.itemsize
    operand = 1 if work.fp8 else itemsize  # a matmul keeps its input as it multiplied it
    activated = 0 if work.fused and is_recomputed(spec.width) else operand * spec.hidden
    inside = (itemsize * sum(spec.up_widths) + activated) / tensor
    mixer = itemsize * sum(spec.qkv_widths) * (1 + spec.qk_norm) + (itemsize + work.fp8) * spec.qkv_widths[0]
    mixer += 4 * spec.heads
    if mixer_kind != "attention":
        mixer = itemsize * sublayers.kept_by_mixer(spec, mixer_kind)
    if feed_forward != "dense":
        inside = 0 if feed_forward == "none" else itemsize * sublayers.kept_by_feed_forward(spec, feed_forward)
    if feed_forward == "experts" and work.parallel.divides_experts:  # the results are kept where they return to as well
        inside += itemsize * spec.experts.active * spec.width
    norms = 1 if feed_forward == "none" else 2
    sums, normalised = norms * itemsize * spec.width, norms * operand * spec.width
    return normalised + (sums + mixer) / tensor + inside, inside


def token_bytes(work: Workload) -> tuple[float, float]:
    """For each token of a micro-batch: what the backward pass keeps, and what it needs beside that in one layer."""
    spec, parallel, itemsize = work.spec, work.parallel, work.itemsize
    kinds = [(share, *_kept_by_a_layer(work, *pair)) for pair, share in sublayers.layer_shares(spec).items()]
    layer, inside = (sum(kind[0] * kind[part] for kind in kinds) for part in (1, 2))
    stream = itemsize * spec.width / parallel.tensor
    kept, again = {"none": (layer, 0.0), "selective": (layer - inside, inside), "full": (stream, layer)}[work.recompute]
    in_flight = float(min(work.micro_batches, parallel.pipeline))
    if parallel.pipeline > 1 and parallel.schedule == "gpipe":
        in_flight = work.micro_batches
    elif work.chunks > 1:  # Korthikanti et al. 2022
        in_flight = min(work.micro_batches, parallel.pipeline + (parallel.pipeline - 1) / work.chunks)
    kept *= in_flight * spec.layers / parallel.pipeline
    gradients = itemsize * (sum(spec.up_widths) + 2 * spec.hidden) / parallel.tensor
    if spec.novelty:  # those of the larger sublayer
        gradients = max(max(whole - part, part) for _, whole, part in kinds)
    working = again + gradients + 2 * stream
    if work.fused:
        return kept, working
    # The references keep about twice as much, in fp32, and all the logits.
    scores = 3 * spec.heads * spec.context * spec.layers if spec.dropout else 0
    return 8 / itemsize * kept + 4 * scores / parallel.tensor, 8 / itemsize * working + 16 * work.head / spec.width


def _in_transit(work: Workload) -> float:
    """Gathered weights, and gradients on their way to another rank or the host."""
    block, parallel = work.gathered_block, work.parallel
    if parallel.stage == 3:
        return 2 * work.itemsize * work.head + (3 * work.itemsize + 4) * block
    return 4 * (work.head + 2 * block) if parallel.stage or parallel.offload else 0


def peak(work: Workload) -> Memory:
    """The tensors that are alive at the worst moment of a step."""
    spec, held, itemsize, lasting = work.spec, work.held, work.itemsize, state(work)[0]
    tokens = work.micro_batch_size * spec.context
    kept, working = (tokens * each for each in token_bytes(work))
    kept += work.fp8 * held.matrices * (work.recompute != "full")  # each weight's cast
    logits = tokens * work.head / spec.width
    logits /= -(-logits // _LOGITS)
    padded = itemsize * work.head * (spec.vocab_size % 64 > 0)
    loss = itemsize * (logits + 3 * tokens * spec.width) + 4 * work.head + padded
    if spec.adapter.tokens:  # the loss reads a copy of the head that has further columns for them
        loss += itemsize * work.head * (1 + padded_count(len(spec.adapter.tokens)) / spec.width)
    gathered = itemsize * (work.head + 2 * work.gathered_block) * (work.parallel.stage == 3)
    by_matrix = work.optimizer.kind in ("muon", "shampoo") and not work.parallel.offload
    moments = [
        (kept, loss + gathered),
        (kept, working + itemsize * work.head * (not work.parallel.distributed) + _in_transit(work)),
        (kept / spec.layers, working + fresh_gradients(work) + itemsize * work.head + _in_transit(work)),
        (0, 5 * held.matrices / work.parallel.shards * by_matrix),  # the iteration holds a few copies of a group
    ]
    activations, buffers = max(moments, key=sum)
    return lasting._replace(activations=activations, buffers=buffers + _WORKSPACES * work.fused)


def usable(memory: float) -> float:
    """What a plan may fill. The rest is for the driver, the libraries and the allocator's gaps."""
    return 0.9 * memory - 2**30
