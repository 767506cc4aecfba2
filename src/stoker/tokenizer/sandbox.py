"""Jinja's sandbox, with bounds on the work that a template may do.

Jinja keeps a template away from Python's insides, but lets it loop for ever or fill the memory. Here every loop, call,
filter and operator draws on a budget. One that can make a large value from small ones pays before it runs.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from stoker.errors import StokerError

# What any chat may take. A long one gets more: see `_Budget._extend`.
_STEPS = 100_000  # turns of loops, filters, and the items of lists that are made
_STEPS_OF_A_CALL = 10
_CHARACTERS = 2**25  # of all the strings that are made on the way
_OUTPUT = 2**20  # characters
_SECONDS = 4.0  # of the processor, for slow steps such as searches of long strings
_INTEGER_BITS = 4096

_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "tojson", "batch", "slice", "to_bytes"}
_WIDTH = re.compile(r"(?:%[-+ #]*|\{[^{}:]*:[^{}\d]*)(\d*)\.?(\d*)")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class OverBudgetError(StokerError):
    """A template has done more work than any sound one needs."""


class _Budget:
    """What is left to one rendering of `variables`."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.steps, self.characters, self.output = _STEPS, _CHARACTERS, _OUTPUT
        self._deadline = time.thread_time() + _SECONDS
        self._variables: Mapping[str, Any] | None = variables

    def step(self) -> None:
        self.steps -= 1
        if self.steps < 0 or not self.steps % 32:
            self.check()

    def pay(self, value: Any, times: int = 1) -> None:
        """For a string or a container, with all that it holds."""
        if isinstance(value, str | bytes):
            self.characters -= len(value) * times
        elif isinstance(value, list | tuple | dict):
            self.steps -= len(value) * times
            for item in value.values() if isinstance(value, dict) else value:
                self.pay(item, times)
        if self.characters < 0 or self.steps < 0:
            self.check()

    def check(self) -> None:
        if self.characters < 0 or self.output < 0:
            problem = "makes far more text than these messages hold"
        elif self.steps < 0 or time.thread_time() > self._deadline:
            problem = "takes far more steps than these messages need, as an endless loop does"
        else:
            return
        if self._variables is None:
            raise OverBudgetError(f"The chat template {problem}. Mend it, or give another with --chat-template.")
        self._extend(self._variables)
        self.check()

    def _extend(self, variables: Mapping[str, Any]) -> None:
        """Once, by the size of the chat. Published templates look at all the messages again for each message."""
        self._variables = None
        size, count = len(repr(variables)), min(len(variables["messages"]), 2000)
        self.steps += 8 * size + 1000 * count
        self.characters += size * (64 + min(count, 500))
        self.output += 16 * size
        self._deadline += size * 1e-5 + count * 5e-3


_BUDGET = ContextVar[_Budget]("budget")  # unset while compiling, so Jinja folds no filter or operator into a constant


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    budget = _BUDGET.get()
    for item in items:
        budget.step()
        yield item


def _paid(value: Any) -> Any:
    _BUDGET.get().pay(value)
    return value


def _pay_ahead(name: str, arguments: Sequence[Any]) -> None:
    """For a filter or method whose result can be much larger than its arguments, of which the first is its subject."""
    subject, others = arguments[0], arguments[1:]
    texts = [other for other in others if isinstance(other, str)]
    largest = max([0, *(abs(other) for other in others if isinstance(other, int))])
    if name in _PADDING:
        places = 1 + sum(map(str(subject).count, "\n\t,")) if largest or texts else 0
        size = places * max([largest, *map(len, texts)])
    elif name == "replace" and len(texts) > 1:
        size = str(subject).count(texts[0]) * len(texts[1])
    elif name == "join" and others:
        size = len(subject) * len(others[0])
    elif name in ("format", "format_map") and isinstance(subject, str):
        size = sum(int(digits[:18] or 0) for width in _WIDTH.findall(subject) for digits in width)
        if "*" in subject or re.search(r"\{[^}]*\{", subject):  # the width is an argument
            size += largest
    else:
        return
    _BUDGET.get().pay(" ", size)


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters its context first

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        budget = _BUDGET.get()
        budget.step()
        if name == "join":
            args = (*args[:first], list(args[first]), *args[first + 1 :])
        if kwargs or len(args) > first + 1:
            _pay_ahead(name, [*args[first:], *kwargs.values()])
        result = function(*args, **kwargs)
        if isinstance(result, str):
            budget.pay(result)
        elif isinstance(result, list):
            budget.pay("8 bytes.", len(result))
        return result

    return bounded


class _Metering(NodeTransformer):
    """Passes what a loop goes through, and each value that the template's syntax builds, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("counted items", node.iter)
        builds = isinstance(node, nodes.List | nodes.Dict | nodes.Concat | nodes.Tuple)
        if builds and getattr(node, "ctx", "load") == "load":
            return self._through("paid value", node)
        return node

    @staticmethod
    def _through(name: str, node: nodes.Node) -> nodes.Node:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, extensions: Sequence[type[Extension]], filters: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        del self.globals["lipsum"]
        self.filters = {name: _bounded_filter(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"counted items": _counted, "paid value": _paid}  # names that no template can spell

    def compile_tree(self, tree: nodes.Template) -> jinja2.Template:
        return self.from_string(_Metering().visit(tree).set_environment(self))

    def render(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        budget = _Budget(variables)
        previous = _BUDGET.set(budget)
        try:
            text = template.render(variables)
        finally:
            _BUDGET.reset(previous)
        budget.output -= len(text)
        if budget.output < 0:
            budget.check()
        return text

    def concat(self, pieces: Iterable[str]) -> str:  # type: ignore[override]
        """Jinja joins the output of the template with this, and that of each macro and block."""
        budget, kept = _BUDGET.get(), []
        for piece in pieces:
            budget.characters -= len(piece)
            if budget.characters < 0:
                budget.check()
            kept.append(piece)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:  # as Jinja would, without raising on the way
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget = _BUDGET.get()
        budget.steps -= _STEPS_OF_A_CALL
        budget.check()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            if method.__name__ == "join":
                args = tuple(list(items) for items in args)
            _pay_ahead(method.__name__, [subject, *args, *kwargs.values()])
        if isinstance(function, jinja2.runtime.LoopContext) and args:  # a recursive loop
            args = (_counted(args[0]), *args[1:])
        result = super().call(context, function, *args, **kwargs)
        if isinstance(result, range):
            budget.pay("8 bytes.", len(result))
        else:
            budget.pay(result)
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _INTEGER_BITS:
                raise OverflowError("it makes a number that is too large")
        elif operator == "*":
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(times, int):
                budget.pay(repeated, max(times, 0))
        elif operator == "%":
            _pay_ahead("format", [left, *(right if isinstance(right, tuple) else [right])])
        elif operator == "+" and isinstance(left, list | tuple) and isinstance(right, list | tuple):
            budget.pay(min(left, right, key=len))  # a list that grows item by item pays for each item once
        result = self.binop_table[operator](left, right)
        if isinstance(result, str | bytes | list | tuple):
            budget.characters -= len(result)
            if budget.characters < 0:
                budget.check()
        return result
