"""The memory of a rank: its state, what the backward pass keeps, and the buffers on top at the worst moment."""

import math
from typing import NamedTuple

from stoker.cost_model.workload import LayerCosts, Workload
from stoker.model.adapters.layers import padded_count

_LOGITS = 2**29  # in a chunk of the fused loss
_WORKSPACES = 0.2 * 2**30  # of cuBLAS, on each stream
_SIDE_WORKSPACES = 0.2 * 2**30  # and beyond those, for a model that is narrow enough to use side streams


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

    def held(sharded_from: int) -> float:
        return parameters / shards if stage >= sharded_from else parameters

    return Memory(weight * held(3), gradient * held(2), optimizer * held(1))


def state(work: Workload) -> tuple[Memory, float]:
    """What lasts from step to step, on the device and with offload on the host."""
    held, parallel, itemsize = work.held, work.parallel, work.itemsize
    stage, shard = parallel.stage, held.trained / parallel.shards
    if stage == 1 and work.micro_batches == 1:  # no gradient has to wait for a later one
        stage = 2
    sizes = (itemsize, 4, 4 + held.moment_bytes)
    shared = zero_state(held.trained - work.expert_parameters, parallel.shards, stage, *sizes)
    experts = zero_state(work.expert_parameters, parallel.shards, 3, *sizes)
    frozen = (itemsize * held.frozen + held.packed_bytes) / (parallel.shards if stage == 3 else 1)
    weights = shared.weights + experts.weights + frozen
    gradients, optimizer = shared.gradients + experts.gradients, shared.optimizer + experts.optimizer
    # Beside the optimizer's shard of the gradients, FSDP sums whole ones in stage 1, and a shard for the replicas.
    if stage == 1 or (parallel.data > parallel.shards and work.micro_batches > 1):
        gradients += 4 * (held.trained - work.expert_parameters) / parallel.shards
    if parallel.offload:
        if stage in (1, 2):
            weights += itemsize * shard
        return Memory(weights, gradients - 4 * shard if stage == 1 else 0, 0), 4 * shard + optimizer
    if itemsize == 4 and (stage == 3 or (stage == 0 and parallel.data == 1)):  # the model reads the fp32 weights
        optimizer -= 4 * shard
    return Memory(weights, gradients, optimizer), 0


def fresh_gradients(work: Workload) -> float:
    """One device takes all gradients from the backward pass at once. Ranks and offload take them one by one."""
    return 0 if work.parallel.distributed or work.parallel.offload else work.itemsize * work.held.trained


class _Saved(NamedTuple):
    """The bytes that a layer keeps of each token for the backward pass."""

    total: float
    feed_forward: float  # the part of them that is inside its feed-forward


def _saved_by(layer: LayerCosts, work: Workload) -> _Saved:
    width, tensor, itemsize = work.spec.width, work.parallel.tensor, work.itemsize
    inside = 0.0
    if layer.feed_forward:
        inside = layer.feed_forward.costs.saved_bytes / tensor
        if work.parallel.divides_experts:  # the experts' results are kept where they return to as well
            inside += itemsize * layer.feed_forward.costs.routed_elements
    norms = len(layer.sublayers)
    sums = norms * itemsize * width
    normalised = norms * width * (1 if work.fp8 else itemsize)  # a matmul keeps its input as it multiplied it
    return _Saved(normalised + (sums + layer.mixer.costs.saved_bytes) / tensor + inside, inside)


def _micro_batches_in_flight(work: Workload) -> float:
    pipeline = work.parallel.pipeline
    if pipeline > 1 and work.parallel.schedule == "gpipe":
        return work.micro_batches
    if work.chunks > 1:  # Korthikanti et al. 2022
        return min(work.micro_batches, pipeline + (pipeline - 1) / work.chunks)
    return min(work.micro_batches, pipeline)


