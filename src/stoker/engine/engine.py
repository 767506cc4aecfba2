"""The engine: `add`, `abort` and `step`.

A step schedules some tokens of each request (scheduler.py), runs them as one batch (executor.py, model_runner.py), and
turns the tokens that were drawn into deltas of text.
"""

import collections.abc
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from stoker import config, hardware
from stoker.config import Section
from stoker.corpus import Source
from stoker.engine.executor import EngineSettings, Executor, PendingStep, StepOutput
from stoker.engine.loading import LOOKUP, LoadedModel, Prompt, draft_network, open_on, prompt_ids
from stoker.engine.output import Delta, Logprob, TextStream
from stoker.engine.sampling import Sampling, child_seed, usable_defaults, with_defaults
from stoker.engine.scheduler import ScheduledChunk, Scheduler
from stoker.engine.sequences import Sequence
from stoker.errors import StokerError
from stoker.messages import log

NOT_FINITE = "The model's logits are not finite: its training diverged, or fp16 is too narrow for it."


class ContextError(StokerError):
    """A prompt and its completion do not fit the context."""


class _Settings(Section):
    engine: EngineSettings = EngineSettings()


@dataclass(frozen=True)
class EngineStats:
    """The first four are the present state, and the others count from the engine's start."""

    running: int
    waiting: int
    blocks: int
    blocks_used: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    drafted: int
    accepted: int
    flops: int  # of the matmuls in the model and its draft


@dataclass(slots=True)
class _Completion:
    """What the engine holds of a sequence's output."""

    request: int
    index: int
    text: TextStream
    end_ids: frozenset[int]
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    whole: bool = False  # nobody reads it before its end, so one delta gathers it all
    gathered: Delta | None = None


