"""The door through which layers, families, optimizers, methods and callbacks enter, Stoker's own and users' alike.

Settings and stored runs hold only the names of parts. Code comes from Stoker's own packages and from the plug-in files
that a command names, and never from anything that was stored.
"""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any, TypeVar

from stoker.errors import StokerError

Part = TypeVar("Part")


class UnknownPartError(StokerError):
    """No part of that name is registered."""


class Registry(Mapping[str, Any]):
    """The parts of one kind, by name. Stoker's own are imported from `package` when they are first asked for."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package = package
        self._parts: dict[str, Any] = {}

    def add(self, name: str, part: Any) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise StokerError(f"The {self.kind} {name!r} needs a name of lower-case letters, digits and underscores.")
        if not _is_built_in(part) and name in self and _is_built_in(self[name]):
            raise StokerError(f"Stoker has its own {self.kind} '{name}'. Register yours under another name.")
        self._parts[name] = part

    def is_plugin(self, name: str) -> bool:
        return not _is_built_in(self[name])

    def plugins(self) -> dict[str, Any]:
        """The parts that users have registered."""
        return {name: part for name, part in self._parts.items() if not _is_built_in(part)}

    def __contains__(self, name: object) -> bool:
        # Most parts are in a module of their own name, so a run imports only those that it uses.
        if name not in self._parts:
            for module in sorted(self._modules, key=lambda module: module != name):
                import_module(f"{self._package}.{module}")
                if name in self._parts:
                    break
        return name in self._parts

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UnknownPartError(
                f"There is no {self.kind} '{name}'. If it comes from a plug-in, pass that file as --plugin FILE.py. "
                f"Otherwise choose from: {', '.join(self)}."
            )
        return self._parts[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is `get`)

    def __iter__(self) -> Iterator[str]:
        for module in self._modules:
            import_module(f"{self._package}.{module}")
        return iter(sorted(self._parts))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @cached_property
    def _modules(self) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(import_module(self._package).__path__)]


MIXERS = Registry("mixer", "stoker.model.layers")
FEED_FORWARDS = Registry("feed_forward", "stoker.model.layers")
FAMILIES = Registry("family", "stoker.interop.families")
OPTIMIZERS = Registry("optimizer", "stoker.optim.rules")
METHODS = Registry("method", "stoker.training.methods")
CALLBACKS = Registry("callback", "stoker.training.callbacks")
REGISTRIES = {each.kind: each for each in (MIXERS, FEED_FORWARDS, FAMILIES, OPTIMIZERS, METHODS, CALLBACKS)}

_plugin_files: list[Path] = []


def register(kind: str, name: str) -> Callable[[Part], Part]:
    """A decorator that makes a class available in the settings as `name`.

    `kind` is "mixer", "feed_forward", "family", "optimizer", "method" or "callback".
    """
    if kind not in REGISTRIES:
        raise StokerError(f"There is no kind of part {kind!r}. Choose from: {', '.join(REGISTRIES)}.")

    def add(part: Part) -> Part:
        REGISTRIES[kind].add(name, part)
        return part

    return add


def load_plugins(files: Iterable[str | os.PathLike[str]]) -> None:
    """Run each Python file once, so that it registers its parts. It may import the modules that lie beside it."""
    for file in files:
        path = Path(file).expanduser().resolve()
        if path in _plugin_files:
            continue
        if not path.is_file():
            raise StokerError(f"--plugin {os.fspath(file)} is not a file. Give the path of a Python file.")
        loader = SourceFileLoader(f"stoker_plugin_{len(_plugin_files)}", str(path))
        spec = spec_from_loader(loader.name, loader)
        assert spec is not None
        module = sys.modules[loader.name] = module_from_spec(spec)
        sys.path.append(str(path.parent))
        loader.exec_module(module)
        _plugin_files.append(path)


def plugin_files() -> list[str]:
    """The files that `load_plugins` has run in this process, in order."""
    return [str(path) for path in _plugin_files]


def _is_built_in(part: Any) -> bool:
    return (getattr(part, "__module__", None) or "").partition(".")[0] == "stoker"
