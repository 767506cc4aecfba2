"""Tells what went wrong in a run, and what was done about it."""

import math
from dataclasses import dataclass

from stoker.report.history import History
from stoker.report.logs import Event
from stoker.report.timeline import Restart
from stoker.report.words import duration, rate_cut

_KINDS = {"spike": "Spike", "divergence": "Slow divergence", "non-finite": "Non-finite value"}
_ACTIONS = {"skip": "The update was skipped.", "rollback": "The run rolled back.", "stop": "The run stopped."}


@dataclass(frozen=True)
class Incident:
    event: Event
    style: str
    title: str
    account: str
    batch: str = ""  # which samples the event's text is from


def _samples(first: int, end: int) -> str:
    return f"{first:,} to {end - 1:,}" if end - first > 1 else f"{first:,}"


def _spike(event: Event) -> Incident:
    if event.samples and (event.kind, event.action) == ("spike", "skip") and math.isnan(event.loss):
        account = f"The bad data goes on to sample {event.samples[1] - 1:,}, and is all left out."
        return Incident(event, "spike", "Bad data", account, f"Samples {_samples(*event.samples)}")
    sizes = {"loss": event.loss, "gradient norm": event.grad_norm}
    seen = ", ".join(f"{name} {value:.4g}" for name, value in sizes.items() if not math.isnan(value))
    account = f"{seen.capitalize()}. " if seen else ""
    if not math.isnan(event.harm):
        account += f"The loss on earlier batches rose by {event.harm:.3g}. "
    account += _ACTIONS.get(event.action, "")
    batch = f"The batch: samples {_samples(*event.samples)}" if event.samples else ("The batch" if event.text else "")
    return Incident(event, "spike", _KINDS.get(event.kind, event.kind), account, batch)


def _rollback(event: Event, earlier_factor: float) -> Incident:
    """An event's factor on the rate includes that of the rollbacks before it."""
    ranges = ", ".join(_samples(*each) for each in event.skipped or [])
    factor = event.lr_factor / earlier_factor
    sentences = [
        (f"Samples {ranges} are left out." if ranges else ""),
        "" if factor == 1 else f"The rate is {rate_cut(factor, event.lr_factor)}.",
        (f"This lost {duration(event.lost_seconds)}." if event.lost_seconds else ""),
    ]
    title = "Rollback" if event.to_step is None else f"Rollback to step {event.to_step:,}"
    return Incident(event, "rollback", title, " ".join(filter(None, sentences)))


def _restart(restart: Restart) -> Incident:
    account = f"No job ran for {duration(restart.down_seconds)}."
    if restart.lost_seconds:
        account += f" The work since the checkpoint, {duration(restart.lost_seconds)}, was lost."
    return Incident(restart.start, "restart", "Restart after a crash" if restart.crashed else "Continued", account)


def _incident(event: Event) -> Incident | None:
    match event.event:
        case "spike":
            return _spike(event)
        case "rollback" if event.skipped == []:
            account = f"The checkpoints after step {event.to_step or 0:,} were deleted, since they are not sound."
            return Incident(event, "skip", "Discarded", account)
        case "damaged":
            return Incident(event, "failure", "Damaged checkpoint", event.message)
        case "failure":
            return Incident(event, "failure", "Failure", event.message)
        case "stop":
            return Incident(event, "skip", "Stopped", event.reason)
        case "extend":
            return Incident(event, "extend", "Extended", f"The budget is {event.steps:,} steps." if event.steps else "")
        case "slow_rank":
            who = ("A rank" if event.rank is None else f"Rank {event.rank}") + (
                f" on {event.host}" if event.host else ""
            )
            how = "is slower than" if math.isnan(event.ratio) else f"takes {event.ratio:.3g} times as long as"
            return Incident(event, "spike", "Slow rank", f"{who} {how} the others.")
    return None


def incidents(run: History) -> list[Incident]:
    told = {id(restart.start): _restart(restart) for restart in run.accounts.restarts}
    factor = 1.0
    for rollback in run.accounts.rollbacks:
        told[id(rollback)] = _rollback(rollback, factor)
        factor = rollback.lr_factor
    return [incident for event in run.events if (incident := told.get(id(event)) or _incident(event))]
