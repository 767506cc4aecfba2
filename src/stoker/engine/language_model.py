"""A model with its tokenizer, ready to write one text at a time, or to hold a chat."""

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stoker.corpus import Source
from stoker.engine.engine import ContextError, Engine
from stoker.engine.loading import LoadedModel, Prompt, open_on
from stoker.engine.output import TextStream
from stoker.engine.sampling import Sampling, child_seed, with_defaults
from stoker.errors import StokerError
from stoker.kernels.backend import use
from stoker.messages import log
from stoker.model import eval_mode

DEFAULTS = {"max_tokens": 200, "temperature": 0.8}
_ONE_REQUEST = {"engine.max_sequences": 1, "engine.prefix_cache": False}
_engines: "WeakKeyDictionary[LanguageModel, tuple[list[object], Engine]]" = WeakKeyDictionary()
_building = threading.Lock()


class LanguageModel(LoadedModel):
    """For many prompts at once, or for speculation, give it to an `Engine`."""

    @property
    def _engine(self) -> Engine:
        """A new one whenever the weights have moved, since its cache and its CUDA graphs are tied to them."""
        # A copy, so that the engine does not keep this model alive.
        own = LoadedModel(self.transformer, self.tokenizer, self.kernels, self.generation_config)
        key: list[object] = [
            self.transformer,
            self.tokenizer,
            self.kernels,
            self.generation_config,
            *((weight.data_ptr(), weight.dtype) for weight in self.network.parameters()),
        ]
        with _building:
            if self not in _engines or _engines[self][0] != key:
                _engines.pop(self, None)  # its memory first
                _engines[self] = key, Engine(own, settings=_ONE_REQUEST)
            return _engines[self][1]

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """(len(ids), vocabulary): row i scores the token that follows ids[i]."""
        spec = self.network.spec
        most = spec.context if spec.positions == "learned" else math.inf
        if not 0 < len(ids) <= most or not all(0 <= token < spec.vocab_size for token in ids):
            raise StokerError(f"logits needs from 1 to {most} token ids, each below {spec.vocab_size}.")
        with use(self.kernels), eval_mode(self.network):
            return self.network(torch.tensor([list(ids)], device=self.device))[0]

    def generate(self, prompt: Prompt = "", **options: Any) -> str:
        """The continuation of `prompt`, up to `max_tokens` (200) tokens or the end of a document.

        `options` are fields of `Sampling`, such as `temperature` (0.8), `top_k`, `top_p`, `seed` and `stop`.
        The model's own sampling defaults hold for those that are not given.
        """
        return "".join(self.stream(prompt, **options))

    def stream(self, prompt: Prompt = "", **options: Any) -> Iterator[str]:
        """`generate`, in pieces as they are written. A bad argument raises here, not on the first piece."""
        engine = self._engine
        return write(engine, prompt, with_defaults(DEFAULTS | engine.sampling_defaults, options))


def write(engine: Engine, prompt: Prompt, sampling: Sampling) -> Iterator[str]:
    """One completion's text, in pieces. Unlike a request to the engine, it may go on past the context."""
    if sampling.n > 1 or sampling.logprobs is not None or sampling.prompt_logprobs:
        raise StokerError("This gives one text and nothing else. For n and logprobs, use Engine.generate.")
    ids, most = engine.encode(prompt), engine.context - 1
    if len(ids) > most:
        log.warning("The prompt has %d tokens, and the model sees only the last %d.", len(ids), most)
    engine.check(ids[-most:], sampling.model_copy(update={"max_tokens": None}))
    return filter(None, _pieces(engine, ids[-most:], sampling))


def _pieces(engine: Engine, window: list[int], sampling: Sampling) -> Iterator[str]:
    text, seed = TextStream(engine.tokenizer, window, sampling.stop), sampling.seed
    ends = sampling.end_ids(engine.tokenizer)
    left = engine.context - len(window) if sampling.max_tokens is None else sampling.max_tokens
    for turn in count():
        max_tokens = min(left, engine.context - len(window))
        left -= max_tokens
        for delta in engine.stream(window, sampling, max_tokens=max_tokens, stop=(), seed=seed):
            window += delta.tokens
            for token in delta.tokens:
                if not (token in ends or text.stopped):
                    yield text.push(token)
            if text.stopped or delta.finish == "stop":
                left = 0
                break
        if not left:
            break
        # Positions start again, so the cache does too, and the noise must not. Keeping half makes that rare.
        window, seed = window[-(engine.context // 2) :], child_seed(seed, turn)
    yield text.rest()


class Conversation:
    """A chat that remembers its turns. When the context runs short, the oldest are dropped.

    `options` are fields of `Sampling`.
    """

    def __init__(self, engine: Engine, system: str | None = None, **options: Any) -> None:
        defaults = {"temperature": DEFAULTS["temperature"]} | engine.sampling_defaults
        self._engine, self._sampling = engine, with_defaults(defaults, options)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[dict[str, str]] = []

    def reply(self, message: str) -> Iterator[str]:
        """The reply in pieces. If the caller leaves early, it is remembered as far as it came."""
        engine, sampling = self._engine, self._sampling
        turns, ids = self._fit([*self.turns, {"role": "user", "content": message}])
        deltas = engine.stream(
            ids,
            sampling,
            max_tokens=min(sampling.max_tokens or engine.context, engine.context - len(ids)),
            stop=(*sampling.stop, *engine.tokenizer.chat_stops),
            seed=child_seed(sampling.seed, len(self.turns)),
        )
        answer = {"role": "assistant", "content": ""}
        self.turns = [*turns, answer]
        for delta in deltas:
            text = delta.text if answer["content"] else delta.text.lstrip()
            answer["content"] += text
            yield text

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        context, dropped = self._engine.context, 0
        room = context - min(self._sampling.max_tokens or context, context // 4)
        while True:
            ids = self._engine.tokenizer.encode_chat([*self._system, *turns[dropped:]])
            if len(ids) <= room or dropped == len(turns) - 1:
                break
            dropped += 2
        if len(ids) >= context:
            raise ContextError(f"The message makes {len(ids):,} tokens, and the context is {context:,}. Shorten it.")
        if dropped:
            log.warning("The context is full, so the model no longer sees the oldest turns.")
        return turns[dropped:], ids


def load(model: Source, *, device: str = "auto", precision: str = "auto", kernels: str = "auto") -> LanguageModel:
    """Load a run folder (its best checkpoint), a checkpoint, a Hugging Face folder or a hub name."""
    loaded = open_on(model, device, precision, kernels)
    return LanguageModel(loaded.transformer, loaded.tokenizer, loaded.kernels, loaded.generation_config)
