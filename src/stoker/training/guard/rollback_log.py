"""The guard's decisions, which outlive the checkpoints that they undo.

A decision names the step from which it applies, and not a checkpoint. Going back to any earlier checkpoint, or to
step 0, then leads to the same run, so it does not matter when the saves happened.
"""

import json
import math
from bisect import bisect_right
from dataclasses import asdict, dataclass
from pathlib import Path

from stoker.checkpoint.atomic import replace_text
from stoker.errors import StokerError
from stoker.parallel.context import DistContext
from stoker.training.settings import TrainSettings


@dataclass(frozen=True)
class Rollback:
    """An entry of guard.json, under the names that it has there."""

    kind: str
    step: int  # of the anomaly
    kept: int  # the steps up to this one stay as they were
    lr_factor: float  # on all later steps
    skip_after: int  # the last good step, whose weights then probe the skipped batches
    first: int  # the samples that are left out
    end: int
    bad_data: bool | None = None  # whether those weights found the batches unusual; None: not probed yet


def _read(path: Path) -> list[dict[str, object]]:
    try:
        return [asdict(Rollback(**each)) for each in json.loads(path.read_bytes())["retries"]] if path.exists() else []
    except (ValueError, TypeError, KeyError):
        raise StokerError(
            f"{path} is damaged. Restore it from a copy, or delete it to forget the skipped samples and lowered rates."
        ) from None


class RollbackLog:
    """Every rank has one, and changes it alike. The main rank keeps the file."""

    def __init__(self, path: Path, train: TrainSettings, dist: DistContext) -> None:
        self._path = path
        self._train = train
        self._is_main = dist.is_main
        stored = dist.broadcast_object(_read(path) if dist.is_main else None)
        self._set([Rollback(**each) for each in stored])

    def store(self, rollbacks: list[Rollback]) -> None:
        if self._is_main:
            replace_text(self._path, json.dumps({"retries": [asdict(each) for each in rollbacks]}, indent=2) + "\n")
        self._set(rollbacks)

    def _set(self, rollbacks: list[Rollback]) -> None:
        self.rollbacks = rollbacks
        self._jumps = [(0, 0)]  # from each of these steps on, this many samples have been left out
        for first, end in sorted((each.first, each.end) for each in rollbacks):
            since, left_out = self._jumps[-1]
            # The first step whose batch would reach into the range.
            step = max(since, bisect_right(range(first + 1), first - left_out, key=self._train.samples_by), 1)
            self._jumps.append((step, max(left_out, end - self._train.samples_by(step - 1))))

    def first_sample(self, step: int) -> int:
        """A batch that would reach into a skipped range starts at its end instead."""
        _, left_out = self._jumps[bisect_right(self._jumps, (step, math.inf)) - 1]
        return self._train.samples_by(step - 1) + left_out

    def samples(self, first_step: int, last_step: int) -> tuple[int, int]:
        """Return the first sample of these steps, and the end of their last batch."""
        return self.first_sample(first_step), self.first_sample(last_step) + self._train.batch_at(last_step)

    def lr_factor(self, step: int) -> float:
        return math.prod((each.lr_factor for each in self.rollbacks if each.kept < step), start=1.0)
