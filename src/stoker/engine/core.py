"""The engine: `add`, `abort` and `step`."""

import collections.abc
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

from stoker import config, hardware
from stoker.config import Section
from stoker.corpus import Source
from stoker.engine.defaults import usable_defaults, with_defaults
from stoker.engine.executor import Executor, Launched
from stoker.engine.loading import LOOKUP, LoadedModel, Prompt, draft_network, open_on, prompt_ids
from stoker.engine.output import Delta, Finish, Logprob, TextStream
from stoker.engine.sampling import Sampling, child_seed
from stoker.engine.scheduler import ScheduledChunk, Scheduler
from stoker.engine.sequences import Sequence
from stoker.engine.settings import EngineSettings
from stoker.errors import StokerError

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
class _Choice:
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
        self._ids, self._counts = count(), defaultdict[str, int](int)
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
        self._choices: dict[Sequence, _Choice] = {}
        self._requests: dict[int, list[Sequence]] = {}
        self._in_flight: Launched | None = None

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
        wanted = 1 if sampling.max_tokens is None else sampling.max_tokens
        if len(ids) + wanted > self.context:
            raise ContextError(
                f"The prompt's {len(ids):,} tokens and {wanted:,} more do not fit the context of {self.context:,}. "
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
        limit = self.context if sampling.max_tokens is None else length + max(1, sampling.max_tokens)
        shared = sampling.n > 1 and not self.model.transformer.spec.recurrent
        salt = b"" if self.settings.prefix_cache else request.to_bytes(8) if shared else None
        wanted = 0 if sampling.prompt_logprobs else length - 1
        with self._lock:
            queue, sequences = self._scheduler.queue, []
            own_group = queue.group(object() if group is None else group)
            for index in range(sampling.n):
                seed = child_seed(sampling.seed, index)
                sequence = Sequence(
                    list(ids), length, limit, sampling, seed, salt, length, wanted, sampling.reshapes, own_group
                )
                text = TextStream(self.tokenizer, ids, sampling.stop)
                self._choices[sequence] = _Choice(request, index, text, sampling.end_ids(self.tokenizer))
                sequences.append(sequence)
            self._requests[request] = sequences
            queue.add(own_group, sequences)
        return request

    def abort(self, request: int) -> None:
        with self._lock:
            if self._stepping:  # the garbage collector has closed a stream
                return self._aborted.append(request)
            self._unread = [delta for delta in self._unread if delta.request != request]
            for sequence in list(self._requests.get(request, ())):
                self._end(sequence)

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._unread)

    @property
    def step_tokens_planned(self) -> int:
        """The tokens of the step that is running, or of the last one. Another thread may read it during a step."""
        return self._scheduler.planned_tokens

    def step(self) -> list[Delta]:
        """Run one batch, and return what is new for the requests of `add`. If it raises, every request is dropped.

        With `engine.overlap` the results are those of the batch before, which ran while this one was planned.
        """
        with self._lock:
            self._advance()
            deltas, self._unread = self._unread, []
        return deltas

    def _advance(self) -> None:
        try:
            self._stepping = True
            scheduled = self._scheduler.schedule()
            launched = self._executor.launch(scheduled) if scheduled.chunks else None
            if self._overlaps:
                launched, self._in_flight = self._in_flight, launched
            for delta in self._collect(launched) if launched else ():
                self._output_queues.get(delta.request, self._unread).append(delta)
        except BaseException:
            self._counts["preemptions"] += self._scheduler.preemptions
            self._reset()
            raise
        finally:
            self._stepping = False
        while self._aborted:
            self.abort(self._aborted.pop())

    def stats(self) -> EngineStats:
        scheduler, counts = self._scheduler, self._counts
        return EngineStats(
            len(scheduler.running),
            scheduler.queue.waiting,
            scheduler.pool.count,
            scheduler.pool.count - scheduler.pool.free,
            counts["prompt"],
            counts["cached"],
            counts["generated"],
            counts["preemptions"] + scheduler.preemptions,
            counts["drafted"],
            counts["accepted"],
            self._executor.flops,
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
        orders = [(prompt, self._sampling(own, options)) for prompt, own in zip(prompts, each, strict=True)]
        return sorted(self._serve(orders, whole=True), key=lambda delta: (delta.request, delta.index))

    def _serve(self, orders: collections.abc.Sequence[tuple[Prompt, Sampling]], whole: bool) -> Iterator[Delta]:
        """Other streams may step the engine too, so a request's deltas wait in its mail."""
        requests, mail, unfinished = list[int](), list[Delta](), sum(sampling.n for _, sampling in orders)
        try:
            with self._lock:
                group = object()
                for order in orders:
                    requests.append(self.add(*order, group=group))
                    self._output_queues[requests[-1]] = mail
                    for sequence in self._requests[requests[-1]]:
                        self._choices[sequence].whole = whole
            while unfinished:
                with self._lock:
                    if not (mail or any(request in self._requests for request in reversed(requests))):
                        raise StokerError("The request was aborted, or dropped by a step that failed.")
                    if not mail:
                        self._advance()
                    arrived, mail[:] = mail[:], []
                for delta in arrived:
                    if delta.finish == "error":
                        raise StokerError(NOT_FINITE)
                    unfinished -= delta.finish is not None
                    yield delta
        finally:
            for request in requests:
                self.abort(request)
                del self._output_queues[request]

    def _collect(self, launched: Launched) -> list[Delta]:
        drawn, following, logprobs, alternatives = launched.wait()

        def scored(pick: int, token: int, top: int | None) -> Logprob:
            mine, *others = logprobs[pick]
            return Logprob(token, mine, list(zip(alternatives[pick], others[: top or 0], strict=False)))

        deltas, stop, generated = [], 0, 0
        for chunk in launched.chunks:
            sequence, first, stop = chunk.sequence, stop, stop + chunk.num_logits
            if (choice := self._choices.get(sequence)) is None:  # it ended while this step ran
                continue
            top = sequence.sampling.logprobs
            if chunk.stop - chunk.num_logits < chunk.num_tokens - 1:  # some of its picks score the prompt
                start, first = first, stop - max(0, chunk.stop - chunk.num_tokens + 1)
                choice.prompt_logprobs += [scored(pick, following[pick], top) for pick in range(start, first)]
            if first == stop:
                continue
            if chunk.drafts:
                stop_at = next((at for at in range(first, stop - 1) if drawn[at] != following[at]), stop - 1) + 1
                self._accept(chunk, stop_at - first - 1)
            else:
                stop_at = stop
            delta = choice.gathered or self._open(chunk, choice)
            for pick in range(first, stop_at):
                token = drawn[pick]
                if token < 0 or sequence.sampling.max_tokens == 0:
                    delta.finish = "error" if token < 0 else "length"
                    break
                generated += 1
                if delta.logprobs is not None:
                    delta.logprobs.append(scored(pick, token, top))
                if self._take(sequence, choice, token, delta):
                    break
            if delta.finish:
                delta.text += choice.text.rest()
                delta.finish = "stop" if choice.text.stopped else delta.finish
                self._end(sequence)
            if delta.finish or not choice.whole:
                deltas.append(delta)
        self._counts["generated"] += generated
        return deltas

    def _accept(self, chunk: ScheduledChunk, guesses: int) -> None:
        self._counts["drafted"] += chunk.drafts
        self._counts["accepted"] += guesses
        self._scheduler.accept(chunk.sequence, guesses)

    def _open(self, chunk: ScheduledChunk, choice: _Choice) -> Delta:
        sequence, sampling = chunk.sequence, chunk.sequence.sampling
        logprobs: list[Logprob] | None = None if sampling.logprobs is None else []
        delta = Delta(choice.request, choice.index, [], "", None, logprobs, None, sequence.cached or 0)
        if chunk.num_tokens == sequence.prompt_length:
            delta.prompt_logprobs = choice.prompt_logprobs if sampling.prompt_logprobs else None
            if not choice.index:
                self._counts["prompt"] += sequence.prompt_length
                self._counts["cached"] += delta.cached
        if choice.whole:
            choice.gathered = delta
        return delta

    def _take(self, sequence: Sequence, choice: _Choice, token: int, delta: Delta) -> Finish | None:
        sequence.tokens.append(token)
        delta.tokens.append(token)
        if token in choice.end_ids:
            delta.finish = "stop"
        else:
            delta.text += choice.text.push(token)
            if choice.text.stopped or len(sequence.tokens) >= sequence.limit:
                delta.finish = "length"  # or, once the text is whole, "stop"
        return delta.finish

    def _end(self, sequence: Sequence) -> None:
        request = self._choices.pop(sequence).request
        self._scheduler.remove(sequence)
        self._requests[request].remove(sequence)
        if not self._requests[request]:
            del self._requests[request]
