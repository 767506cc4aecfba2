"""A model of a given size in the usual proportions, and the batch and the rate that suit a budget."""

import math
from collections.abc import Callable, Iterator
from itertools import product

from stoker.config import Table
from stoker.errors import StokerError
from stoker.model import ModelSpec, active_count, parameter_count

SMALLEST, LARGEST = 1e4, 1e13
_WIDTHS = [*range(16, 128, 16), *range(128, 384, 32), *range(384, 2048, 128), *range(2048, 4096, 512)]
_WIDTHS += range(4096, 32769, 1024)
_CONTEXTS = [(3e5, 64), (1e6, 128), (1e7, 256), (2e8, 1024), (3e9, 2048), (math.inf, 4096)]
_HIDDEN_RATIO, _DEEPEST = 3.3, 256
_OTHER_DEPTH = 0.15  # is as unusual as a feed-forward that is this much too wide
_PROBE = 8  # the step of `hidden` that every kind of feed-forward takes

Counter = Callable[[ModelSpec], int]


def vocab_for(parameters: float) -> int:
    """A power of two that leaves most of the parameters to the blocks."""
    return int(min(32768, max(512, 2 ** round(math.log2(0.2 * parameters / (5 * parameters) ** (1 / 3))))))


def context_for(parameters: float) -> int:
    return next(context for limit, context in _CONTEXTS if parameters < limit)


def _nearest(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def _hidden(about: float, width: int) -> int:
    return _nearest(about, 128 if width >= 2048 else 64 if width >= 384 else 16)


def fewest_layers(fixed: Table) -> int:
    """A pattern of layers must fit."""
    patterns = {key: fixed[key] for key in ("mixers", "feed_forwards") if key in fixed}
    lists = [fixed[key] for key in ("per_layer", "value_embeddings") if isinstance(fixed.get(key), list | tuple)]
    fewest = max([2, *map(len, lists)])
    if not patterns:
        return fewest
    spec = ModelSpec.parse(patterns | {"layers": _DEEPEST}, "model.")
    return max(fewest, len(spec.mixers), len(spec.feed_forwards))


def _proportions(width: int, fixed: Table, deeper: int = 0) -> Table:
    """Large models have layers and heads that pipelines and tensor ranks divide."""
    layers = width / min(128, 6 * width**0.37)
    multiple = 8 if layers > 40 else 4 if layers > 14 else 1
    model = {"layers": max(fewest_layers(fixed), _nearest(layers, multiple) + deeper * multiple), "width": width}
    if not fixed.keys() & {"heads", "kv_heads", "head_size"} and width in _WIDTHS:
        model["head_size"] = 128 if width >= 384 else 32 if width >= 128 else 16
        if width >= 4096:
            model["kv_heads"] = 8
    return model


def _count(model: Table, count: Counter) -> int:
    """If its layers are alike, from the tables of one and of two, which are quick to make."""
    spec = ModelSpec.parse(model, "model.")
    if len(spec.distinct_layers) > 1 or spec.unverified:
        return count(spec)
    one, two = (count(spec.model_copy(update={"layers": layers})) for layers in (1, 2))
    return one + (two - one) * (spec.layers - 1)


def _usual(common: Table, fixed: Table, count: Counter) -> Iterator[tuple[int, int]]:
    """Each width that `fixed` allows, with the size of its model in the usual proportions."""
    refusals = []
    for width in _WIDTHS:
        model = common | {"hidden": _hidden(_HIDDEN_RATIO * width, width)} | _proportions(width, fixed) | fixed
        try:
            yield width, _count(model, count)
        except StokerError as refusal:  # such as heads that do not divide this width
            refusals.append(refusal)
    if len(refusals) == len(_WIDTHS):
        raise refusals[0]


def usual_sizes(fixed: Table) -> list[int]:
    """Those that `shape` gives in the usual proportions. `fixed` has the vocabulary and the context."""
    return [] if fixed.get("width") else [size for _, size in _usual({"tied_head": False}, fixed, active_count)]


def _filled(parameters: float, model: Table, count: Counter) -> tuple[float, Table]:
    """With the feed-forward that comes nearest to this size, and how odd a model that makes."""
    width = model["width"]
    narrow, wider = _count(model | {"hidden": _PROBE}, count), _count(model | {"hidden": 2 * _PROBE}, count)
    slope = (wider - narrow) / _PROBE  # 0 if no layer depends on it
    exact = (parameters - narrow) / slope + _PROBE if slope else _HIDDEN_RATIO * width
    hidden = model.get("hidden") or _hidden(max(exact, width), width)
    hidden = ModelSpec.parse(model | {"hidden": hidden}, "model.").hidden
    missed = abs(math.log((narrow + slope * (hidden - _PROBE)) / parameters))
    return 10 * missed + abs(math.log(hidden / (_HIDDEN_RATIO * width))), model | {"hidden": hidden}


def shape(parameters: float, fixed: Table, active: bool = False) -> Table:
    """The `model` settings of about this size. The depth and the feed-forward's width make up the difference.

    An `active` size leaves out the experts that a token does not use.
    """
    count = active_count if active else parameter_count
    common = {"vocab_size": vocab_for(parameters), "context": context_for(parameters), "tied_head": False}
    if isinstance(width := fixed.get("width"), int) and width > 0:  # the depth then has to give the size
        layers = (parameters - 2 * vocab_for(parameters) * width) / ((4 + 3 * _HIDDEN_RATIO) * width**2)
        depth = {"layers": min(_DEEPEST, max(fewest_layers(fixed), round(layers)))}
        return _filled(parameters, common | _proportions(width, fixed) | depth | fixed, count)[1]
    widths = []
    for width, size in _usual(common, fixed, count):
        widths.append(width)
        if size > parameters:
            break
    found = []
    for width, deeper in product(widths[-2:], (0, 1, -1)):
        odd, model = _filled(parameters, common | _proportions(width, fixed, deeper) | fixed, count)
        found.append((odd + _OTHER_DEPTH * abs(deeper), model))
    return min(found, key=lambda pair: pair[0])[1]


def batch_for(flops: float, context: int) -> int:
    """In sequences, by the law of Bi et al. 2024, as a power of two or one and a half times one."""
    sequences = max(1.0, 0.292 * flops**0.3271 / context)
    power = 2 ** math.floor(math.log2(sequences))
    return min((power, power * 3 // 2, 2 * power), key=lambda size: abs(math.log(size / sequences)))


def adamw_rate_for(flops: float) -> float:
    """Bi et al. 2024."""
    return float(f"{0.3118 * flops**-0.125:.2g}")
