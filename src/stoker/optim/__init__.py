"""The optimizer, its update rules, and learning-rate schedules."""

from stoker.optim.optimizer import Optimizer, optimizer_state_bytes
from stoker.optim.schedule import Schedule
from stoker.optim.settings import OptimizerSettings, rule_of
from stoker.optim.shards import ShardSpec, shard_frozen

__all__ = [
    "Optimizer",
    "OptimizerSettings",
    "Schedule",
    "ShardSpec",
    "optimizer_state_bytes",
    "rule_of",
    "shard_frozen",
]
