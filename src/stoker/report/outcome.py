"""Says in words where a run stands, whether its model got worse, what went wrong, and what was done about it."""

import math
import time
from dataclasses import dataclass

from stoker.checkpoint.run_folder import RunFolder
from stoker.report import gains
from stoker.report.history import History, Restart
from stoker.report.logs import Event
from stoker.report.words import duration, moment, rate_cut

_SILENCE_SECONDS = 1800  # longer than any step, validation or save
_WORSE = 0.02  # a validation loss must rise by this much, and by this share of itself, to count as worse
_KINDS = {"spike": "Spike", "divergence": "Slow divergence", "non-finite": "Non-finite value"}
_ACTIONS = {"skip": "The update was skipped.", "rollback": "The run rolled back.", "stop": "The run stopped."}


@dataclass(frozen=True)
class Decline:
    """The validation loss has risen from its best."""

    best: Event
    last: Event
    training_loss: tuple[float, float]  # at those two steps

    @property
    def overfitted(self) -> bool:
        before, after = self.training_loss
        return after < before

    def describe(self) -> str:
        before, after = self.training_loss
        rise = (
            f"validation loss was best at step {self.best.step:,} ({self.best.loss:.4f}), "
            f"and rose to {self.last.loss:.4f} by step {self.last.step:,}"
        )
        if not self.overfitted:
            return f"The model got worse: its {rise}. The training loss did not fall either, so try a lower rate."
        return (
            f"The run overfitted: its {rise}, while the training loss fell from {before:.3g} to {after:.3g}. "
            "The later steps memorised the training data, so add data or train for fewer steps."
        )


@dataclass(frozen=True)
class Outcome:
    status: str
    style: str  # a CSS class
    notices: list[str]


def decline(run: History) -> Decline | None:
    best = run.best
    if not best or run.rewards:  # under a reward the loss is not what is learnt
        return None
    last = run.validations[-1]
    if not last.loss - best.loss > _WORSE * max(1, best.loss):
        return None
    return Decline(best, last, (run.training_loss(best.step), run.training_loss(last.step)))


def outcome(run: History) -> Outcome:
    state, notices = _state(run)
    ends = RunFolder(run.path).earlier_ends()
    if state != "finished" and ends:
        notices.append(
            f"This is an extension. The model that had finished stays in {ends[-1].path.name}, and commands that open "
            "this run use it until the extension does better."
        )
    faults = []
    if found := decline(run):
        faults.append("overfitted" if found.overfitted else "past its best")
        kept = ""
        if run.status.finished and run.settings.get("checkpoint.save", True) and not run.best_teacher:
            kept = f" Commands that open this run use the checkpoint of step {found.best.step:,}."
        notices.append(found.describe() + kept)
    if run.record.get("teachers", {}).get("used") == []:
        notices.append("At the measured speed the time was too short for an ensemble, so this is one plain model.")
    if teacher := run.best_teacher:
        when = "did not beat" if state == "finished" else "has not yet beaten"
        notices.append(f"The student {when} {teacher.name} in validation, so that teacher is the run's model.")
    own = gains.changes(run.events, run.best.step).get("validation") if run.best and not run.rewards else None
    if own and own.after > own.before:
        faults.append("worse than its base")
        notices.append(
            f"The base did better on the validation text, with {own.before:.4f} bits per byte against {own.after:.4f}."
        )
    style = "worse" if faults and state == "finished" else state
    return Outcome(", ".join([state, *faults]), style, notices)


def _state(run: History) -> tuple[str, list[str]]:
    """Return a word for the run's status, and the notices that go with it."""
    status = run.status
    if status.state == "killed":
        return "killed", [f"The run {status.describe()}: no job holds its lock. The same command continues it."]
    if status.state != "training":
        return status.state, [status.reason] if status.reason else []
    now = time.time()
    has_started = run.last("start", "extend") is not None
    written = max(file.stat().st_mtime for file in [run.path / "run.json", *run.path.glob("*.jsonl")])
    if has_started and now - written > _SILENCE_SECONDS:
        return "silent", [f"A job holds the run, but has written nothing for {duration(now - written)}. It may hang."]
    progress = f"had reached step {run.step:,}" if has_started else "had not started to train"
    if status.teacher:
        progress = f"had reached teacher {status.teacher}"
    notice = f"As of {moment(now)} the run {progress}. This page does not update itself: write the report again."
    return "running", [notice]


