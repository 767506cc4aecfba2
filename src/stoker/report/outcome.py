"""Says in words where a run stands, and whether its model got worse on the way."""

import time
from dataclasses import dataclass

from stoker.checkpoint.run_folder import RunFolder
from stoker.report import gains
from stoker.report.history import History
from stoker.report.logs import Event
from stoker.report.words import duration, moment

_SILENCE_SECONDS = 1800  # longer than any step, validation or save
_WORSE = 0.02  # a validation loss must rise by this much, and by this share of itself, to count as worse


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
        best, last, (before, after) = self.best, self.last, self.training_loss
        rise = (
            f"validation loss was best at step {best.step:,} ({best.loss:.4f}), "
            f"and rose to {last.loss:.4f} by step {last.step:,}"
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
    style: str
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
    if state != "finished" and (ends := RunFolder(run.path).earlier_ends()):
        notices.append(
            f"This is an extension. The model that had finished stays in {ends[-1].path.name}, and commands that open "
            "this run use it until the extension does better."
        )
    faults = []
    if found := decline(run):
        faults.append("overfitted" if found.overfitted else "past its best")
        kept = ""
        if run.status.finished and run.settings.get("checkpoint.save", True):
            kept = f" Commands that open this run use the checkpoint of step {found.best.step:,}."
        notices.append(found.describe() + kept)
    own = gains.changes(run.events, run.best.step).get("validation") if run.best and not run.rewards else None
    if own and own.after > own.before:
        faults.append("worse than its base")
        notices.append(
            f"The base did better on the validation text, with {own.before:.4f} bits per byte against {own.after:.4f}."
        )
    return Outcome(", ".join([state, *faults]), "worse" if faults and state == "finished" else state, notices)


def _state(run: History) -> tuple[str, list[str]]:
    status, latest = run.status, run.last("start", "extend", "finish", "stop", "failure")
    if status.finished:
        return "finished", []
    if latest and latest.event in ("stop", "failure"):  # a job writes its last page while it still holds the lock
        return "stopped" if latest.event == "stop" else "failed", list(filter(None, [latest.message, latest.reason]))
    if status.state != "training":
        return "killed", [f"The run {status.describe()}: no job holds its lock. The same command continues it."]
    now = time.time()
    written = max(file.stat().st_mtime for file in [run.path / "run.json", *run.path.glob("*.jsonl")])
    if latest and now - written > _SILENCE_SECONDS:
        return "silent", [f"A job holds the run, but has written nothing for {duration(now - written)}. It may hang."]
    progress = f"had reached step {run.step:,}" if latest else "had not started to train"
    return "running", [
        f"As of {moment(now)} the run {progress}. This page does not update itself: write the report again."
    ]
