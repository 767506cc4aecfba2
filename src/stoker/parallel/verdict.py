"""Why a job ended: from what each rank reports, to the one cause that all of them give."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.errors import StokerError

CRASH, USER_ERROR, INTERRUPT = 1, StokerError.status, 130  # exit statuses

# `refused` is an error that the user can fix. `cut off` is a failed collective, which is rarely the cause.
Ending = Literal["finished", "interrupted", "refused", "crashed", "cut off"]
PEACEFUL = ("finished", "interrupted")


@dataclass
class Report:
    """What a rank tells the others with each heartbeat."""

    rank: int
    host: str
    beats: int = 0
    calls: int = 0  # of the methods that all ranks call in the same order
    waiting: bool = False  # inside one of them
    ending: Ending | None = None
    message: str = ""


class Verdict(NamedTuple):
    status: int
    message: str = ""  # empty unless the job failed


class RankFailure(StokerError):
    """The job has failed, on this rank or another. `status` is the exit status that suits the cause."""

    def __init__(self, message: str, status: int = CRASH) -> None:
        super().__init__(message)
        self.status = status


def classify(error: BaseException | None) -> tuple[Ending, str]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", ""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", ""
    if isinstance(error, OSError) and error.strerror:
        return "refused", f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, StokerError | OSError):
        return "refused", str(error)
    message = f"{type(error).__name__}: {error}"
    if error.__cause__ and (cause := classify(error.__cause__))[0] == "cut off":
        return cause
    # Gloo raises a plain RuntimeError that starts with its source file.
    return "cut off" if re.search(r"^Dist\w*Error|gloo.transport", message) else "crashed", message


def judge(reports: list[Report], first: int | None, silent: list[int]) -> Verdict:
    """`first` is the rank that failed first, and `silent` are those whose heartbeat has stopped."""
    in_order = sorted(reports, key=lambda report: report.rank != first)
    for cause in in_order:
        if cause.ending == "crashed":
            return Verdict(CRASH, f"{_names([cause])}: {cause.message}")
        if cause.ending == "refused":
            together = all(report.message == cause.message for report in reports)
            return Verdict(USER_ERROR, cause.message if together else f"{_names([cause])}: {cause.message}")
    if silent:
        return Verdict(CRASH, f"{_names([reports[rank] for rank in silent])}: no heartbeat, so dead or frozen.")
    interrupted = [report for report in reports if report.ending == "interrupted"]
    if all(report.ending in PEACEFUL for report in reports):
        return Verdict(INTERRUPT if interrupted else 0)
    if interrupted:
        return Verdict(INTERRUPT, f"{_names(interrupted)}: interrupted while the other ranks went on.")
    if finished := [report for report in reports if report.ending == "finished"]:
        return Verdict(CRASH, f"{_names(finished)}: finished while the other ranks went on.")
    busy = [report for report in reports if not report.ending and not report.waiting]
    if busy and any(re.search(r"timed out|timeout", report.message, re.IGNORECASE) for report in reports):
        fewest = min(report.calls for report in busy)
        behind = [report for report in busy if report.calls == fewest]
        return Verdict(CRASH, f"{_names(behind)}: hung or far behind, so the other ranks timed out.")
    cause = next(report for report in in_order if report.ending)
    return Verdict(CRASH, f"{_names([cause])}: {cause.message}")


def _names(reports: list[Report]) -> str:
    names = ", ".join(f"rank {report.rank} on {report.host}" for report in reports[:4])
    return names + (f" and {len(reports) - 4} more" if len(reports) > 4 else "")
