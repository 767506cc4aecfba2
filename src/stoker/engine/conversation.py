"""A chat that remembers its turns."""

from collections.abc import Iterator
from typing import Any

from stoker.engine.core import ContextError, Engine
from stoker.engine.defaults import with_defaults
from stoker.engine.language_model import DEFAULTS
from stoker.engine.sampling import child_seed
from stoker.messages import log


class Conversation:
    """`options` are fields of `Sampling`. When the context runs short, the model no longer sees the oldest turns."""

    def __init__(self, engine: Engine, system: str | None = None, **options: Any) -> None:
        defaults = {"temperature": DEFAULTS["temperature"]} | engine.sampling_defaults
        self._engine, self._sampling = engine, with_defaults(defaults, options)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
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
        self.turns = [*turns, answer := {"role": "assistant", "content": ""}]
        for delta in deltas:
            text = delta.text if answer["content"] else delta.text.lstrip()
            answer["content"] += text
            yield text

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int]]:
        context, dropped = self._engine.context, 0
        room = context - min(self._sampling.max_tokens or context, context // 4)
        while len(ids := self._engine.tokenizer.encode_chat([*self._opening, *turns[dropped:]])) > room:
            if dropped == len(turns) - 1:
                break
            dropped += 2
        if len(ids) >= context:
            raise ContextError(f"The message makes {len(ids):,} tokens, and the context is {context:,}. Shorten it.")
        if dropped:
            log.warning("The context is full, so the model no longer sees the oldest turns.")
        return turns[dropped:], ids
