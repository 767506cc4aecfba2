"""What happened in a run: as one HTML page, and in TensorBoard and Weights & Biases. It imports without PyTorch."""

import os
from collections.abc import Sequence
from pathlib import Path

from stoker.checkpoint.atomic import PARTIAL, require_local
from stoker.errors import StokerError
from stoker.messages import log
from stoker.outputs import is_report, require_replaceable

__all__ = ["update_report", "write_report"]


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page of one run, or the comparison of several, and return its path. The runs may still be training."""
    from stoker.report.page import render  # a new run needs it only at its end

    paths = list({Path(run).resolve(): Path(run) for run in runs}.values())
    if not paths:
        raise StokerError("There is no run to report on. Give the folder that `stoker train` had as --out.")
    out = Path(out) if out else paths[0] / ("report.html" if len(paths) == 1 else "comparison.html")
    if out.suffix.lower() not in (".html", ".htm"):  # which also keeps it from replacing a file of the run
        raise StokerError(f"The report is a web page, so give it a name that ends in .html, not {out}.")
    require_local(out)
    require_replaceable(out, "--out", is_report)
    try:
        page = render(paths)
    except OSError as error:
        raise StokerError(f"{error.filename} cannot be read: {error.strerror}.") from None
    _write(out, page)
    return out


def update_report(run: Path) -> None:
    """Write the page of a job's own run. A failure is only a warning, so that it cannot hide how the job ended."""
    try:
        log.info("Report: %s", write_report([run]))
    except (StokerError, OSError) as error:
        log.warning("The report was not written. %s", error)


def _write(out: Path, page: str) -> None:
    partial = out.with_name(f".{out.name}.{os.getpid()}{PARTIAL}")  # the trainer and a user may write at once
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(page.encode(errors="backslashreplace"))
            partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StokerError(f"The report cannot be written to {out}: {error.strerror}. Choose another --out.") from None
