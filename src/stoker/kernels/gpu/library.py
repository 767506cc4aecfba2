"""Registers a function that launches kernels as a PyTorch operator, which `torch.compile` treats as one opaque call.

`torch.library.custom_op` does the same, but the first call of such an operator imports `torch._dynamo`, which takes
seconds. The operators here import it only if the program does.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("stoker", "FRAGMENT")


class CustomOp(Generic[Arguments, Result]):
    """The operator `torch.ops.stoker.<name>`. Its schema comes from the function's annotations."""

    def __init__(
        self, name: str, function: Callable[Arguments, Result], fake: Callable[..., Any], mutates: Sequence[str]
    ) -> None:
        self._function = function
        self._untraced: Callable[..., Result] | None = None
        self._setup_context: Callable[..., None] | None = None
        self._backward: Callable[..., Any] | None = None

        schema = torch.library.infer_schema(function, mutates_args=mutates, op_name=name)
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        self._operator = getattr(torch.ops.stoker, name).default
        torch.library.register_fake(self._operator, fake, lib=_LIBRARY)
        self._mutated = [function.__code__.co_varnames.index(argument) for argument in mutates]
        if not mutates:
            # Without a formula of any kind, PyTorch would only warn, and leave the gradient out.
            torch.library.register_autograd(self._operator, self._differentiate, setup_context=self._save, lib=_LIBRARY)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._operator(*args, **kwargs)

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        """The arguments are those of `torch.library.register_autograd`."""
        self._backward = backward
        self._setup_context = setup_context

    def _run(self, *args: Any) -> Result:
        for index in self._mutated:
            if args[index] is not None:  # autograd cannot see a kernel's writes
                torch.autograd.graph.increment_version(args[index])
        function: Callable[..., Result] = self._function
        if "torch._dynamo" in sys.modules:  # after a graph break, it would otherwise trace the launch itself
            if self._untraced is None:
                self._untraced = torch.compiler.disable(function)
            function = self._untraced
        return function(*args)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if self._setup_context is not None:
            self._setup_context(ctx, inputs, output)

    def _differentiate(self, ctx: Any, *grad_outputs: Any) -> Any:
        if self._backward is None:
            raise RuntimeError(f"{self._operator} has no gradient")
        return self._backward(ctx, *grad_outputs)


def custom_op(
    name: str, fake: Callable[..., Any] = lambda *_: None, mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], CustomOp[Arguments, Result]]:
    """A decorator that makes a `CustomOp`. `mutates` names the arguments that the function writes to.

    `fake` takes the same arguments, and returns results of the right shapes without computing them. A function that
    returns nothing needs none.
    """
    return lambda function: CustomOp(name, function, fake, mutates)
