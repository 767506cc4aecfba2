"""What keeps the start of a command short: names that load on first use, and fewer runs of the garbage collector."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

RARE_THRESHOLD = 200_000  # new objects between two runs of the garbage collector


def lazy_names(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which takes each name from its submodule in `modules` when it is asked for."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return load


@contextmanager
def rare_collection() -> Iterator[None]:
    """For a block that makes many objects that last, as importing PyTorch or Numba and parsing a vocabulary do.

    At Python's usual threshold, a third of its time goes to the garbage collector, which walks them again and again.
    """
    before = gc.get_threshold()
    gc.set_threshold(RARE_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def import_for_command(module: str) -> None:
    """Import what a command runs on. All that exists by then lasts, so later collections and the exit pass it over."""
    with rare_collection():
        import_module(module)
        gc.freeze()
