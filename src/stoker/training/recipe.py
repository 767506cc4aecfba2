"""The model and the training settings that are used when no preset is named.

Each is a smooth function of the budget, the text's size and the device. Nothing here is measured: the cost model
predicts what a time budget buys. So a command that was killed before its first checkpoint chooses the same again.
docs/guide/training.md says where the rule was fitted.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from stoker.config import Table
from stoker.config.units import parse_count
from stoker.cost_model import step_time
from stoker.cost_model.shapes import fewest_layers
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.model import ModelSpec, parameter_table
from stoker.model.induction import why_no_induction_heads
from stoker.optim import OptimizerSettings, rule_of
from stoker.parallel import ParallelSettings
from stoker.training import sampled_softmax
from stoker.training.budget import MANY_EPOCHS
from stoker.training.methods import AUTO, ensemble, requested_method
from stoker.training.settings import RunSettings, section, stack
from stoker.training.sizing import state_bytes, workload


class Shape(NamedTuple):
    layers: int
    width: int


# The depths at which each width is used: about one layer for 75 of width. Each shape has more weights than the last.
_DEPTHS = {
    64: (2, 3),
    96: (2, 3),
    128: (3, 4),
    192: (3, 4),
    256: (3, 4, 5, 6),
    384: (3, 4, 5, 6, 7, 8),
    512: (6, 7, 8, 10),
    640: (8, 10),
    768: (8, 10, 12, 14),
    1024: (10, 12, 14, 16),
    1280: (14, 16, 20),
    1536: (16, 20, 24),
    2048: (16, 20, 24),
}
SHAPES = [Shape(layers, width) for width, depths in _DEPTHS.items() for layers in depths]

VERSION = 2  # raise it whenever the rule changes, so that a sweep does not compare runs of two rules
WEIGHTS_PER_TEXT_TOKEN = 8  # past this, a larger model only memorises the text sooner
_LARGEST_TUNED = 50e6  # weights; larger models get the usual, more cautious settings
_BYTES_PER_TOKEN = 3  # on the low side, since the files may be compressed
_LONGEST_CONTEXT = 2048
_LARGEST_VOCAB = 32768
# The dip is where a GPU trains for seconds: its steps have a fixed cost, which fewer and larger ones share.
_STEPS_BY_TOKENS = [(1.5e6, 1500), (3e6, 860), (1e7, 550), (2.6e7, 830), (4.2e7, 1250), (1e12, 116_000)]
_MOST_BIGRAMS = 16_000_000
_SATURATING_PASSES = 22  # one model gains nothing from more passes than about this
_TEACHER_PASSES, _MOST_TEACHERS = 13, 8


def tokens_per_weight(weights: float, passes: float) -> float:
    """The training that makes a size worth choosing.

    It is least for the models that a GPU trains in seconds. Repeated text favours a larger model and fewer passes.
    """
    by_size = max(1, weights / 30e6) ** 0.25 * max(1, 2e6 / weights) ** 0.35
    return 3.4 * by_size / min(max(1, passes / 2), 6) ** 0.4


def batch_tokens(tokens: float, text_tokens: float) -> float:
    """A longer run has both more steps and larger ones, as far as its text allows."""
    steps = np.exp(np.interp(math.log(max(1, tokens)), *np.log(_STEPS_BY_TOKENS).T))
    return max(512, min(tokens / float(steps), 12 * math.sqrt(text_tokens)))


def _memorising_passes(passes: float, weights: float, text_tokens: float) -> float:
    """Each pass counts for more as the weights come to outnumber the tokens."""
    return passes * min(1, weights / text_tokens)


def dropout_for(passes: float, weights: float, text_tokens: float) -> float:
    dropout = 0.095 * math.log2(max(1, _memorising_passes(passes, weights, text_tokens) / 5.5))
    return round(min(0.35, dropout), 2) if dropout >= 0.03 else 0.0


@dataclass(frozen=True)
class _Text:
    vocab_size: int | None  # None: it is yet to be chosen
    tokens: float  # that are different, as far as the weights of a mixture allow
    pass_tokens: float
    longest_example: int = 0


class _Candidate(NamedTuple):
    shape: Shape
    settings: RunSettings
    tokens: float  # that the budget buys for it


class Recipe:
    """Completes the user's `request`, in which every setting wins over the rule. Making one validates the request."""

    def __init__(self, request: Table) -> None:
        self._request = request
        self._asked = {key: value for key, value in section(request, "model").items() if value is not None}
        self._parallel = ParallelSettings.parse(section(request, "parallel"), "parallel.")
        self._shapes = SHAPES[:1] if {"layers", "width"} <= self._asked.keys() else SHAPES
        refusals = []
        for shape in self._shapes:
            try:
                self.any = self._settings(shape, {})  # for the settings that do not depend on the size
                break
            except StokerError as refusal:  # such as key and value heads that do not divide this shape's heads
                refusals.append(refusal)
        else:
            raise refusals[0]
        self._shapes = self._shapes[len(refusals) :]

    def vocab_limit(self, card: Card, text_bytes: float = math.inf) -> int:
        """The vocabulary comes before the tokens, so it is sized for the budget alone, and passes go by the bytes."""
        largest = self._largest(card, _Text(None, math.inf, text_bytes / _BYTES_PER_TOKEN))
        return _vocab_for(_matrix_weights(largest.settings.model, active=True))

    def choose(
        self, card: Card, vocab_size: int, text_tokens: int, pass_tokens: int | None = None, longest: int = 0
    ) -> RunSettings:
        """`pass_tokens` is the length of the data, if weights make `text_tokens` less than that.

        `longest` is the length of the longest example, if the data has any.
        """
        text_tokens = max(1, text_tokens)  # an empty text is refused later, with the context that it lacks
        text = _Text(vocab_size, text_tokens, pass_tokens or text_tokens, longest)
        shape, settings, tokens = self._largest(card, text)
        if ensemble.suits(settings) and (distilled := self._ensemble(card, text, tokens / text.tokens)):
            return distilled
        if settings.train.time and settings.train.max_epochs:
            tokens = min(tokens, settings.train.max_epochs * text.tokens)
        return self._settings(shape, self._training(settings, tokens, text))

    # When time outlasts the text.

    def _ensemble(self, card: Card, text: _Text, passes: float) -> RunSettings | None:
        """The most teachers that each have time to learn the text well, and a student like them, if there can be two.

        A teacher is then nearly as good as one model with all the time, and the run keeps it if the student is worse.
        """
        method = requested_method(self._request)
        has_spare_time = passes > _SATURATING_PASSES and "max_epochs" not in section(self._request, "train")
        if not (method == "ensemble" or (method == AUTO and has_spare_time and not text.longest_example)):
            return None
        asked = ensemble.EnsembleSettings.parse(section(self._request, "ensemble"), "ensemble.")
        most = min(_MOST_TEACHERS, max(2, int(passes / _TEACHER_PASSES)))
        for teachers in [asked.teachers] if asked.teachers else range(most, 1, -1):
            share = min(0.72 if teachers == 2 else 0.6, _rounded(teachers * _SATURATING_PASSES / passes))
            share = asked.share if "share" in asked.model_fields_set else share
            one = Recipe(stack([self._request, {"train": {"time": (self.any.train.time or 0) * share / teachers}}]))
            shape, settings, tokens = one._largest(card, text)
            if tokens / text.tokens >= _TEACHER_PASSES * (0.75 if teachers == 2 else 1):
                break
        else:
            if method == AUTO:
                return None
        # The smaller the text, the more the student needs inputs that it has not seen.
        noise = min(0.15, max(0.05, round(0.15 * (6e5 / text.tokens) ** 0.8, 2)))
        together: Table = {"teachers": teachers, "share": share, "student_noise": noise}
        if method == AUTO:
            together["min_passes"] = 6  # the device may be much slower than its kind
            together |= self._asked_of_the_student(settings)
        training = one._training(settings, tokens, text)
        return self._settings(shape, stack([training, {"ensemble": together, "train": {"max_epochs": 1000}}]))

    def _asked_of_the_student(self, settings: RunSettings) -> Table:
        """A user who did not ask for teachers means the regularisation for the model that the run gives."""
        kept: Table = {}
        if "dropout" in self._asked:
            kept["student_dropout"] = settings.model.dropout
        if "weight_decay" in section(self._request, "optimizer"):
            kept["student_decay"] = 1
        if "input_noise" in section(self._request, "train"):
            kept["student_noise"] = settings.train.input_noise
        return kept

    # The size.

    def _largest(self, card: Card, text: _Text) -> _Candidate:
        """The largest shape that the budget can train, the text can fill and the device can hold, or the smallest."""

        @cache
        def candidate(index: int) -> _Candidate:
            """That of the nearest shape, at or below this one, that goes with the user's settings."""
            try:
                return self._candidate(self._shapes[index], card, text)
            except StokerError:
                if not index:
                    raise
                return candidate(index - 1)

        def is_too_large(index: int) -> bool:
            _, settings, tokens = candidate(index)
            spec = _with_vocab(settings, text)
            active = _matrix_weights(spec, active=True)
            return (
                tokens < active * tokens_per_weight(active, tokens / text.tokens)
                or _matrix_weights(spec) > WEIGHTS_PER_TEXT_TOKEN * text.tokens
                or state_bytes(spec, settings.optimizer, settings.parallel).device > card.memory / 2
            )

        return candidate(bisect_left(range(len(self._shapes)), True, lo=1, key=is_too_large) - 1)

    def _candidate(self, shape: Shape, card: Card, text: _Text) -> _Candidate:
        """The batch follows the tokens, and the tokens that a budget buys follow the batch, so it begins with a guess.

        Under a budget in steps the guess stays, because there a larger batch would always buy more.
        """
        settings = self._settings(shape, {})
        weights = _matrix_weights(settings.model, active=True)
        tokens = weights * tokens_per_weight(weights, 1)
        for _ in range(1 if settings.train.steps else 2):
            settings = self._settings(shape, self._training(settings, tokens, text))
            tokens = _affordable_tokens(settings, _with_vocab(settings, text), card, text.pass_tokens)
        return _Candidate(shape, settings, tokens)

    def _settings(self, shape: Shape, training: Table) -> RunSettings:
        asked, width = self._asked, shape.width
        heads = asked.get("heads")
        if isinstance(heads, int) and heads > 0 and "head_size" not in asked:
            width = 8 * heads * max(1, round(width / (8 * heads)))  # the nearest that these heads divide well
        model: Table = {"layers": max(shape.layers, fewest_layers(asked)), "width": width, "rope_base": 100_000}
        # QK-norm is left out where the user's changes would leave it with no class to export to.
        llama = {"activation": "swiglu", "positions": "rotary", "bias": False}
        model["qk_norm"] = all(asked.get(key, value) == value for key, value in llama.items())
        if width >= 384 and not asked.keys() & {"heads", "kv_heads", "width"}:
            model["head_size"] = 128
        if 256 <= width <= 768 and "width" not in asked:  # beside so large a head, a wider body costs little
            model["hidden"] = 4 * width
        model["context"] = max(1024, _as_count(section(self._request, "train").get("context")))
        train = {"max_epochs": MANY_EPOCHS, "mask_documents": True, "begin_sequences": True}
        train["batch_size"] = self._divisible(_as_count(section(self._request, "train").get("first_batch_size")) or 32)
        kind = section(self._request, "optimizer").get("kind") or OptimizerSettings().kind
        usual = {"model": model, "train": train, "optimizer": dict(rule_of(kind).tuned_settings)}
        return RunSettings.parse(stack([usual, {"schedule": {"cooldown": 0.7}}, training, self._request]))

    # How a model of a given size is trained on a given number of tokens.

    def _training(self, settings: RunSettings, tokens: float, text: _Text) -> Table:
        """Of `settings`, only the size and what the user asked for count."""
        weights, passes = _matrix_weights(settings.model), tokens / text.tokens
        context, batch_size = self._batch(settings, tokens, text)
        can_memorise = _memorising_passes(passes, weights, text.tokens) > 3
        tied = settings.model.tied_head if "tied_head" in self._asked else can_memorise
        model: Table = {"tied_head": tied, "dropout": dropout_for(passes, weights, text.tokens)}
        if model["dropout"] and "dropout" not in self._asked:
            model["attention_dropout"] = 0
        if not (self._asked.get("context") or settings.train.context):
            model["context"] = context
        if settings.train.recipe == "fast" and set(settings.model.mixers) == {"attention"}:
            # More tables help only while the text is fresh. Once it repeats, they memorise it.
            model |= {"head_gates": True, "conv_taps": 4, "value_embeddings": not tied}
        vocab_size = _with_vocab(settings, text).vocab_size
        train: Table = {
            "batch_size": batch_size,
            "induction_heads": why_no_induction_heads(settings.model) is None,
            "bigram_tokens": int(min(tokens / 2, text.tokens, _MOST_BIGRAMS)),
            "sampled_softmax": not text.longest_example and sampled_softmax.suits(settings, vocab_size),
        }
        step_tokens = batch_size * context
        warmup = min(0.02, max(0.005, 12 * step_tokens / tokens)) if weights <= _LARGEST_TUNED else 0.02
        table = {"model": model, "train": train, "schedule": {"warmup": round(warmup, 3)}}
        if settings.optimizer.rule.tuned_settings:
            table["optimizer"] = self._rates(settings, tied, step_tokens / text.tokens, passes)
        if settings.optimizer.rule.tuned_settings and weights <= _LARGEST_TUNED:
            table["optimizer"] |= {"clip": 0, "average": 0.08}
            table["schedule"]["floor"] = 0.0 if tied else round(min(0.1, tokens / step_tokens / 12_000), 2)
        return table

    def _batch(self, settings: RunSettings, tokens: float, text: _Text) -> tuple[int, int]:
        """The context, which cuts no example if it can, and the sequences in a step."""
        asked, weights = section(self._request, "train"), _matrix_weights(settings.model)
        wanted = batch_tokens(min(tokens, 100 * weights), text.tokens)  # the user may have fixed a very small model
        if self._asked.get("context") or asked.get("context"):
            context = settings.context
        else:
            longest = _LONGEST_CONTEXT if weights > 150e6 else 1024
            context = min(longest, max(64, 2 ** int(math.log2(wanted / 6))))
            while context < min(text.longest_example - 1, _LONGEST_CONTEXT):
                context *= 2
        if asked.get("batch_size"):
            return context, settings.train.batch_size
        rows = max(2, wanted / context)
        # Up to four sizes in each octave, which 2, 4 or 8 ranks divide, since the run may continue on those.
        multiple = 2 ** max(3, int(math.log2(rows)) - 2) if rows >= 6 else 2
        return context, self._divisible(multiple * round(rows / multiple))

    def _divisible(self, rows: int) -> int:
        """The nearest batch that the ranks and any batch ramp divide."""
        first = _as_count(section(self._request, "train").get("first_batch_size"))
        unit = math.lcm(self._parallel.data, first or 1)
        return unit * max(-(-self._parallel.pipeline * self._parallel.data // unit), round(rows / unit))

    def _rates(self, settings: RunSettings, tied: bool, passes_per_step: float, passes: float) -> Table:
        """Weight decay makes the weights forget in a little under one pass over the text."""
        asked = section(self._request, "optimizer")
        adamw_lr = settings.optimizer.adamw_lr if asked.get("adamw_lr") else 0.01 if tied else 0.0035
        if asked.get("weight_decay") is not None:
            return {"adamw_lr": adamw_lr}
        memory = 0.62 + 0.3 / max(1, passes)
        decay = min(2.0, max(0.01, passes_per_step / memory / settings.optimizer.lr))
        tables_decay = (0.35 if tied else 0.75) * decay * settings.optimizer.lr / adamw_lr  # they forget more slowly
        return {"adamw_lr": adamw_lr, "weight_decay": _rounded(decay), "adamw_decay": _rounded(min(2.0, tables_decay))}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _as_count(value: object) -> int:
    """A setting that has not been validated yet, or 0. Whatever is wrong with it is reported when it is."""
    try:
        return max(0, int(parse_count(value)))
    except (TypeError, ValueError):
        return 0


def _vocab_for(weights: float) -> int:
    """The head then costs no more than the rest of a small model."""
    return min(_LARGEST_VOCAB, 2 ** round(math.log2(max(1024, weights / 180))))


def _with_vocab(settings: RunSettings, text: _Text) -> ModelSpec:
    spec = settings.model
    size = spec.vocab_size or text.vocab_size or settings.data.vocab_size or _vocab_for(_matrix_weights(spec, True))
    return spec.model_copy(update={"vocab_size": size})


def _matrix_weights(spec: ModelSpec, active: bool = False) -> int:
    matrices = (info for info in parameter_table(spec).values() if info.role == "matrix")
    return sum(info.active_size if active else info.size for info in matrices)


def _affordable_tokens(settings: RunSettings, spec: ModelSpec, card: Card, pass_tokens: float) -> float:
    train = settings.train
    if train.epochs:
        return train.epochs * pass_tokens
    if train.time:
        return train.time * step_time.tokens_per_second(workload(settings, spec=spec), card)
    return train.tokens or settings.tokens_by(train.steps or 0)
