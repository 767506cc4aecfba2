"""OLD FORM."""

from dataclasses import dataclass
from typing import Any

from stoker.optim.shards import ShardSpec


@dataclass(frozen=True, eq=False)
class Part(ShardSpec):
    twin: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "replicated", self.twin)

    def __eq__(self, other: Any) -> bool:
        return (self.rows, self.columns, self.replicated) == (other.rows, other.columns, other.replicated)

    __hash__ = ShardSpec.__hash__
