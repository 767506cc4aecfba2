"""Fills the templates, and writes the page."""

import base64
import hashlib
import os
import time
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import stoker
from stoker.checkpoint.folder import PARTIAL, require_local
from stoker.errors import StokerError
from stoker.messages import log, printable
from stoker.outputs import is_report, require_replaceable
from stoker.report import curves, gains, plot, summary, words
from stoker.report.card import data_card
from stoker.report.experts import expert_charts
from stoker.report.history import History
from stoker.report.incidents import incidents
from stoker.report.outcome import decline, outcome

_MOST_SAMPLES = 24
_MOST_INCIDENTS = 200


def write_report(runs: Sequence[Path], out: Path | None = None) -> Path:
    """Write the page of one run, or the comparison of several, and return its path. The runs may be going on."""
    paths = list({Path(run).resolve(): Path(run) for run in runs}.values())
    if not paths:
        raise StokerError("There is no run to report on. Give the folder that `stoker train` had as --out.")
    out = Path(out) if out else paths[0] / ("report.html" if len(paths) == 1 else "comparison.html")
    if out.suffix.lower() not in (".html", ".htm"):  # which also keeps it from replacing a file of the run
        raise StokerError(f"The report is a web page, so give it a name that ends in .html, not {out}.")
    require_local(out)
    require_replaceable(out, "--out", is_report)
    try:
        histories = [History(path, name) for path, name in zip(paths, _names(paths), strict=True)]
        page = _run_page(histories[0]) if len(paths) == 1 else _comparison_page(histories)
    except OSError as error:
        raise StokerError(f"{error.filename} cannot be read: {error.strerror}.") from None
    _write(out, page)
    return out


def update_report(run: Path) -> None:
    """Write the page of a job's own run. It raises nothing, since the job's outcome must stay the last word."""
    try:
        log.info("Report: %s", write_report([run]))
    except (StokerError, OSError) as error:
        log.warning("The report was not written. %s", error)


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [path.resolve().parts for path in paths]
    depth = next(n for n in range(1, max(map(len, parts)) + 1) if len({each[-n:] for each in parts}) == len(parts))
    return [Path(*each[-depth:]).as_posix() for each in parts]


def _run_page(run: History) -> str:
    card, no_card = data_card(run)
    happened, half = incidents(run), _MOST_INCIDENTS // 2
    spread = np.linspace(0, len(run.samples) - 1, min(len(run.samples), _MOST_SAMPLES)).round().astype(int)
    return _render(
        "run.html",
        run=run,
        outcome=outcome(run),
        declined=decline(run),
        description=summary.description(run),
        headline=summary.headline(run),
        gains=gains.as_table(gains.changes(run.events, run.best.step) if run.best else {}),
        charts=curves.training_charts(run),
        layer_charts=curves.layer_charts(run),
        expert_charts=expert_charts(run),
        skipped=len(run.skipped_steps),
        incidents=happened[:half] + happened[half:][-half:],
        incident_count=len(happened),
        samples=[run.samples[index] for index in spread],
        costs=summary.costs(run),
        card=card,
        no_card=no_card,
        settings=summary.settings_by_section(run),
    )


def _comparison_page(runs: Sequence[History]) -> str:
    groups = summary.by_validation_text(runs)
    results = [
        (summary.side_by_side(title, group), [curves.run_style(runs.index(run)) for run in group])
        for title, group in groups.items()
    ]
    return _render(
        "comparison.html",
        runs=runs,
        outcomes=[outcome(run) for run in runs],
        results=results,
        charts=curves.comparison_charts(runs, groups),
        differences=summary.differences(runs),
    )


def _visible(value: Any) -> Any:
    """A browser hides control characters, and they may be the very thing that is wrong with a batch."""
    return printable(value) if type(value) is str else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("stoker.report"),
        autoescape=True,
        finalize=_visible,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = (files("stoker.report") / "templates" / "style.css").read_text(encoding="utf-8")
    environment.globals |= {
        "style": Markup(style),
        "style_hash": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        "version": stoker.__version__,
        "moment": words.moment,
        "mark_names": curves.MARKS,
        "grid": plot.GRID,
    }
    return environment


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values, now=time.time())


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