class Engine:
    """Generates for many prompts at once. Threads may share it, and their requests then share its steps.

    `model` is any MODEL, or one that is loaded already. `draft` is another of those, or "lookup".
    """

    def __init__(
        self,
        model: Source | LoadedModel,
        *,
        draft: Source | LoadedModel | None = None,
        device: str = "auto",
        precision: str = "auto",
        kernels: str = "auto",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.settings = _Settings.parse(config.nest(settings or {})).engine
        if draft is not None and self.settings.overlap:
            raise StokerError("engine.overlap cannot go with a draft, since a step's length depends on the last one.")
        if isinstance(model, LoadedModel) and (device, precision, kernels) != ("auto",) * 3:
            raise StokerError("A model that is loaded has its device, precision and kernels. Give them to `load`.")
        self.model = model if isinstance(model, LoadedModel) else open_on(model, device, precision, kernels)
        self.tokenizer, on_gpu = self.model.tokenizer, self.model.device.type == "cuda"
        network = None if draft is None or draft == LOOKUP else draft_network(draft, self.model)
        self._executor = Executor(self.model, network, draft == LOOKUP, self.settings)
        self.context, self.settings = self._executor.context, self._executor.settings
        self._overlaps = on_gpu and draft is None if self.settings.overlap is None else self.settings.overlap
        self._ids, self._counts, self._generated_tokens = count(), Counter[str](), 0
        self._weights = [weight for weight in self.model.network.parameters() if not weight.is_inference()]
        self._recurrent = self.model.transformer.spec.recurrent
        self._output_queues: dict[int, list[Delta]] = {}  # for each request that `stream` reads
        self._unread: list[Delta] = []  # of all other requests
        self._aborted: list[int] = []
        self._lock, self._stepping = threading.RLock(), False
        self._reset()
        if self.model.device.type == "cpu":
            hardware.keep_freed_memory()

    def _reset(self) -> None:
        settings, drafter = self.settings, self._executor.drafter
        self._scheduler = Scheduler(
            self._executor.blocks,
            settings.block_size,
            settings.max_sequences,
            self._executor.step_tokens,
            drafter.count if drafter else None,
        )
        self._completions: dict[Sequence, _Completion] = {}
        self._requests: dict[int, list[Sequence]] = {}
        self._in_flight: PendingStep | None = None

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """The model's own, as fields of `Sampling`. They hold where a request's options do not say."""
        return usable_defaults(self.model.generation_config) if self.settings.sampling_defaults else {}

    def _sampling(self, sampling: Sampling | None, options: Mapping[str, Any]) -> Sampling:
        """A `Sampling` has a value for every field, so scoring and training are not swayed by the model's defaults."""
        if isinstance(sampling, Sampling):
            return Sampling.parse(dict(sampling) | dict(options)) if options else sampling
        return with_defaults(self.sampling_defaults, dict(sampling or {}) | dict(options))

    def encode(self, prompt: Prompt) -> list[int]:
        return prompt_ids(self.tokenizer, prompt)

    def check(self, ids: collections.abc.Sequence[int], sampling: Sampling) -> None:
        """Raise what `add` would."""
        more = 1 if sampling.max_tokens is None else sampling.max_tokens
        if len(ids) + more > self.context:
            raise ContextError(
                f"The prompt's {len(ids):,} tokens and {more:,} more do not fit the context of {self.context:,}. "
                "Shorten the prompt, or lower max_tokens."
            )
        if (token := max(sampling.logit_bias, default=0)) >= self.tokenizer.vocab_size:
            raise StokerError(f"logit_bias has the token {token}, and the last one is {self.tokenizer.vocab_size - 1}.")

    def add(self, prompt: Prompt, sampling: Sampling | None = None, *, group: Hashable = None, **options: Any) -> int:
        """Queue a request, and return its id. `options` are fields of `Sampling`.

        Each request has an equal share of the engine, except that those with the same `group` have one between them.
        """
        sampling, ids = self._sampling(sampling, options), self.encode(prompt)
        self.check(ids, sampling)
        request, length = next(self._ids), len(ids)
        # With max_tokens=0 a token is drawn all the same, and dropped.
        max_length = self.context if sampling.max_tokens is None else length + max(1, sampling.max_tokens)
        cache_salt = self._cache_salt(request, sampling)
        with self._lock:
            queue, sequences = self._scheduler.queue, []
            own_group = queue.group(object() if group is None else group)
            for index in range(sampling.n):
                sequence = Sequence(
                    tokens=list(ids),
                    prompt_length=length,
                    max_length=max_length,
                    sampling=sampling,
                    seed=child_seed(sampling.seed, index),
                    cache_salt=cache_salt,
                    num_tokens=length,
                    next_logits_pos=0 if sampling.prompt_logprobs else length - 1,
                    processes_logits=sampling.processes_logits,
                    group=own_group,
                )
                text = TextStream(self.tokenizer, ids, sampling.stop)
                self._completions[sequence] = _Completion(request, index, text, sampling.end_ids(self.tokenizer))
                sequences.append(sequence)
            self._requests[request] = sequences
            queue.add(own_group, sequences)
        return request

    def _cache_salt(self, request: int, sampling: Sampling) -> bytes | None:
        """Sequences share the blocks of a common prefix only if they have the same salt."""
        if self.settings.prefix_cache and self.model.network.used_with_grad:
            log.info("The prefix cache is off, since the network has run with gradients and may be in training.")
            self.settings = self.settings.model_copy(update={"prefix_cache": False})
        if self.settings.prefix_cache:  # loading other weights raises their versions, and the old blocks are then stale
            return b"weights" + sum(weight._version for weight in self._weights).to_bytes(8)
        if sampling.n > 1 and not self._recurrent:
            return request.to_bytes(8)
        return None

    def abort(self, request: int) -> None:
        with self._lock:
            if self._stepping:  # the garbage collector has closed a stream
                return self._aborted.append(request)
            self._unread = [delta for delta in self._unread if delta.request != request]
            for sequence in list(self._requests.get(request, ())):
                self._finish(sequence)

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._unread)

    @property
    def step_tokens_planned(self) -> int:
        """The tokens of the step that is running, or of the last one. Another thread may read it during a step."""
        return self._scheduler.scheduled_tokens

    def step(self) -> list[Delta]:
        """Run one batch, and return what is new for the requests of `add`. If it raises, every request is dropped.

        With `engine.overlap` the results are those of the batch before, which ran while this one was scheduled.
        """
        with self._lock:
            self._step()
            deltas, self._unread = self._unread, []
        return deltas

    def _step(self) -> None:
        """Schedule, run, process outputs. The executor queues the model's forward pass, in `ModelRunner._compute`."""
        try:
            self._stepping = True
            scheduled = self._scheduler.schedule()
            pending = self._executor.launch(scheduled) if scheduled.chunks else None
            if self._overlaps:  # the device runs this step while the host processes the one before
                pending, self._in_flight = self._in_flight, pending
            if pending:
                for delta in self._process_outputs(pending):
                    self._output_queues.get(delta.request, self._unread).append(delta)
        except BaseException:
            self._counts["preemptions"] += self._scheduler.preemptions
            self._reset()
            raise
        finally:
            self._stepping = False
        while self._aborted:
            self.abort(self._aborted.pop())

    def _process_outputs(self, pending: PendingStep) -> list[Delta]:
        """Wait for a step, and give each sequence its new tokens.

        The output has a row for each position that needed logits, chunk after chunk. A position before the sequence's
        last token only scores the token that follows it, and the others draw one. For example, a prompt of 5 tokens
        that is to be scored has rows for positions 0 to 4: four score its tokens 1 to 4, and the fifth draws. A later
        step with 2 draft tokens has three rows, which all draw.
        """
        output, deltas, end_row = pending.wait(), [], 0
        for chunk in pending.chunks:
            first_row, end_row = end_row, end_row + chunk.num_logits
            completion = self._completions.get(chunk.sequence)
            if completion is None:  # it ended while this step ran
                continue
            drawing = range(end_row - chunk.num_draws, end_row)
            top = chunk.sequence.sampling.logprobs
            for row in range(first_row, drawing.start):
                completion.prompt_logprobs.append(output.logprob(row, output.following[row], top))
            if not drawing:
                continue
            accepted = self._verify_drafts(chunk, output, drawing) if chunk.drafts else drawing
            delta = completion.gathered or self._new_delta(chunk, completion)
            self._append_tokens(chunk.sequence, completion, output, accepted, delta)
            if delta.finish or not completion.whole:
                deltas.append(delta)
        return deltas

    def _verify_drafts(self, chunk: ScheduledChunk, output: StepOutput, rows: range) -> range:
        """The rows that count: those up to the first whose draw is not the draft token that follows it."""
        accepted = 0
        while accepted < len(rows) - 1 and output.drawn[rows[accepted]] == output.following[rows[accepted]]:
            accepted += 1
        self._counts["drafted"] += chunk.drafts
        self._counts["accepted"] += accepted
        self._scheduler.accept(chunk.sequence, accepted)
        return rows[: accepted + 1]

    def _new_delta(self, chunk: ScheduledChunk, completion: _Completion) -> Delta:
        sequence, sampling = chunk.sequence, chunk.sequence.sampling
        logprobs: list[Logprob] | None = None if sampling.logprobs is None else []
        delta = Delta(
            completion.request, completion.index, [], "", None, logprobs, None, sequence.num_cached_tokens or 0
        )
        if chunk.num_tokens == sequence.prompt_length:  # the completion's first
            delta.prompt_logprobs = completion.prompt_logprobs if sampling.prompt_logprobs else None
            if not completion.index:
                self._counts["prompt"] += sequence.prompt_length
                self._counts["cached"] += delta.cached
        if completion.whole:
            completion.gathered = delta
        return delta

    def _append_tokens(
        self, sequence: Sequence, completion: _Completion, output: StepOutput, rows: range, delta: Delta
    ) -> None:
        """Add the tokens of these rows to the sequence and to its delta, as far as one that finishes it."""
        for row in rows:
            token = output.drawn[row]
            if token < 0 or sequence.sampling.max_tokens == 0:
                delta.finish = "error" if token < 0 else "length"
                break
            self._generated_tokens += 1
            sequence.tokens.append(token)
            delta.tokens.append(token)
            if delta.logprobs is not None:
                delta.logprobs.append(output.logprob(row, token, sequence.sampling.logprobs))
            if token in completion.end_ids:
                delta.finish = "stop"
                break
            delta.text += completion.text.push(token)
            if completion.text.stopped or len(sequence.tokens) >= sequence.max_length:
                delta.finish = "length"
                break
        if delta.finish:
            delta.text += completion.text.rest()
            if completion.text.stopped:  # a stop string may end in the text that was held back
                delta.finish = "stop"
            self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        request = self._completions.pop(sequence).request
        self._scheduler.remove(sequence)
        self._requests[request].remove(sequence)
        if not self._requests[request]:
            del self._requests[request]

    def stats(self) -> EngineStats:
        scheduler, counts = self._scheduler, self._counts
        return EngineStats(
            running=len(scheduler.running),
            waiting=scheduler.queue.waiting,
            blocks=scheduler.pool.count,
            blocks_used=scheduler.pool.count - scheduler.pool.free,
            prompt_tokens=counts["prompt"],
            cached_tokens=counts["cached"],
            generated_tokens=self._generated_tokens,
            preemptions=counts["preemptions"] + scheduler.preemptions,
            drafted=counts["drafted"],
            accepted=counts["accepted"],
            flops=self._executor.flops,
        )

    def stream(self, prompt: Prompt, sampling: Sampling | None = None, **options: Any) -> Iterator[Delta]:
        """One request's deltas as they come. Leaving early aborts it."""
        sampling, ids = self._sampling(sampling, options), self.encode(prompt)
        self.check(ids, sampling)
        return self._serve([(ids, sampling)], whole=False)

    def generate(
        self,
        prompts: str | collections.abc.Sequence[Prompt],
        sampling: Sampling | collections.abc.Sequence[Sampling] | None = None,
        **options: Any,
    ) -> list[Delta]:
        """Whole completions, `n` for each prompt, in order. `sampling` is for all prompts, or a list for each."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        each = sampling if isinstance(sampling, collections.abc.Sequence) else [sampling] * len(prompts)
        if len(each) != len(prompts):
            raise StokerError(f"There are {len(prompts)} prompts and {len(each)} samplings.")
        pairs = [(prompt, self._sampling(own, options)) for prompt, own in zip(prompts, each, strict=True)]
        return sorted(self._serve(pairs, whole=True), key=lambda delta: (delta.request, delta.index))

    def _serve(self, prompts: collections.abc.Sequence[tuple[Prompt, Sampling]], whole: bool) -> Iterator[Delta]:
        """Other callers may step the engine too, so these requests' deltas wait in a queue of their own."""
        requests: list[int] = []
        queue: list[Delta] = []
        unfinished = sum(sampling.n for _, sampling in prompts)
        try:
            with self._lock:
                group = object()
                for prompt, sampling in prompts:
                    request = self.add(prompt, sampling, group=group)
                    requests.append(request)
                    self._output_queues[request] = queue
                    for sequence in self._requests[request]:
                        self._completions[sequence].whole = whole
            while unfinished:
                with self._lock:
                    if not (queue or any(request in self._requests for request in reversed(requests))):
                        raise StokerError("The request was aborted, or dropped by a step that failed.")
                    if not queue:
                        self._step()
                    arrived = queue.copy()
                    queue.clear()
                for delta in arrived:
                    if delta.finish == "error":
                        raise StokerError(NOT_FINITE)
                    if delta.finish:
                        unfinished -= 1
                    yield delta
        finally:
            for request in requests:
                self.abort(request)
                del self._output_queues[request]
