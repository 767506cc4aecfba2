"""The model and the training settings that are used when no preset is named.

Nothing here is measured: the planner predicts what a time budget buys. So the choice depends only on the request, the
text and the kind of device, and a command that was killed before its first checkpoint chooses the same again.
"""

import math
from typing import NamedTuple

from stoker.config import Table
from stoker.cost_model.shapes import fewest_layers
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.model import ModelSpec, parameter_table
from stoker.optim import OptimizerSettings, rule_of
from stoker.parallel import ParallelSettings
from stoker.training.budget import MANY_EPOCHS
from stoker.training.settings import RunSettings, section, stack
from stoker.training.sizing import state_bytes, tokens_in


class Rung(NamedTuple):
    layers: int
    width: int
    context: int
    batch_size: int
    vocab_size: int


LADDER = [
    Rung(2, 64, 64, 16, 1024),
    Rung(2, 96, 64, 24, 1024),
    Rung(3, 128, 128, 16, 2048),
    Rung(4, 192, 256, 16, 4096),
    Rung(4, 256, 256, 32, 4096),
    Rung(6, 384, 1024, 32, 32768),
    Rung(8, 512, 1024, 48, 32768),
    Rung(10, 640, 1024, 96, 32768),
    Rung(12, 768, 1024, 192, 32768),
    Rung(16, 1024, 2048, 192, 32768),
    Rung(20, 1536, 2048, 256, 32768),
    Rung(24, 2048, 2048, 512, 32768),
]
TUNED_WIDTHS = (384, 512)  # the widths at which the recipe was tuned
TOKENS_PER_WEIGHT = 4  # the least training that makes a size worth choosing
WEIGHTS_PER_TEXT_TOKEN = 16  # past this, a larger model only memorises the text sooner
_BYTES_PER_TOKEN = 3  # on the low side, since the files may be compressed
_KINDS = ("mixers", "feed_forwards", "latent", "ssm", "experts", "per_layer", "options")
# Up to each pressure to memorise: the dropout, and the passes over the text in which the weights forget.
BY_PRESSURE = [(1.5, 0.0, 1.4), (4, 0.0, 1.0), (8, 0.1, 1.0), (16, 0.2, 1.0), (math.inf, 0.35, 1.0)]


