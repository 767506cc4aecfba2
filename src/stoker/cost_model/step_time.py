"""The time of a step: each kernel's arithmetic and memory traffic, then the ranks' messages and waiting."""

import math
from typing import NamedTuple

from stoker.cost_model.workload import LayerCosts, SublayerCosts, Workload
from stoker.hardware.cards import Card
from stoker.model import flops_per_token, trained_table


class Constants(NamedTuple):
    # Fitted to Stoker's steps on an H100: benchmarks/measure_steps.py.
    matmul: float = 1.067  # times the arithmetic's time at the card's sustained rate
    traffic: float = 0.79  # times the time of the passes over memory
    launch: float = 5.7e-6  # seconds between two kernels
    fp8: float = 1.77  # how many times as fast it multiplies
    # Fitted to published runs: benchmarks/measure_published.py.
    wire: float = 0.88  # the share of a link's rate that a collective reaches
    waiting: float = 0.0022  # the share of a step that each doubling of the ranks loses to the slowest


class Software(NamedTuple):
    """How a trainer differs from Stoker, so that published runs can check the model."""

    score_bytes: float = 0  # that its attention moves for each score, forward and backward, if it is not fused
    splits_sequences: bool = True  # among the tensor ranks, between sublayers
    overlaps: bool = True  # the data ranks' messages with computation
    balances: bool = False  # its pipeline's last stage has fewer layers, for the head's sake
    context_ranks: int = 1  # the data ranks that share each sequence, and gather its keys and values


class StepTime(NamedTuple):
    """In seconds."""

    compute: float
    update: float
    communication: float  # that computation does not hide
    bubble: float
    waiting: float


FITTED, STOKER = Constants(), Software()
COPY = 0.9  # the share of the memory's rate that a copy reaches
_KERNELS = 24  # in a layer, forward and backward
_NGRAM_KERNELS = 24  # for each table, most of them to hash and to sort
_FILLING = 5e6  # elements of a micro-batch's residual stream, from which its kernels fill a card
# The passes over all that it keeps, for a kind that is not calibrated. A mixer has more unfused operations.
_MIXER_PASSES, _FEED_FORWARD_PASSES = 6, 4
_SKIP_PASSES = 15  # over the residual stream, that take as long as an embedding skip
_DISPATCH = 40e-6  # seconds for Python to launch a kernel, without a CUDA graph
_HOP = 2e-6  # seconds for each rank in a collective's ring
_HOST_UPDATE = 0.5e-9  # seconds for a parameter with offload
_SCAN_FLOPS, _ADAM_FLOPS = 50, 200  # that a CPU does in the time of one of `scan_bytes`, and of one weight's update


