"""The training methods, and how a run's method is chosen among them.

Each module here registers a subclass of `base.TrainingMethod`. `train.method` names one. Its default, `auto`, is the
built-in method whose own settings are given, or else the one that takes the run's data. A plug-in is never the default.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker.config import Section
from stoker.errors import StokerError
from stoker.registry import METHODS

if TYPE_CHECKING:
    from stoker.data import Dataset
    from stoker.training.methods.base import TrainingMethod
    from stoker.training.settings import RunSettings

AUTO = "auto"


def method_named(name: str) -> type["TrainingMethod"]:
    from stoker.training.methods.base import TrainingMethod  # which imports the settings, as they do this module

    method = METHODS[name]
    if not (isinstance(method, type) and issubclass(method, TrainingMethod)):
        raise StokerError(f"The method '{name}' must be a subclass of stoker.plugin.TrainingMethod.")
    if method.Options and not issubclass(method.Options, Section):
        raise StokerError(f"The Options of the method '{name}' must be a subclass of stoker.plugin.Section.")
    return method


def built_in_methods() -> dict[str, type["TrainingMethod"]]:
    return {name: METHODS[name] for name in METHODS if not METHODS.is_plugin(name)}


def options_section(method: type["TrainingMethod"]) -> str | None:
    """The section of the settings that holds `method.Options`. A subclass that inherits them shares their section."""
    names = {registered: name for name, registered in METHODS.items()}
    for owner in reversed(method.__mro__):
        if method.Options and owner in names and getattr(owner, "Options", None) is method.Options:
            return str(vars(owner).get("section", names[owner]))
    return None


def requested_method(table: Mapping[str, Any]) -> str:
    """The method that some settings ask for, whether or not they are validated. `auto` leaves it to the data."""
    train = table.get("train")
    name = train.get("method") if isinstance(train, Mapping) else None
    if name not in (None, AUTO):
        return str(name)
    for name, method in built_in_methods().items():
        key = options_section(method)
        given = table.get(key) if key else None
        if not (method.Options and isinstance(given, Mapping)):
            continue
        if method.Options.parse(given, f"{key}.").model_dump(exclude_defaults=True):
            return name
    return AUTO


def default_method(data: "Dataset") -> str:
    """The built-in method that this data asks for."""
    priorities = {name: method.priority for name, method in built_in_methods().items() if method.accepts(data)}
    return max(priorities, key=priorities.__getitem__)


def method_name(settings: "RunSettings", data: "Dataset") -> str:
    name = requested_method(settings.model_dump())
    return default_method(data) if name == AUTO else name


def method_class(settings: "RunSettings", data: "Dataset") -> type["TrainingMethod"]:
    return method_named(method_name(settings, data))
