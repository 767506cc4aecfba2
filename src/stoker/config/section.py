"""The base class of all settings: frozen, typed, and strict about unknown keys."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from stoker.errors import StokerError


class _Options(dict[str, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


# A plug-in's own settings, which Stoker stores and does not read. An empty table is not stored.
Options = Annotated[
    Mapping[str, JsonValue],
    AfterValidator(_Options),
    Field(exclude_if=lambda options: not options),
]
NO_OPTIONS: Options = _Options()


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, values: Any) -> Any:
        """Unless "none" is one of the key's choices."""
        if not isinstance(values, Mapping):
            return values
        optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
        optional -= {name for name, field in cls.model_fields.items() if isinstance(field.default, Section)}
        named = {name: "none" for name, field in cls.model_fields.items() if "none" in get_args(field.annotation)}
        values = {key: named.get(key) if value is None else value for key, value in values.items()}
        return {key: value for key, value in values.items() if value is not None or key not in optional}

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`, turning the first problem into one message that names the key."""
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            problems = invalid.errors()
            problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
        key = prefix + ".".join(str(part) for part in problem["loc"])
        value = problem["input"]
        if problem["type"] == "extra_forbidden":
            while isinstance(value, Mapping) and value:
                name, value = next(iter(value.items()))
                key += f".{name}"
            raise StokerError(f"Unknown setting '{key}'. {_suggest(key, list(cls.key_names(prefix)))}")
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "model_type":
            raise StokerError(f"'{key}' is a section of settings. Set one of its keys, as {key}.KEY=VALUE.")
        if isinstance(value, Mapping) and problem["type"] == "value_error":  # a rule that spans several keys
            raise StokerError(reason)
        raise StokerError(f"Setting {key}={value!r} is not valid: {reason[0].lower()}{reason[1:]}.")

    @classmethod
    def key_names(cls, prefix: str = "") -> Iterator[str]:
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from field.annotation.key_names(f"{prefix}{name}.")
            else:
                yield prefix + name

    def derive(self, name: str, value: Any) -> None:
        """Fill a field that was left at 0 or None. Only a validator may call this."""
        if not getattr(self, name):
            self.__dict__[name] = value


def _suggest(key: str, known: list[str]) -> str:
    leaf = key.rsplit(".", 1)[-1]
    same_leaf = [name for name in known if name.rsplit(".", 1)[-1] == leaf]
    nearest = difflib.get_close_matches(key, same_leaf or known, n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'? docs/reference/settings.md lists them all."