class _Rates:
    """The seconds that each kind of work takes on a card."""

    def __init__(self, work: Workload, card: Card, constants: Constants) -> None:
        self.work, self.card, self.constants = work, card, constants
        self.flops, self.bytes = card.flops * card.sustained / constants.matmul, card.bandwidth * COPY

    def linear(self, tokens: float, inputs: float, outputs: float, fp8: bool = False) -> float:
        """Its three matmuls. A narrow one is held up by its memory traffic too."""
        arithmetic = 2 * tokens * inputs * outputs / self.flops / (self.constants.fp8 if fp8 else 1)
        elements = tokens * (inputs + outputs) + inputs * outputs
        casts = self.moving(3 * elements) if fp8 else 0
        return 3 * math.hypot(arithmetic, self.work.itemsize * elements / self.bytes) + casts

    def launching(self, kernels: int) -> float:
        """About half of the gap is the last programs of a kernel that filled the card."""
        work = self.work
        filled = min(1, work.micro_batch_size * work.spec.context * work.spec.width / _FILLING) if work.fused else 1
        return kernels * self.constants.launch * (1 + filled) / 2

    def moving(self, size: float) -> float:
        return self.constants.traffic * size / self.bytes

    def collective(self, size: float, ranks: int, stride: int) -> float:
        """An all-gather or a reduce-scatter of `size` bytes in all, among every `stride`th rank."""
        card = self.card
        rate = card.link if ranks * stride <= card.node else min(card.link, card.network * max(1, card.node // stride))
        return (ranks - 1) * (size / ranks / (rate * self.constants.wire) + _HOP)

    def exchange(self, size: float, ranks: int) -> float:
        """An all-to-all of each rank's `size` bytes. Unlike a ring, each rank sends its own across the network."""
        rate = self.card.link if ranks <= self.card.node else self.card.network
        return (ranks - 1) * (size / ranks / (rate * self.constants.wire) + _HOP)


def _attention(heads: int, head_size: int, window: int, rates: _Rates, software: Software) -> float:
    """For one token in all heads."""
    width, context = heads * head_size, rates.work.spec.context
    if software.score_bytes:
        return math.hypot(12 * width / rates.flops, software.score_bytes * heads / rates.bytes) * context
    window = min(window or context, context)
    seen = window * (2 - window / context)
    share = 0.71 * min(1, head_size / 128) ** 0.37  # with the 512, from `stoker bench attention`
    return 6 * width * (seen + 512) / (rates.flops * share)


def _matmuls(sublayer: SublayerCosts, rates: _Rates, tokens: float) -> list[float]:
    """For each of its matrices, as far as this tensor rank has them."""
    seconds, tensor = [], rates.work.parallel.tensor
    for info in sublayer.matrices:
        inputs = info.shape[1] / (tensor if info.split == "columns" else 1)
        outputs = info.shape[0] / info.experts / (tensor if info.split == "rows" else 1)
        seconds.append(
            info.experts * rates.linear(tokens * info.active / info.experts, inputs, outputs, rates.work.fp8)
        )
    return seconds


def _sublayer(
    sublayer: SublayerCosts, passes: int, window: int, rates: _Rates, tokens: float, software: Software
) -> float:
    """Forward and backward."""
    costs = sublayer.costs
    for_token = rates.moving(costs.moved_bytes if sublayer.calibrated else passes * costs.saved_bytes)
    for_token += costs.scan_bytes / rates.bytes
    if costs.attention:
        for_token += _attention(*costs.attention, window, rates, software)
    launches = rates.launching(costs.more_kernels if sublayer.calibrated else _KERNELS)
    return sum(_matmuls(sublayer, rates, tokens)) + tokens * for_token / rates.work.parallel.tensor + launches


def _layer_compute(layer: LayerCosts, rates: _Rates, tokens: float, software: Software) -> float:
    """Forward and backward, with any recomputation."""
    work, feed_forward, last_matmul = rates.work, 0.0, 0.0
    if layer.feed_forward:
        feed_forward = _sublayer(layer.feed_forward, _FEED_FORWARD_PASSES, 0, rates, tokens, software)
        if layer.feed_forward.calibrated:
            last_matmul = _matmuls(layer.feed_forward, rates, tokens)[-1]
    passes = 9 * len(layer.sublayers) + (_SKIP_PASSES if layer.spec.embedding_skips else 0)
    norms = passes * work.spec.width / (work.parallel.tensor if software.splits_sequences else 1)
    seconds = _sublayer(layer.mixer, _MIXER_PASSES, layer.spec.window, rates, tokens, software) + feed_forward
    seconds += rates.moving(tokens * work.itemsize * norms) + rates.launching(_KERNELS)
    # Stoker's second forward pass ends once it has all that was forgotten, which is before the last matmul.
    if work.recompute == "selective":
        return seconds + (feed_forward - last_matmul) / 3
    if work.recompute == "full":
        return seconds + (seconds - last_matmul if software == STOKER else seconds) / 3
    return seconds


def _layer_messages(layer: LayerCosts, rates: _Rates, tokens: float, software: Software) -> float:
    """Among the tensor ranks, the expert ranks and those that share a sequence."""
    work = rates.work
    tensor, itemsize = work.parallel.tensor, work.itemsize
    gathers = 12 if work.recompute == "full" else 8
    seconds = gathers * rates.collective(tokens * work.spec.width * itemsize, tensor, 1)
    if layer.feed_forward and (routed := layer.feed_forward.costs.routed_elements):  # there and back in each pass
        exchanges = 4 if work.recompute == "none" else 6
        seconds += exchanges * rates.exchange(tokens * routed * itemsize, work.parallel.expert)
    keys = 2 * layer.spec.qkv_widths[1] / tensor * tokens * software.context_ranks * itemsize
    return seconds + 3 * rates.collective(keys, software.context_ranks, tensor)  # twice in, and once out


def _head(work: Workload, rates: _Rates, tokens: float) -> float:
    """The embedding, the head and the loss."""
    width, vocabulary = work.spec.width, work.logits_share * work.spec.vocab_size / work.parallel.tensor
    seconds = rates.linear(tokens, width, vocabulary) + rates.moving(tokens * work.itemsize * 12 * width)
    if work.spec.ngram_rows:
        tables = work.spec.ngram_order - 1
        seconds += rates.moving(tokens * work.itemsize * 6 * tables * width) + rates.launching(_NGRAM_KERNELS * tables)
    if width > 1024:  # a pass over the logits
        seconds += rates.moving(2 * tokens * work.itemsize * vocabulary)
    return seconds


def _update(work: Workload, rates: _Rates) -> float:
    held, parallel, spec = work.held, work.parallel, work.spec
    if parallel.offload:  # the ranks of a node share its cores
        return _HOST_UPDATE * held.trained / parallel.shards * min(parallel.devices, rates.card.node)
    cost, matrices = work.optimizer.rule.cost, held.matrices / parallel.shards  # beyond an elementwise update's
    seconds = math.hypot(cost.flops * spec.width * matrices / rates.flops, rates.moving(cost.bytes_moved * matrices))
    return seconds + rates.launching(cost.launches) + rates.moving(34 * held.trained / parallel.shards)


def _data_messages(work: Workload, rates: _Rates, micro_batch: float, software: Software) -> float:
    """What is left of them after a micro-batch's computation has hidden what it can."""
    parallel, held, layers = work.parallel, work.held, work.spec.layers / work.parallel.pipeline

    def by_layer(size: float, ranks: int, stride: int) -> float:
        return layers * rates.collective(size / layers, ranks, stride)

    def exposed(seconds: float) -> float:
        return max(seconds / layers, seconds - 0.8 * micro_batch) if software.overlaps else seconds

    shared, shard = held.trained - work.expert_parameters, held.trained / parallel.shards
    scatter = by_layer(4 * shared, parallel.shards, parallel.tensor)
    gather = by_layer(work.itemsize * shared, parallel.shards, parallel.tensor)
    among_replicas = 2 * by_layer(4 * shard, parallel.data // parallel.shards, parallel.tensor * parallel.shards)
    each_micro_batch = {0: 0.0, 1: 0.0, 2: scatter, 3: scatter + 2 * gather}[parallel.stage]
    once = among_replicas + {0: 0.0, 1: scatter + gather, 2: gather, 3: 0.0}[parallel.stage]
    to_owners = (scatter + gather) / parallel.shards if work.optimizer.rule.needs_whole_tensors else 0
    return (work.micro_batches - 1) * exposed(each_micro_batch) + exposed(each_micro_batch + once) + to_owners


def _flat_rate_flops(work: Workload) -> tuple[float, float]:
    """A rank's FLOPs for a token, and for a step, on a device of which only a dense transformer's rate is known.

    That rate allows for updating the weights that a token uses, but not for the other experts', for tables beside
    the embedding, or for scans.
    """
    spec, parallel = work.spec, work.parallel
    for_tables = _ADAM_FLOPS * work.held.tables / parallel.shards
    if work.calibrated:
        queries = sum(layer.share * layer.spec.qkv_widths[0] for layer in work.layers)
        attention = spec.layers / parallel.pipeline * queries * spec.context / parallel.tensor
        return 6 * (work.held.multiplied + attention + work.logits_share * work.head), for_tables
    scans = spec.layers * sum(layer.share * layer.mixer.costs.scan_bytes for layer in work.layers)
    idle = 0.0
    for info in trained_table(spec).values():
        if info.experts > 1:
            for_weight = work.optimizer.rule.cost.flops * min(info.segments[0], *info.shape[1:]) or _ADAM_FLOPS
            idle += (info.size - info.active_size) * for_weight
    for_token = flops_per_token(spec) + _SCAN_FLOPS * scans - 6 * (1 - work.logits_share) * work.head
    return for_token / parallel.pipeline, idle / parallel.pipeline / parallel.shards + for_tables


def step_time(work: Workload, card: Card, software: Software = STOKER, constants: Constants = FITTED) -> StepTime:
    spec, parallel, count = work.spec, work.parallel, work.micro_batches
    tokens, layers = work.step_tokens / parallel.data / count, spec.layers / parallel.pipeline
    if not card.bandwidth:
        for_token, for_step = _flat_rate_flops(work)
        compute, update = card.pace * count * tokens * for_token / card.flops, card.pace * for_step / card.flops
        return StepTime(compute, update, 0, compute * (parallel.pipeline - 1) / (count * work.chunks), 0)

    # First for one micro-batch.
    rates = _Rates(work, card, constants if work.fused else constants._replace(launch=_DISPATCH))
    compute = layers * sum(layer.share * _layer_compute(layer, rates, tokens, software) for layer in work.layers)
    compute += _head(work, rates, tokens) / (parallel.pipeline if software.balances else 1)
    compute += rates.moving((18 if parallel.stage else 10) * work.differentiated)  # summing into the fp32 gradients
    if parallel.distributed or parallel.offload:
        compute = max(compute, layers * _KERNELS * _DISPATCH)
    messages = layers * sum(layer.share * _layer_messages(layer, rates, tokens, software) for layer in work.layers)
    if parallel.pipeline > 1:
        link = card.link if parallel.devices <= card.node else card.network
        messages += 2 * work.chunks * tokens * spec.width * work.itemsize / parallel.tensor / (link * constants.wire)

    bubble = (compute + messages) * (parallel.pipeline - 1) / work.chunks  # Narayanan et al. 2021
    messages = count * messages + _data_messages(work, rates, compute, software)
    parts = [count * compute, _update(work, rates), messages, bubble]
    parts.append(sum(parts) * constants.waiting * math.log2(parallel.devices))
    return StepTime(*(card.pace * part for part in parts))


def tokens_per_second(work: Workload, card: Card) -> float:
    return work.step_tokens / sum(step_time(work, card))
