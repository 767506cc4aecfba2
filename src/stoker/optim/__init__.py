"""Update rules and learning-rate schedules."""

from stoker.optim.optimizer import Optimizer, moment_bytes
from stoker.optim.schedule import Schedule
from stoker.optim.settings import OptimizerSettings

__all__ = ["Optimizer", "OptimizerSettings", "Schedule", "moment_bytes"]
