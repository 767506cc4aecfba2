"""The Hugging Face families, a file each, and the choice of the one that expresses a spec.

A family subclasses `Family`, or more often `llama.LlamaLike`, and is registered with `@register("family", NAME)`.
"""

from collections.abc import Mapping
from typing import Any

from stoker.errors import StokerError
from stoker.interop.families.base import Architecture, Config, Family, GGUFArchitecture, UnsupportedError
from stoker.model import ModelSpec
from stoker.registry import FAMILIES
from stoker.tokenizer import Tokenizer

__all__ = [
    "Config",
    "Family",
    "GGUFArchitecture",
    "UnsupportedError",
    "all_families",
    "choose_family",
    "choose_gguf",
    "export_obstacle",
    "family_named",
    "gguf_obstacle",
    "to_config",
]


def family_named(name: str) -> Family:
    kind = FAMILIES[name]
    if not (isinstance(kind, type) and issubclass(kind, Family)):
        raise StokerError(f"The family '{name}' must be a subclass of stoker.interop.families.Family.")
    for attribute in ("architecture", "tensors"):
        if not hasattr(kind, attribute):
            raise StokerError(f"The family '{name}' must declare `{attribute}`.")
    settings = {*ModelSpec.model_fields, *ModelSpec.key_names()}
    for setting in [*kind.keys, *kind.fixed, *kind.options]:
        if setting not in settings and not setting.startswith(("options.", "per_layer.")):
            raise StokerError(f"The family '{name}' declares model.{setting}, and there is no such setting.")
    return kind(name)


def all_families() -> list[Family]:
    return [family_named(name) for name in sorted(FAMILIES)]


def _by_priority(spec: ModelSpec, tokenizer: Tokenizer | None = None) -> list[Family]:
    return sorted(all_families(), key=lambda family: -family.priority(spec, tokenizer))


def _gguf_architectures(spec: ModelSpec) -> dict[str, GGUFArchitecture]:
    return {family.gguf.name: family.gguf for family in _by_priority(spec) if family.gguf}


def _obstacle(candidates: Mapping[str, Architecture], spec: ModelSpec) -> str | None:
    """Why the nearest of the candidates does not express the spec, or None if one of them does."""
    obstacles = {name: candidate.obstacles(spec) for name, candidate in candidates.items()}
    nearest = min(candidates, key=lambda name: (len(candidates[name].foreign_layers(spec)), len(obstacles[name])))
    if not obstacles[nearest]:
        return None
    return f"the nearest, {nearest}, cannot have {' or '.join(obstacles[nearest])}"


def export_obstacle(spec: ModelSpec) -> str | None:
    """Why no transformers class computes this spec, or None if one does."""
    reason = _obstacle({family.architecture: family for family in _by_priority(spec)}, spec)
    return f"of the classes that Stoker exports to, {reason}" if reason else None


def gguf_obstacle(spec: ModelSpec) -> str | None:
    """Why none of llama.cpp's architectures computes this spec, or None if one does."""
    reason = _obstacle(_gguf_architectures(spec), spec)
    return f"of the architectures that Stoker writes, {reason}" if reason else None


def choose_family(spec: ModelSpec, tokenizer: Tokenizer | None = None) -> Family:
    for family in _by_priority(spec, tokenizer):
        if not family.obstacles(spec):
            return family
    raise StokerError(
        f"This model has no transformers class to be exported as: {export_obstacle(spec)}. "
        "Use --format stoker, or give --plugin a file with a family that has it."
    )


def choose_gguf(spec: ModelSpec) -> GGUFArchitecture:
    for architecture in _gguf_architectures(spec).values():
        if not architecture.obstacles(spec):
            return architecture
    raise StokerError(
        f"GGUF cannot hold this model: {gguf_obstacle(spec)}. Serve it with `stoker serve`, or distil it into a model "
        "of the default recipe with `stoker train --teacher`."
    )


def to_config(spec: ModelSpec) -> dict[str, Any]:
    """The config.json of the transformers class that computes this spec."""
    return choose_family(spec).write_config(spec)