class Recipe:
    """The user's `request` on top of each rung of the ladder. Making one validates the request."""

    def __init__(self, request: Table) -> None:
        self._request = request
        self._rungs: dict[Rung, RunSettings] = {}
        refusals = []
        for rung in LADDER:
            try:
                self._rungs[rung] = self._settings(rung, {})
            except StokerError as refusal:  # such as key and value heads that do not divide this rung's heads
                refusals.append(refusal)
        if not self._rungs:
            raise refusals[0]
        self.any = next(iter(self._rungs.values()))  # for the settings that no rung changes

    def _settings(self, rung: Rung, regularisation: Table) -> RunSettings:
        asked = {key: value for key, value in section(self._request, "model").items() if value is not None}
        layers, width, heads = max(rung.layers, fewest_layers(asked)), rung.width, asked.get("heads")
        if isinstance(heads, int) and heads > 0 and "head_size" not in asked:
            width = 8 * heads * max(1, round(width / (8 * heads)))  # the nearest that these heads divide well
        # QK-norm is left out where the user's changes would leave it with no class to export to.
        llama = {"activation": "swiglu", "positions": "rotary", "bias": False}
        qk_norm = all(asked.get(key, value) == value for key, value in llama.items())
        model = {"layers": layers, "width": width, "context": rung.context, "qk_norm": qk_norm}
        if rung.width >= 384:
            model["rope_base"] = 100_000
            if not asked.keys() & {"heads", "kv_heads", "width"}:
                model["head_size"] = 128
        tuned = rule_of(section(self._request, "optimizer").get("kind") or OptimizerSettings().kind).tuned_settings
        optimizer, schedule = dict(tuned), {"warmup": 0.02, "cooldown": 0.7}
        if rung.width in TUNED_WIDTHS and tuned:
            optimizer, schedule = optimizer | {"clip": 0}, schedule | {"warmup": 0.005}
        if rung.width in TUNED_WIDTHS and "width" not in asked:  # beside so large a head, a wider body costs little
            model["hidden"] = 4 * width
        parallel = ParallelSettings.parse(section(self._request, "parallel"), "parallel.")
        train = {
            "batch_size": parallel.data * max(parallel.pipeline, round(rung.batch_size / parallel.data)),
            "max_epochs": MANY_EPOCHS,
        }
        base = {
            "model": model,
            "train": train | {"mask_documents": True, "begin_sequences": True},
            "optimizer": optimizer,
            "schedule": schedule,
        }
        return RunSettings.parse(stack([base, regularisation, self._request]))

    def vocab_limit(self, card: Card, text_bytes: float = math.inf) -> int:
        """The vocabulary comes before the tokens, so it is sized for the budget alone, and passes go by the bytes."""
        return self._climb(card, None, math.inf, text_bytes / _BYTES_PER_TOKEN).vocab_size

    def choose(
        self, card: Card, vocab_size: int, text_tokens: int, pass_tokens: int | None = None, longest: int = 0
    ) -> RunSettings:
        """`pass_tokens` is the length of the data, if weights make `text_tokens` less than that.

        `longest` is the length of the longest example, if the data has any.
        """
        text_tokens = max(1, text_tokens)  # an empty text is refused later, with the context that it lacks
        pass_tokens = pass_tokens or text_tokens
        rung = self._with_room(self._climb(card, vocab_size, text_tokens, pass_tokens), longest)
        settings = self._settings(rung, {})
        spec = settings.model.model_copy(update={"vocab_size": settings.model.vocab_size or vocab_size})
        passes = _affordable_tokens(settings, spec, card, pass_tokens) / text_tokens
        if settings.train.time and settings.train.max_epochs:
            passes = min(passes, settings.train.max_epochs)
        # How far the model can memorise: each pass counts for more as the weights outnumber the tokens.
        pressure = passes * min(1.0, _matrix_weights(spec) / text_tokens)
        dropout, memory = next(choice for limit, *choice in BY_PRESSURE if pressure < limit)
        model = {"dropout": dropout, "tied_head": _matrix_weights(spec) > 2 * text_tokens}
        optimizer = {}
        if settings.optimizer.rule.tuned_settings and section(self._request, "optimizer").get("weight_decay") is None:
            shrink = settings.step_tokens / (memory * text_tokens)
            decay = float(f"{min(2.0, max(0.01, shrink / settings.optimizer.lr)):.2g}")
            # AdamW's rate is the smaller, so it needs more decay to forget as soon.
            optimizer = {"weight_decay": decay, "adamw_decay": max(decay, min(4 * decay, 0.2))}
        return self._settings(rung, {"model": model, "optimizer": optimizer})

    def _with_room(self, rung: Rung, longest: int) -> Rung:
        """A context that cuts no example, in a batch of as many tokens, unless the user has chosen either."""
        train = section(self._request, "train")
        if section(self._request, "model").get("context") or train.get("context"):
            return rung
        context = rung.context
        while context < min(longest - 1, LADDER[-1].context):
            context *= 2
        if train.get("first_batch_size"):  # it has to divide the batch
            return rung._replace(context=context)
        return rung._replace(context=context, batch_size=max(2, rung.batch_size * rung.context // context))

    def _climb(self, card: Card, vocab_size: int | None, text_tokens: float, pass_tokens: float) -> Rung:
        """The highest rung that the budget, the text and the memory support.

        A rung is judged at its own size. If the user has fixed the size, it still gives the context and
        the batch, so it must not be far above that size. The budget has to train the weights that a token uses, and
        the text and the memory have to support them all.
        """
        supported: list[Rung] = []
        for rung, settings in self._rungs.items():
            size = settings.model.vocab_size or vocab_size or settings.data.vocab_size or rung.vocab_size
            spec = ModelSpec(vocab_size=size, layers=rung.layers, width=rung.width, context=settings.model.context)
            if (model := settings.model).lacks("calibrated"):
                layers = max(rung.layers, len(model.mixers), len(model.feed_forwards), len(model.per_layer))
                spec = spec.model_copy(update={key: getattr(model, key) for key in _KINDS} | {"layers": layers})
            weights, affordable = _matrix_weights(spec), _affordable_tokens(settings, spec, card, pass_tokens)
            if not supported or (
                TOKENS_PER_WEIGHT * _matrix_weights(spec, active=True) <= affordable
                and weights <= min(WEIGHTS_PER_TEXT_TOKEN * text_tokens, 2 * _matrix_weights(settings.model))
                and state_bytes(spec, settings.optimizer, settings.parallel).device <= card.memory / 2
            ):
                supported.append(rung)
        return supported[-1]


def _matrix_weights(spec: ModelSpec, active: bool = False) -> int:
    matrices = (info for info in parameter_table(spec).values() if info.role == "matrix")
    return sum(info.active_size if active else info.size for info in matrices)


def _affordable_tokens(settings: RunSettings, spec: ModelSpec, card: Card, pass_tokens: float) -> float:
    train = settings.train
    if train.epochs:
        return train.epochs * pass_tokens
    if train.time:
        return tokens_in(train.time, settings, spec, card)
    return train.tokens or settings.tokens_by(train.steps or 0)
