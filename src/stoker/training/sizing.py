"""A run's settings as the planner sees them."""

from stoker.cost_model import step_time
from stoker.cost_model.layouts import MOST_TOKENS
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import Card
from stoker.model import ModelSpec
from stoker.training.settings import RunSettings

_CAUTION = 0.75  # the share of the predicted speed that a model is sized for


def workload(settings: RunSettings, itemsize: int = 2, fused: bool = True, spec: ModelSpec | None = None) -> Workload:
    """Unless the user has chosen the micro-batch, it is the largest that is of use."""
    spec, train = spec or settings.trained_spec, settings.train
    rows = train.batch_size // settings.parallel.data
    useful = MOST_TOKENS // spec.context
    if (stages := settings.parallel.pipeline) > 1:  # four micro-batches for each stage keep the bubble under a fifth
        useful = min(useful, rows // (4 * stages))
    micro = min(rows, train.micro_batch_size or max(1, useful))
    how = (train.recompute, itemsize, train.precision == "fp8", fused)
    return Workload(spec, settings.optimizer, settings.parallel, train.batch_size, micro, *how)


def tokens_in(seconds: float, settings: RunSettings, spec: ModelSpec, card: Card) -> float:
    """The tokens that a time budget can be trusted to buy for the model `spec`."""
    return seconds * _CAUTION * step_time.tokens_per_second(workload(settings, spec=spec), card)
