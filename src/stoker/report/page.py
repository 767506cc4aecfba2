"""Fills the HTML templates."""

import base64
import hashlib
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
from stoker.messages import printable
from stoker.report import charts, gains, plot, summary, words
from stoker.report.card import data_card
from stoker.report.history import History
from stoker.report.outcome import decline, incidents, outcome

_MAX_SAMPLES = 24
_MAX_INCIDENTS = 200


def render(paths: Sequence[Path]) -> str:
    """Return the page of one run folder, or the comparison of several."""
    runs = [History(path, name) for path, name in zip(paths, _short_names(paths), strict=True)]
    return _run_page(runs[0]) if len(runs) == 1 else _comparison_page(runs)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell them apart. The paths must be distinct."""
    parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return [Path(*each[-depth:]).as_posix() for each in parts]


def _run_page(run: History) -> str:
    card, no_card = data_card(run)
    all_incidents = incidents(run)
    half = _MAX_INCIDENTS // 2
    sample_indices = np.linspace(0, len(run.samples) - 1, min(len(run.samples), _MAX_SAMPLES)).round().astype(int)
    return _render(
        "run.html",
        run=run,
        outcome=outcome(run),
        declined=decline(run),
        description=summary.description(run),
        headline=summary.headline(run),
        gains=gains.as_table(gains.changes(run.events, run.best.step) if run.best else {}),
        ensemble=summary.ensemble(run),
        charts=charts.training_charts(run),
        layer_charts=charts.layer_charts(run),
        expert_charts=charts.expert_charts(run),
        skipped=len(run.skipped_steps),
        incidents=all_incidents[:half] + all_incidents[half:][-half:],
        incident_count=len(all_incidents),
        samples=[run.samples[index] for index in sample_indices],
        costs=summary.costs(run),
        card=card,
        no_card=no_card,
        settings=summary.settings_by_section(run),
    )


def _comparison_page(runs: Sequence[History]) -> str:
    groups = summary.by_validation_text(runs)
    results = [
        (summary.side_by_side(title, group), [charts.run_style(runs.index(run)) for run in group])
        for title, group in groups.items()
    ]
    return _render(
        "comparison.html",
        runs=runs,
        outcomes=[outcome(run) for run in runs],
        results=results,
        charts=charts.comparison_charts(runs, groups),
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
        "mark_names": charts.MARKS,
        "grid": plot.GRID,
    }
    return environment


def _render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values, now=time.time())
