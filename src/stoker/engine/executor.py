"""The engine's side on the device: its memory, its models, and steps that the host does not wait for."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import psutil
import torch
from pydantic import Field

from stoker import hardware, kernels
from stoker.config import Section, Size
from stoker.engine.batch import Batch, Tables
from stoker.engine.kv_cache import cache_bytes_per_token, state_bytes_per_sequence
from stoker.engine.loading import LoadedModel
from stoker.engine.model_runner import ModelRunner, SamplerOutput
from stoker.engine.output import Logprob
from stoker.engine.scheduler import ScheduledChunk, SchedulerOutput
from stoker.engine.speculation import Drafter, DraftModel, PromptLookup
from stoker.errors import StokerError
from stoker.kernels.backend import wants_triton
from stoker.messages import log
from stoker.model import Transformer, eval_mode
from stoker.model.checks import check_layers

_GPU_SHARE, _HOST_SHARE, _HOST_BYTES = 0.8, 0.25, 2**32  # of the free memory that the cache takes by default


class EngineSettings(Section):
    """How the engine batches and caches."""

    max_sequences: int = Field(256, gt=0, le=4096)  # that run at once; the rest wait
    step_tokens: Size = Field(0, ge=0)  # computed in one step; 0: 8,192 on a CUDA GPU and 2,048 elsewhere
    context: Size = Field(0, ge=0)  # the most tokens of a prompt and its completion; 0: the model's
    cache_tokens: Size = Field(0, ge=0)  # 0: room for every sequence at full length, as far as memory allows
    cache_bits: Literal[0, 8, 16] = 0  # 16: keys and values as the model computes them; 0: as the model was saved
    block_size: int = Field(16, gt=0, le=1024)
    prefix_cache: bool = True
    cuda_graphs: bool = True
    overlap: bool | None = None  # schedule a step while the one before it runs; None: on a CUDA GPU, without a draft
    sampling_defaults: bool = True  # use the model's own where a request gives none
    draft_tokens: int = Field(4, gt=0, le=32)


class StepOutput(NamedTuple):
    """A `SamplerOutput` on the host. What no sequence needs is empty."""

    drawn: list[int]
    following: list[int]  # the token that the sequence already has after each row's: the prompt's next, or a draft
    logprobs: list[list[float]]
    alternatives: list[list[int]]

    def logprob(self, row: int, token: int, top: int | None) -> Logprob:
        own, *others = self.logprobs[row]
        return Logprob(token, own, list(zip(self.alternatives[row], others[: top or 0], strict=False)))


@dataclass
class PendingStep:
    """A step that may still be running."""

    chunks: list[ScheduledChunk]
    output: list[torch.Tensor | None]  # on their way to the host
    done: torch.cuda.Event | None

    def wait(self) -> StepOutput:
        if self.done:
            self.done.synchronize()
        return StepOutput._make([] if part is None else part.tolist() for part in self.output)


class Executor:
    """It sizes the cache, and holds a runner for the model and one for any draft model."""

    def __init__(self, model: LoadedModel, draft: Transformer | None, lookup: bool, settings: EngineSettings) -> None:
        self._device, self._kernels = model.device, model.kernels
        self._networks = networks = [model.transformer] if draft is None else [model.transformer, draft]
        for network in networks:
            check_layers(network.spec, model.kernels, model.device)
        self.settings = settings = _settings_for_states(networks, lookup, settings)
        self.context, self.blocks = _size_cache(networks, settings)
        self.step_tokens = settings.step_tokens or (8192 if self._device.type == "cuda" else 2048)
        with self._on_device():
            try:
                self._allocate(model.tokenizer.vocab_size, lookup)
            except torch.OutOfMemoryError:
                raise StokerError(
                    f"A cache of {self.blocks * settings.block_size:,} tokens does not fit on "
                    f"{hardware.describe(self._device)} beside the model. Lower engine.cache_tokens."
                ) from None

    def _allocate(self, vocab_size: int, lookup: bool) -> None:
        settings = self.settings
        self._tables = Tables(settings.max_sequences, self.context, self.blocks, settings.block_size, self._device)
        self._runners = [
            ModelRunner(network, vocab_size, self.blocks, self._tables, index > 0, settings.cache_bits)
            for index, network in enumerate(self._networks)
        ]
        self.drafter: Drafter | None = None
        if len(self._runners) > 1:
            self.drafter = DraftModel(settings.draft_tokens, self._runners[1], self._tables)
        elif lookup:
            self.drafter = PromptLookup(settings.draft_tokens)
        if self._device.type == "cuda" and wants_triton(self._device):
            self._warm_up(settings)

    @property
    def flops(self) -> int:
        return sum(runner.flops for runner in self._runners)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.inference_mode(), hardware.current(self._device), kernels.use(self._kernels), ExitStack() as modes:
            for network in self._networks:  # its owner may be training it between requests
                modes.enter_context(eval_mode(network))
            yield

    def _warm_up(self, settings: EngineSettings) -> None:
        from stoker.kernels.gpu.common import compiling_ahead

        with compiling_ahead():
            for runner in self._runners:
                runner.warmup()
        num_logits = settings.max_sequences * (1 + settings.draft_tokens if self.drafter else 1)
        for runner in self._runners:
            runner.warmup()
            if settings.cuda_graphs:
                runner.capture(num_logits, min(self.step_tokens, settings.max_sequences * self.context))

    def launch(self, scheduled: SchedulerOutput) -> PendingStep:
        """Queue the step and the copy of its results to the host, and wait for neither."""
        with self._on_device():
            self._tables.update(scheduled, self.drafter.from_host() if self.drafter else {})
            if self.drafter:
                self.drafter.run(scheduled.chunks)
            batch, on_gpu = Batch(scheduled.chunks, self._tables), self._device.type == "cuda"
            output: SamplerOutput = self._runners[0].run(batch)
            copies = [None if part is None else part.to("cpu", non_blocking=on_gpu) for part in output]
            return PendingStep(batch.chunks, copies, torch.cuda.current_stream().record_event() if on_gpu else None)


def _free_memory(device: torch.device) -> tuple[float, float]:
    """The bytes that are free, and those that the engine takes by default."""
    if device.type != "cuda":
        free = psutil.virtual_memory().available
        return free, min(_HOST_SHARE * free, _HOST_BYTES)
    gc.collect()  # an earlier engine may still hold its cache
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free, _GPU_SHARE * free


def _settings_for_states(networks: list[Transformer], lookup: bool, settings: EngineSettings) -> EngineSettings:
    """A recurrent state is that of a sequence's last token alone, so nothing can go back to an earlier one."""
    if not any(network.spec.recurrent for network in networks):
        return settings
    state = "recurrent state"
    if any(network.spec.conv_taps for network in networks):
        state = "convolution's state (model.conv_taps)"
    if lookup or len(networks) > 1:
        raise StokerError(
            f"A {state} cannot take back a wrong guess, so neither the model nor its draft may have one. "
            "Leave --draft out."
        )
    asked, device = settings.model_fields_set, networks[0].device
    if settings.prefix_cache and "prefix_cache" in asked:
        raise StokerError(f"A {state} holds no earlier prefix to reuse. Leave engine.prefix_cache out.")
    if settings.prefix_cache:
        log.info("The prefix cache is off, since a %s holds no earlier prefix to reuse.", state)
    if settings.cache_bits == 8 and not networks[0].spec.attends:
        log.info("engine.cache_bits=8 changes nothing, since no layer attends and a recurrent state stays in fp32.")
    free, share = _free_memory(device)
    each = state_bytes_per_sequence(networks[0].spec)
    most, fitting = settings.max_sequences, max(1, int(share / 2 // each))
    if "max_sequences" not in asked and most > fitting:
        log.info(
            "%d sequences run at once, as each has %.0f MiB of state. See engine.max_sequences.", fitting, each / 2**20
        )
        most = fitting
    if (most + 1) * each > free:
        raise StokerError(
            f"engine.max_sequences={most:,} needs {(most + 1) * each / 2**30:,.1f} GiB for the recurrent states, "
            f"and {hardware.describe(device)} has {free / 2**30:.1f} GiB free."
        )
    return settings.model_copy(update={"prefix_cache": False, "max_sequences": most})


def _size_cache(networks: list[Transformer], settings: EngineSettings) -> tuple[int, int]:
    """The context, and the cache's blocks. A sequence that fills the context always fits the cache alone."""
    spec, device, block_size = networks[0].spec, networks[0].device, settings.block_size
    context = settings.context or spec.context
    if (context > spec.context and (spec.attends or spec.positions == "learned")) or context < 2:
        raise StokerError(f"engine.context must be from 2 to the model's context, {spec.context:,}.")
    states = (settings.max_sequences + 1) * state_bytes_per_sequence(spec)
    free, share = (size - states for size in _free_memory(device))
    block_bytes = block_size * sum(cache_bytes_per_token(each, settings.cache_bits) for each in networks)
    blocks = math.ceil(settings.cache_tokens / block_size)
    if blocks * block_bytes > free:
        raise StokerError(
            f"engine.cache_tokens={settings.cache_tokens:,} needs {blocks * block_bytes / 2**30:,.1f} GiB, "
            f"and {hardware.describe(device)} has {free / 2**30:.1f} GiB free."
        )
    # A block more for each sequence, because the scheduler keeps one free for each that runs.
    whole = settings.max_sequences * (math.ceil(context / block_size) + 1)
    if not blocks:
        blocks = max(1, min(whole, int(share // block_bytes))) if block_bytes else whole
    if blocks * block_size < context:
        if settings.context:
            raise StokerError(
                f"The cache holds {blocks * block_size:,} tokens, fewer than engine.context. Raise engine.cache_tokens."
            )
        context = blocks * block_size
        log.warning(
            "The cache holds %s tokens, so that is the context. engine.cache_tokens sets its size.", f"{context:,}"
        )
    if 2 * (settings.max_sequences + 1) * (context + 1) >= 2**31:
        raise StokerError("engine.max_sequences times engine.context must be below 2**30. Lower one of them.")
    if networks[-1].spec.positions == "learned" and networks[-1].spec.context < context:
        raise StokerError(
            f"The draft model knows only {networks[-1].spec.context:,} positions. Set engine.context to that."
        )
    return context, blocks
