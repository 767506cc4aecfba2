"""The user's reward: finding it, calling it, and checking what it returns."""

import inspect
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from stoker.engine.user_code import guarded, locate, read_function
from stoker.errors import StokerError
from stoker.scoring.answers import AnswerKey, uses_decimal_comma
from stoker.training.prompts import Prompt

Function = Callable[..., Any]  # of a prompt, a completion, and any of the record's fields by name. Higher is better.

BUILT_IN = "answer"
_LARGEST = 1e30


def _references(answer: Any) -> list[str]:
    return [str(each) for each in (answer if isinstance(answer, list) else [answer])]


def has_the_answer(prompt: str, completion: str, answer: Any, *, decimal_comma: bool | None = None) -> bool:
    return AnswerKey(_references(answer), prompt, decimal_comma=decimal_comma).accepts(completion)


def name_of(reward: str | Function) -> str:
    """By which a run knows its reward. It is not the code, so a function that fails can be repaired in mid-run."""
    if not isinstance(reward, str):
        if not callable(reward):
            raise StokerError(f"The reward is a function or 'FILE.py:NAME', and not {reward!r:.60}.")
        return getattr(reward, "__name__", type(reward).__name__) + "()"
    return reward if reward == BUILT_IN else "{}:{}".format(*locate(reward, "--reward"))


@lru_cache(1)
def _read(address: str, source: bytes) -> Function:
    """Planning and training both want it, and the file may do slow work. An edited one is run again."""
    return read_function(address, "--reward")


def _as_argument(field: str) -> str:
    return re.sub(r"\W+", "_", field.strip()).lower()


class Reward:
    def __init__(self, name: str, function: Function | None = None) -> None:
        """`function` is one that was given from Python."""
        if function is None:
            function = has_the_answer if name == BUILT_IN else _read(name, locate(name, "--reward")[0].read_bytes())
        self._who, self._function = f"The reward {name}", function
        try:
            signature = inspect.signature(function)
            bound = signature.bind_partial("prompt", "completion").arguments
        except (TypeError, ValueError):
            raise StokerError(f"{self._who} must take a prompt and a completion as its first arguments.") from None
        others = [each for each in signature.parameters.values() if each.name not in bound]
        self._named = [each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in others)
        self._taken = set(bound)

    def survey(self, prompts: Iterable[Prompt]) -> None:
        """The built-in reward finds how the whole file writes its numbers, as `stoker eval` does."""
        if self._function is has_the_answer:
            answers = (each for prompt in prompts for each in _references(self.arguments(prompt)["answer"]))
            self._function = partial(has_the_answer, decimal_comma=uses_decimal_comma(answers))

    def takes(self, field: str) -> bool:
        return self._takes_all or _as_argument(field) in {each.name.lower() for each in self._named}

    def arguments(self, prompt: Prompt) -> dict[str, Any]:
        """The record's fields that the function asks for. "Final Answer" is the argument `final_answer`."""
        fields = {_as_argument(name): value for name, value in prompt.fields.items()}
        chosen = {name: value for name, value in fields.items() if self._takes_all and name not in self._taken}
        for wanted in self._named:
            if (value := fields.get(wanted.name.lower())) is not None:
                chosen[wanted.name] = value
            elif wanted.default is wanted.empty:
                raise StokerError(
                    f"{self._who} needs the field '{wanted.name}', and {prompt.where}, has no value for it. "
                    f"Its fields are: {', '.join(name[:60] for name in list(prompt.fields)[:40]) or 'none'}."
                )
        return chosen

    def __call__(self, prompt: Prompt, completion: str) -> float:
        try:
            given = guarded(self._who, self._function, prompt.text, completion, **self.arguments(prompt))
            with suppress(TypeError, ValueError, RuntimeError, OverflowError):
                if not isinstance(given, str | bytes) and abs(number := float(given)) < _LARGEST:
                    return number
            raise StokerError(f"{self._who} must return one finite number, and it returned {given!r:.80}")
        except StokerError as error:
            raise StokerError(
                f"{error}. That was for {prompt.where}, and the completion {completion!r:.200}. "
                "Repair the function, and the same command continues from the last checkpoint."
            ) from None
