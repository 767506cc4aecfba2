"""The time of a step: each kernel's arithmetic and memory traffic, then the ranks' messages and waiting."""

import math
from typing import NamedTuple

from stoker.cost_model import sublayers
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import Card
from stoker.model import ModelSpec, flops_per_token, trained_table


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
_KERNELS, _UPDATE_KERNELS = 24, 120  # in a layer, forward and backward; in Muon's update
_FILLING = 5e6  # elements of a micro-batch's residual stream, from which its kernels fill a card
_MIXER_PASSES, _FEED_FORWARD_PASSES = 6, 4  # over what another kind keeps. A mixer has more unfused operations
_DISPATCH = 40e-6  # seconds for Python to launch a kernel, without a CUDA graph
_HOP = 2e-6  # seconds for each rank in a collective's ring
_HOST_UPDATE = 0.5e-9  # seconds for a parameter with offload
_SCAN_FLOPS, _ADAM_FLOPS = 50, 200  # that a CPU does in the time of one of `scan_bytes`, and of one weight's update


class _Rates:
    def __init__(self, work: Workload, card: Card, constants: Constants) -> None:
        self.work, self.card, self.constants = work, card, constants
        self.flops, self.bytes = card.flops * card.sustained / constants.matmul, card.bandwidth * COPY

    def linear(self, tokens: float, inputs: float, outputs: float, fp8: bool = False) -> float:
        """Its three matmuls. A narrow one is held up by its memory traffic too."""
        arithmetic = 2 * tokens * inputs * outputs / self.flops / (self.constants.fp8 if fp8 else 1)
        elements = tokens * (inputs + outputs) + inputs * outputs
        return 3 * math.hypot(arithmetic, self.work.itemsize * elements / self.bytes) + fp8 * self.moving(3 * elements)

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


def _attention(spec: ModelSpec, rates: _Rates, software: Software) -> float:
    """For one token in all heads."""
    width = spec.qkv_widths[0]
    if software.score_bytes:
        return math.hypot(12 * width / rates.flops, software.score_bytes * spec.heads / rates.bytes) * spec.context
    window = min(spec.window or spec.context, spec.context)
    seen = window * (2 - window / spec.context)
    share = 0.71 * min(1, spec.head_size / 128) ** 0.37  # with the 512, from `stoker bench attention`
    return 6 * width * (seen + 512) / (rates.flops * share)


def _other(rates: _Rates, tokens: float, sublayer: str, kind: str) -> float:
    """A sublayer that is not a dense transformer's: its matmuls, and passes over all that it keeps."""
    spec, itemsize, mixes = rates.work.spec, rates.work.itemsize, sublayer == "mixer"
    kept = (sublayers.kept_by_mixer if mixes else sublayers.kept_by_feed_forward)(spec, kind)
    seconds = rates.moving(tokens * itemsize * kept * (_MIXER_PASSES if mixes else _FEED_FORWARD_PASSES))
    for info in sublayers.matrices(spec, sublayer, kind):
        rows, columns = info.shape
        seconds += info.experts * rates.linear(tokens * info.active / info.experts, columns, rows / info.experts)
    if kind == "latent":
        padded = spec.model_copy(update={"head_size": spec.head_size + spec.latent.rope_size})
        seconds += tokens * _attention(padded, rates, STOKER)
    return seconds + mixes * tokens * sublayers.scan_bytes(spec, kind) / rates.bytes + rates.launching(_KERNELS)


def _mixer(work: Workload, rates: _Rates, tokens: float, software: Software, kind: str) -> float:
    if kind != "attention":
        return _other(rates, tokens, "mixer", kind)
    spec, tensor = work.spec, work.parallel.tensor
    qkv = sum(spec.qkv_widths) / tensor
    shapes = [(spec.width, qkv), (spec.qkv_widths[0] / tensor, spec.width)]
    rotary = qkv * (5 if spec.qk_norm else 4 * (spec.positions == "rotary"))
    seconds = sum(rates.linear(tokens, *shape, work.fp8) for shape in shapes)
    return seconds + rates.moving(tokens * work.itemsize * rotary) + tokens * _attention(spec, rates, software) / tensor


def _feed_forward(work: Workload, rates: _Rates, tokens: float, kind: str) -> tuple[float, float]:
    """What a second forward pass repeats of it, and what it does not: the last matmul of a dense one."""
    if kind != "dense":
        return (0 if kind == "none" else _other(rates, tokens, "feed_forward", kind)), 0
    spec, tensor = work.spec, work.parallel.tensor
    up, hidden = sum(spec.up_widths) / tensor, spec.hidden / tensor
    # A narrow model's activation is inside its matmuls.
    activation = rates.moving(tokens * work.itemsize * (3 * up + 2 * hidden)) / (2 if spec.width <= 2048 else 1)
    rise = rates.linear(tokens, spec.width, up, work.fp8)
    return rise + activation, rates.linear(tokens, hidden, spec.width, work.fp8)


