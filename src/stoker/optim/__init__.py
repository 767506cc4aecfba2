"""Update rules and learning-rate schedules."""

from stoker.optim.optimizer import Optimizer, state_bytes
from stoker.optim.schedule import Schedule
from stoker.optim.settings import OptimizerSettings

__all__ = ["Optimizer", "OptimizerSettings", "Schedule", "state_bytes"]
