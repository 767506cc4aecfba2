"""Update rules and learning-rate schedules."""

from stoker.optim.optimizer import Optimizer, OptimizerSettings, state_bytes
from stoker.optim.schedule import Schedule

__all__ = ["Optimizer", "OptimizerSettings", "Schedule", "state_bytes"]
