"""Settings arrive as layers of nested tables: a preset, a file, then flags. Later layers win."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from stoker.errors import StokerError

Table = dict[str, Any]

_PRESETS = files("stoker.config") / "presets"


def presets() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in _PRESETS.iterdir())


def preset(name: str) -> Table:
    if name not in presets():
        raise StokerError(f"There is no preset '{name}'. Choose from: {', '.join(presets())}.")
    return tomllib.loads((_PRESETS / f"{name}.toml").read_text(encoding="utf-8"))


def read_toml(path: Path) -> Table:
    from stoker.charsets import guess_encoding

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise StokerError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    text = raw.decode(guess_encoding(raw, ["cp1252"]) or "latin_1", "replace").removeprefix("\ufeff")
    try:
        return nest(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except tomllib.TOMLDecodeError as error:
        raise StokerError(f"The settings file {path} is not valid TOML: {error}.") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split 'section.key=value'. The value is TOML if it parses as such, and a string otherwise."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise StokerError(f"--set needs section.key=value, as in optimizer.lr=0.01, but got '{text}'.")
    if value.lower() in ("none", "null"):
        return key, None
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        both_tables = isinstance(below, Mapping) and isinstance(value, Mapping)
        merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def nest(values: Mapping[str, Any]) -> Table:
    """{'a.b': 1} becomes {'a': {'b': 1}}. Tables that are already nested pass through."""
    nested: Table = {}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        nested = merge(nested, value)
    return nested


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
