"""A student that starts as some of its teacher's layers (Sanh et al. 2019; Shleifer and Rush 2020)."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.errors import StokerError
from stoker.model import ModelSpec, layer_of
from stoker.model.kinds import Experts


def spaced(layers: int, among: int) -> list[int]:
    """As far apart as they can be, with the first and the last."""
    return [round(index * (among - 1) / max(1, layers - 1)) for index in range(layers)]


class _Renumbered(Mapping[str, Tensor]):
    """Like the teacher's own weights, each is read only when it is asked for."""

    def __init__(self, weights: Mapping[str, Tensor], kept: list[int]) -> None:
        self._weights, self._sources = weights, dict[str, str]()
        for name in weights:
            if (layer := layer_of(name)) is None:
                self._sources[name] = name
            elif layer in kept:
                self._sources[name.replace(f".{layer}.", f".{kept.index(layer)}.", 1)] = name

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[self._sources[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def thinned(teacher: Bundle, layers: int | None) -> Bundle:
    """The teacher with only this many layers, or with None, as it is."""
    if layers is None:
        return teacher
    if layers > teacher.spec.layers:
        raise StokerError(f"distill.layers={layers} is more than the teacher's {teacher.spec.layers}. Lower it.")
    kept = spaced(layers, teacher.spec.layers)
    return replace(teacher, spec=_spec_of(teacher.spec, kept), weights=_Renumbered(teacher.weights, kept))


def _spec_of(whole: ModelSpec, kept: list[int]) -> ModelSpec:
    """Each layer keeps its kind, and the settings of a kind that is gone go with it."""
    kinds = {"mixers": tuple(map(whole.mixer_of, kept)), "feed_forwards": tuple(map(whole.feed_forward_of, kept))}
    patterns = {key: each if len(set(each)) > 1 else each[:1] for key, each in kinds.items()}
    spec = whole.model_copy(update={"layers": len(kept), **patterns})
    experts = spec.experts if "experts" in spec.feed_forwards else Experts()
    return spec.model_copy(update={"experts": experts, "window": spec.window if spec.attends else 0})