def _layer(
    work: Workload, rates: _Rates, tokens: float, software: Software, mixer: str, feed_forward: str
) -> tuple[float, float]:
    """The compute of one layer, forward and backward, and its messages among tensor or expert ranks."""
    spec, tensor, itemsize = work.spec, work.parallel.tensor, work.itemsize
    rise, fall = _feed_forward(work, rates, tokens, feed_forward)
    norms = (9 if feed_forward == "none" else 18) * spec.width / (tensor if software.splits_sequences else 1)
    compute = _mixer(work, rates, tokens, software, mixer) + rise + fall
    compute += rates.moving(tokens * itemsize * norms) + rates.launching(_KERNELS)
    # Stoker's second forward pass ends once it has all that was forgotten, which is before the last matmul.
    forward = (compute - fall * (software == STOKER)) / 3
    compute += {"none": 0, "selective": rise / 3, "full": forward}[work.recompute]
    gathers = {"none": 8, "selective": 8, "full": 12}[work.recompute]
    keys = 2 * spec.qkv_widths[1] / tensor * tokens * software.context_ranks * itemsize  # twice in, and once out
    messages = gathers * rates.collective(tokens * spec.width * itemsize, tensor, 1)
    if feed_forward == "experts":  # there and back in each pass
        routed = tokens * spec.experts.active * spec.width * itemsize
        messages += (4 if work.recompute == "none" else 6) * rates.exchange(routed, work.parallel.expert)
    return compute, messages + 3 * rates.collective(keys, software.context_ranks, tensor)


def _update(work: Workload, rates: _Rates) -> float:
    held, parallel, spec = work.held, work.parallel, work.spec
    if parallel.offload:  # the ranks of a node share its cores
        return _HOST_UPDATE * held.trained / parallel.shards * min(parallel.devices, rates.card.node)
    seconds = rates.moving(34 * held.trained / parallel.shards)
    if work.optimizer.kind in ("muon", "shampoo"):  # five rounds of three matmuls, each about the width a weight
        matrices = held.matrices / parallel.shards
        seconds += math.hypot(5 * 5 * spec.width * matrices / rates.flops, rates.moving(80 * matrices))
        seconds += rates.launching(_UPDATE_KERNELS)
    return seconds


def _data_messages(work: Workload, rates: _Rates, micro_batch: float, software: Software) -> float:
    """What is left of them after a micro-batch's computation has hidden what it can."""
    parallel, held, layers = work.parallel, work.held, work.spec.layers / work.parallel.pipeline

    def by_layer(size: float, ranks: int, stride: int) -> float:
        return layers * rates.collective(size / layers, ranks, stride)

    def exposed(seconds: float) -> float:
        return max(seconds / layers, seconds - 0.8 * micro_batch) if software.overlaps else seconds

    shared, shard = held.trained - work.apart, held.trained / parallel.shards
    scatter, gather = (by_layer(size * shared, parallel.shards, parallel.tensor) for size in (4, work.itemsize))
    once = 2 * by_layer(4 * shard, parallel.data // parallel.shards, parallel.tensor * parallel.shards)
    each = {0: 0.0, 1: 0.0, 2: scatter, 3: scatter + 2 * gather}[parallel.stage]
    once += {0: 0.0, 1: scatter + gather, 2: gather, 3: 0.0}[parallel.stage]
    owners = (scatter + gather) / parallel.shards * (work.optimizer.kind in ("muon", "shampoo"))
    return (work.micro_batches - 1) * exposed(each) + exposed(each + once) + owners


def _at_a_flat_rate(work: Workload) -> tuple[float, float]:
    """A rank's FLOPs for a token, and for a step, on a device of which only a dense transformer's rate is known.

    That rate allows for updating the weights that a token uses, but neither for the other experts' nor for scans.
    """
    spec, parallel, by_matrix = work.spec, work.parallel, work.optimizer.kind in ("muon", "shampoo")
    scans = sum(sublayers.scan_bytes(spec, spec.mixer_of(layer)) for layer in range(spec.layers))
    idle = sum(
        (info.size - info.active_size) * (25 * min(info.segments[0], *info.shape[1:]) if by_matrix else _ADAM_FLOPS)
        for info in trained_table(spec).values()
        if info.experts > 1
    )
    return (flops_per_token(spec) + _SCAN_FLOPS * scans) / parallel.pipeline, idle / parallel.pipeline / parallel.shards


def step_time(work: Workload, card: Card, software: Software = STOKER, constants: Constants = FITTED) -> StepTime:
    spec, parallel, held, count = work.spec, work.parallel, work.held, work.micro_batches
    tokens, layers = work.step_tokens / parallel.data / count, spec.layers / parallel.pipeline
    if not card.bandwidth:
        flops = 6 * (layers * (held.block + spec.qkv_widths[0] * spec.context / parallel.tensor) + work.head)
        flops, idle = _at_a_flat_rate(work) if spec.novelty else (flops, 0)
        compute, update = (card.pace * each / card.flops for each in (count * tokens * flops, idle))
        return StepTime(compute, update, 0, compute * (parallel.pipeline - 1) / (count * work.chunks), 0)

    rates = _Rates(work, card, constants if work.fused else constants._replace(launch=_DISPATCH))
    kinds = [
        (share, *_layer(work, rates, tokens, software, *pair)) for pair, share in sublayers.layer_shares(spec).items()
    ]
    layer, messages = (sum(kind[0] * kind[part] for kind in kinds) for part in (1, 2))
    vocabulary = spec.vocab_size / parallel.tensor
    head = rates.linear(tokens, spec.width, vocabulary) + rates.moving(tokens * work.itemsize * 12 * spec.width)
    head += rates.moving(2 * tokens * work.itemsize * vocabulary) * (spec.width > 1024)  # a pass over the logits
    head /= parallel.pipeline if software.balances else 1
    summing = rates.moving((18 if parallel.stage else 10) * work.computed)  # into the fp32 gradients
    compute = layers * layer + head + summing
    if parallel.distributed or parallel.offload:
        compute = max(compute, layers * _KERNELS * _DISPATCH)
    messages *= layers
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
