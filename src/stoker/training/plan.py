"""How many steps a run has, and where in them things fall, when a time budget may change that number on the way.

A run's schedule is laid out on the steps of its first plan. A step's *position* says how far along that schedule it is.
It is the step's own number until the plan is revised. A revision spreads the rest of the schedule over another number
of steps, so the rate stays continuous, and nothing changes for the steps that were already taken.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from stoker.optim import Schedule
from stoker.training.settings import TrainSettings

_AVERAGED_HORIZONS = 4  # before the run's end; earlier weights would hardly count
_AVERAGE_INTERVAL = 0.008  # of the run, at most: the weights of neighbouring steps are too alike to add anything


class _Segment(NamedTuple):
    """The steps that follow one revision."""

    after: int  # the last step before it
    position: float  # of that step
    stride: float  # by which each step advances the position
    steps: int  # of the whole run, as it was then planned


@dataclass
class Plan:
    """run.json stores these fields as `plan`. Every rank has one, and revises it alike."""

    first_steps: int
    revisions: list[list[int]] = field(default_factory=list)  # the step after which each applies, and the run's steps
    # The rest is for a time budget. Without `step_seconds`, the plan is never revised.
    step_seconds: list[float] = field(default_factory=list)  # of a full batch, in each phase
    seconds: float | None = None  # that the run was first expected to take
    reached: int = 0  # steps up to this one have been taken under this plan, and are only ever repeated
    fewest_steps: int = 1

    def __post_init__(self) -> None:
        self._segments = [_Segment(0, 0.0, 1.0, self.first_steps)]
        for after, steps in self.revisions:
            position = self.position(after)
            self._segments.append(_Segment(after, position, (self.first_steps - position) / (steps - after), steps))
        self._spreads: dict[tuple[int, float], frozenset[int]] = {}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**record["plan"]) if record.get("plan") else cls(record["steps"])

    def as_record(self) -> dict[str, Any]:
        """Return its fields of run.json."""
        return {"steps": self.steps, "plan": asdict(self)}

    @property
    def steps(self) -> int:
        return self._segments[-1].steps

    def revise(self, after: int, steps: int) -> None:
        """Make the run `steps` long, of which the first `after` stay as they are."""
        self.revisions = [*self.revisions, [after, steps]]
        self.__post_init__()

    # From steps to the schedule.

    def position(self, step: int) -> float:
        index = bisect_left(self._segments, step, key=lambda segment: segment.after)
        segment = self._segments[max(0, index - 1)]
        return segment.position + (step - segment.after) * segment.stride

    def progress(self, step: int) -> float:
        """Return the share of the schedule that is done after this step."""
        return self.position(step) / self.first_steps

    def rate(self, schedule: Schedule, step: int) -> float:
        position = self.position(step)
        return schedule.rate(position, self.first_steps, stride=position - self.position(step - 1))

    # From the schedule to steps.

    def step_at(self, position: float, steps_after: int = 0) -> int:
        """Return the step nearest to a position, but leave `steps_after` more steps to the run if it has them.

        No revision moves the answer from the future into the past, or back. So what is due there happens just once.
        """
        step = 0
        for segment in self._segments:
            if segment.after and step <= segment.after:
                break
            earliest = segment.after + 1 if segment.after else 0
            nearest = segment.after + round((position - segment.position) / segment.stride)
            step = max(earliest, min(nearest, segment.steps - steps_after))
        return step

    def warmup_end(self, schedule: Schedule) -> int:
        return self.step_at(schedule.warmup_steps(self.first_steps))

    def plateau_end(self, schedule: Schedule) -> int:
        """Return the last step before the cool-down."""
        return self.step_at(schedule.plateau_end(self.first_steps))

    def spread(self, times: int, start: float = 0.0) -> frozenset[int]:
        """Return steps at equal distances after the share `start` of the run. The last of them is the run's last."""
        if (times, start) not in self._spreads:
            first = start * self.first_steps
            positions = (first + (self.first_steps - first) * turn / times for turn in range(1, times + 1))
            self._spreads[times, start] = frozenset(map(self.step_at, positions)) - {0}
        return self._spreads[times, start]

    def phase_ends(self, phase_starts: Sequence[float]) -> list[int]:
        """Return the last step of each phase. The final phase has at least one step, and the others may have none."""
        return [*(self.step_at(start * self.first_steps, steps_after=1) for start in phase_starts), self.steps]

    def phase_of(self, step: int, phase_starts: Sequence[float]) -> int:
        return bisect_left(self.phase_ends(phase_starts), step)

    def average_share(self, horizon: float, step: int, averaged_at: int | None) -> float:
        """Return the share of the weights' moving average that this step's weights take. For most steps it is 0.

        `averaged_at` is the last step that had a share.
        """
        if not horizon:
            return 0.0
        span = _AVERAGED_HORIZONS * horizon
        due = self.spread(math.ceil(span / min(_AVERAGE_INTERVAL, horizon / 4)), start=1 - span)
        if step not in due:
            return 0.0
        if averaged_at is None or step == min(due):  # an extension starts a new average
            return 1.0
        return -math.expm1((self.progress(averaged_at) - self.progress(step)) / horizon)

    # From steps to time.

    def seconds_between(self, first: int, last: int, phase_starts: Sequence[float], train: TrainSettings) -> float:
        """Return the time that the steps after `first`, up to `last`, should take."""
        seconds = 0.0
        start = first
        for phase, end in enumerate(self.phase_ends(phase_starts)):
            end = min(max(end, start), last)
            batches = (train.samples_by(end) - train.samples_by(start)) / train.batch_size
            seconds += batches * self.step_seconds[min(phase, len(self.step_seconds) - 1)]
            start = end
        return seconds

    def steps_within(self, seconds: float, after: int, phase_starts: Sequence[float], train: TrainSettings) -> int:
        """Return the longest run that ends within `seconds` of step `after`. It has at least one more step."""

        def is_too_long(steps: int) -> bool:
            revised = replace(self, revisions=[*self.revisions, [after, steps]])
            return revised.seconds_between(after, steps, phase_starts, train) > seconds

        most = after + 1 + int(max(0.0, seconds) / min(self.step_seconds)) + (train.ramp_steps or 0)
        return after + max(1, bisect_left(range(after + 1, most + 1), True, key=is_too_long))