def token_bytes(work: Workload) -> tuple[float, float]:
    """For each token of a micro-batch: what the backward pass keeps, and what it needs beside that in one layer."""
    spec, parallel, itemsize, layers = work.spec, work.parallel, work.itemsize, work.layers
    saved = [_saved_by(layer, work) for layer in layers]
    mean_total = sum(layer.share * each.total for layer, each in zip(layers, saved, strict=True))
    mean_inside = sum(layer.share * each.feed_forward for layer, each in zip(layers, saved, strict=True))
    residual = itemsize * spec.width / parallel.tensor
    if work.recompute == "full":
        kept, recomputed = residual, mean_total
    elif work.recompute == "selective":
        kept, recomputed = mean_total - mean_inside, mean_inside
    else:
        kept, recomputed = mean_total, 0.0
    kept *= _micro_batches_in_flight(work) * spec.layers / parallel.pipeline

    if work.calibrated:
        gradients = max(each.costs.gradient_bytes for layer in layers for each in layer.sublayers) / parallel.tensor
    else:  # as many as the largest sublayer keeps
        gradients = max(max(each.total - each.feed_forward, each.feed_forward) for each in saved)
    working = recomputed + gradients + 2 * residual
    if work.fused:
        return kept, working
    # The references keep about twice as much, in fp32, and all the logits. With dropout, they keep attention's scores.
    heads = spec.layers * sum(layer.share * layer.spec.heads for layer in layers)
    scores = 3 * heads * spec.context if layers[0].spec.attention_dropout else 0
    return 8 / itemsize * kept + 4 * scores / parallel.tensor, 8 / itemsize * working + 16 * work.head / spec.width


def _in_transit(work: Workload) -> float:
    """Gathered weights, and gradients on their way to another rank or the host."""
    block, parallel = work.gathered_block, work.parallel
    if parallel.stage == 3:
        return 2 * work.itemsize * work.head + (3 * work.itemsize + 4) * block
    if parallel.uses_fsdp:  # the head's gradient waits for the end of the backward pass
        return (work.itemsize + 4) * work.head + (work.itemsize + 8) * block
    return 4 * (work.head + 2 * block) if parallel.offload else 0


def _loss_bytes(work: Workload, tokens: int) -> float:
    spec, itemsize = work.spec, work.itemsize
    logits = tokens * work.head / spec.width
    logits /= math.ceil(logits / _LOGITS)
    size = itemsize * (logits + 3 * tokens * spec.width) + 4 * work.head
    if spec.vocab_size % 64:  # it reads a padded copy of the head
        size += itemsize * work.head
    if spec.adapter.tokens:  # it reads a copy of the head that has further columns for them
        size += itemsize * work.head * (1 + padded_count(len(spec.adapter.tokens)) / spec.width)
    if work.parallel.stage == 3:
        size += itemsize * (work.head + 2 * work.gathered_block)
    return size


def peak(work: Workload) -> Memory:
    """The tensors that are alive at the worst moment of a step."""
    spec, held, parallel = work.spec, work.held, work.parallel
    tokens = work.micro_batch_size * spec.context
    kept, working = (tokens * each for each in token_bytes(work))
    if work.fp8 and work.recompute != "full":
        kept += held.matrices  # each weight's cast
    working += _in_transit(work)
    if parallel.data > parallel.shards and (work.micro_batches == 1 or parallel.stage == 1):
        # The shard that the replicas sum. Otherwise it lasts through the step, and `state` counts it.
        working += 4 * held.trained / parallel.shards
    head_gradient = work.itemsize * work.head
    # The activations and the buffers in the loss, at the start and the end of the backward pass, and in the update.
    moments = [
        (kept, _loss_bytes(work, tokens)),
        (kept, working if parallel.distributed else working + head_gradient),
        (kept / spec.layers, working + fresh_gradients(work) + head_gradient),
    ]
    if not parallel.offload:
        moments.append((0, work.optimizer.rule.cost.workspace_bytes * held.matrices / parallel.shards))
    activations, buffers = max(moments, key=sum)
    if work.fused:
        buffers += _WORKSPACES
        if spec.width <= 1024 and not (parallel.distributed or parallel.offload):
            buffers += _SIDE_WORKSPACES
    return state(work)[0]._replace(activations=activations, buffers=buffers)


def usable(memory: float) -> float:
    """What a plan may fill. The rest is for the driver, the libraries and the allocator's gaps."""
    return 0.9 * memory - 2**30
