"""What the order of events implies: which work was undone, and how much time that cost."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stoker.report.logs import Event, Vital

ENDINGS = ("finish", "stop", "failure")
_BEFORE_A_START = ("damaged", "extend")  # a new job may log these first, so they are no sign that the old one lived


def _goes_back_to(event: Event) -> float:
    if event.event == "rollback" and event.to_step is not None:
        return event.to_step
    return event.step if event.event in ("start", "extend") else math.inf


def surviving_events(events: Sequence[Event], kind: str) -> list[Event]:
    """The events of one kind that describe the weights on the way to the latest ones, one for each step."""
    kept, limit = [], math.inf
    for event in reversed(events):
        if event.event == kind and event.step <= limit:
            kept.append(event)
            limit = event.step - 1
        limit = min(limit, _goes_back_to(event))
    return kept[::-1]


def surviving_vitals(vitals: Sequence[Vital], events: Sequence[Event]) -> list[Vital]:
    kept, limit, pending = [], math.inf, list(events)
    for vital in reversed(vitals):
        while pending and pending[-1].time >= vital.time:
            limit = min(limit, _goes_back_to(pending.pop()))
        if vital.step <= limit:
            kept.append(vital)
            limit = vital.step - 1
    return kept[::-1]


@dataclass(frozen=True)
class Restart:
    start: Event
    crashed: bool  # the job before it neither stopped nor finished
    lost_seconds: float  # of work that had to be done again
    down_seconds: float  # between the last sign of life and this start


@dataclass(frozen=True)
class Accounts:
    restarts: list[Restart]
    rollbacks: list[Event]
    rollback_seconds: float  # with the steps that the guard discarded when it gave up
    running_seconds: float  # with a job at work, whether or not the work was kept

    @property
    def crashes(self) -> list[Restart]:
        return [restart for restart in self.restarts if restart.crashed]

    @property
    def restart_seconds(self) -> float:
        return sum(restart.lost_seconds for restart in self.restarts)

    @property
    def lost_seconds(self) -> float:
        return self.rollback_seconds + self.restart_seconds

    @property
    def down_seconds(self) -> float:
        return sum(restart.down_seconds for restart in self.crashes)


def account(events: Sequence[Event], other_signs: Iterable[float]) -> Accounts:
    """`other_signs` are times at which a job was alive. A crash is dated by the last sign before it.

    `work` is the time that went into the present weights, and `work_at` is what it was at each checkpoint. Going
    back loses the difference, so no second is lost twice, even if a crash follows a rollback.
    """
    signs, restarts = sorted(other_signs), []
    work, running, work_at = 0.0, 0.0, {0: 0.0}
    now: float | None = None
    ending: Event | None = None

    def live_until(time: float) -> None:
        nonlocal work, running, now
        if now is not None and not ending and time > now:
            work, running, now = work + time - now, running + time - now, time

    for event in events:
        if event.event == "start":
            if now is not None:
                earlier = bisect_left(signs, event.time)
                live_until(signs[earlier - 1] if earlier else now)
                crashed = not ending or ending.event == "failure"
                # A clean stop loses work too, if its checkpoint turns out to be damaged.
                fell_back = ending and ending.event == "stop" and event.step < ending.step
                kept = min(work, work_at.get(event.step, work))
                lost = work - kept if crashed or fell_back else 0.0
                restarts.append(Restart(event, crashed, lost, max(0.0, event.time - now)))
                work = kept
            work_at[event.step], now, ending = work, event.time, None
        elif event.event not in _BEFORE_A_START:
            live_until(event.time)
        if event.event == "save":  # logged when the file is whole, and training went on while it was written
            work_at[event.step] = work - max(0.0, event.seconds - event.held_seconds)
        elif event.event == "rollback":
            work = max(0.0, work - event.lost_seconds)
        elif event.event == "extend":
            work = work_at.get(event.step, work)
        elif event.event in ENDINGS:
            ending = ending or event
    live_until(signs[-1] if signs else 0.0)
    undone = _undoings(events)
    # When the guard gives up it also goes back, to leave sound checkpoints, but that is no further try.
    rollbacks = [event for event in undone if event.skipped != []]
    return Accounts(restarts, rollbacks, sum(event.lost_seconds for event in undone), running)


def _undoings(events: Sequence[Event]) -> list[Event]:
    """The rollback events, each once. A job that completes a rollback which a kill cut short logs it again."""
    found: list[Event] = []
    alarmed = True
    for event in events:
        if event.event == "spike":
            alarmed = True
        elif event.event == "rollback":
            if alarmed or event.step != found[-1].step:
                found.append(event)
            alarmed = False
    return found