@dataclass(frozen=True)
class Incident:
    """An entry in the page's list of spikes, rollbacks, restarts and failures."""

    event: Event
    style: str  # a CSS class
    title: str
    description: str
    batch: str = ""  # which samples the event's text is from


def _samples(first: int, end: int) -> str:
    return f"{first:,} to {end - 1:,}" if end - first > 1 else f"{first:,}"


def _spike(event: Event) -> Incident:
    if event.samples and (event.kind, event.action) == ("spike", "skip") and math.isnan(event.loss):
        description = f"The bad data goes on to sample {event.samples[1] - 1:,}, and is all left out."
        return Incident(event, "spike", "Bad data", description, f"Samples {_samples(*event.samples)}")
    sizes = {"loss": event.loss, "gradient norm": event.grad_norm}
    seen = ", ".join(f"{name} {value:.4g}" for name, value in sizes.items() if not math.isnan(value))
    description = f"{seen.capitalize()}. " if seen else ""
    if not math.isnan(event.harm):
        description += f"The loss on earlier batches rose by {event.harm:.3g}. "
    description += _ACTIONS.get(event.action, "")
    batch = "The batch" if event.text else ""
    if event.samples:
        batch = f"The batch: samples {_samples(*event.samples)}"
    return Incident(event, "spike", _KINDS.get(event.kind, event.kind), description, batch)


def _rollback(event: Event, earlier_factor: float) -> Incident:
    """An event's factor on the rate includes that of the rollbacks before it."""
    ranges = ", ".join(_samples(*each) for each in event.skipped or [])
    factor = event.lr_factor / earlier_factor
    sentences = []
    if ranges:
        sentences.append(f"Samples {ranges} are left out.")
    if factor != 1:
        sentences.append(f"The rate is {rate_cut(factor, event.lr_factor)}.")
    if event.lost_seconds:
        sentences.append(f"This lost {duration(event.lost_seconds)}.")
    title = "Rollback" if event.to_step is None else f"Rollback to step {event.to_step:,}"
    return Incident(event, "rollback", title, " ".join(sentences))


def _restart(restart: Restart) -> Incident:
    description = f"No job ran for {duration(restart.down_seconds)}."
    if restart.lost_seconds:
        description += f" The work since the checkpoint, {duration(restart.lost_seconds)}, was lost."
    return Incident(restart.start, "restart", "Restart after a crash" if restart.crashed else "Continued", description)


def _incident(event: Event) -> Incident | None:
    match event.event:
        case "spike":
            return _spike(event)
        case "rollback" if event.skipped == []:
            description = f"The checkpoints after step {event.to_step or 0:,} were deleted, since they are not sound."
            return Incident(event, "skip", "Discarded", description)
        case "damaged":
            return Incident(event, "failure", "Damaged checkpoint", event.message)
        case "failure":
            return Incident(event, "failure", "Failure", event.message)
        case "stop":
            return Incident(event, "skip", "Stopped", event.reason)
        case "extend":
            return Incident(event, "extend", "Extended", f"The budget is {event.steps:,} steps." if event.steps else "")
        case "slow_rank":
            who = "A rank" if event.rank is None else f"Rank {event.rank}"
            if event.host:
                who += f" on {event.host}"
            how = "is slower than" if math.isnan(event.ratio) else f"takes {event.ratio:.3g} times as long as"
            return Incident(event, "spike", "Slow rank", f"{who} {how} the others.")
    return None


def incidents(run: History) -> list[Incident]:
    """Return the run's incidents in the order of its events."""
    by_event = {id(restart.start): _restart(restart) for restart in run.time_spent.restarts}
    factor = 1.0
    for rollback in run.time_spent.rollbacks:
        by_event[id(rollback)] = _rollback(rollback, factor)
        factor = rollback.lr_factor
    found = [by_event.get(id(event)) or _incident(event) for event in run.events]
    return [incident for incident in found if incident]
