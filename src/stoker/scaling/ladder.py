"""A ladder of small models on IsoFLOP curves (Hoffmann et al. 2022), and the law that it gives."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from stoker.config import Table
from stoker.cost_model import shapes, step_time
from stoker.errors import StokerError
from stoker.messages import count, log
from stoker.model import flops_per_token
from stoker.outputs import ChartFile
from stoker.scaling import charts, fitting
from stoker.scaling.design import Designer
from stoker.scaling.laws import AdjustedLaw
from stoker.scaling.runs import SweepFolder
from stoker.training.settings import stack

BUDGETS = [2.5**-level for level in (3, 2, 1, 0)]  # as shares of the largest
SIZES, _SIZE_STEP = 4, 1.8  # on each curve, and the factor between them
_LONGEST = 80  # tokens for each parameter of a curve's smallest model, so that its largest has 2.4
_MOST_PASSES = 2  # the law is for text that is as good as fresh
_FEWEST_STEPS = 8
_TRIES = 6  # at a ladder that spends the budget. The nearest is then stretched to it
_CHECKED = 10  # times the largest budget
GOOD_CHECK = 0.03  # the most that a law worth planning with is off by there


def middle_size(flops: float) -> float:
    return max(shapes.SMALLEST, math.sqrt(flops / (6 * 20)))


def planned_run(designer: Designer, name: str, size: float | None, flops: float, tokens: float | None = None) -> Table:
    """One run of a design, with `flops` unless its `tokens` are given."""
    draft = designer.draft(size, tokens or flops / (6 * (size or 1e8)))
    draft = designer.draft(size, tokens := tokens or flops / flops_per_token(draft.work.spec))
    work = draft.work
    steps = max(1, round(tokens / work.step_tokens))
    tokens = steps * work.step_tokens
    return {
        "name": name,
        "parameters": draft.active,
        "vocab_size": work.spec.vocab_size,
        "context": work.spec.context,
        "tokens": tokens,
        "flops": float(tokens * flops_per_token(work.spec)),
        "steps": steps,
        "seconds": tokens / step_time.tokens_per_second(work, designer.card),
        "settings": stack([draft.table, {"train": {"tokens": tokens}}]),
    }


def _nearest_usual(size: float, usual: Sequence[int], above: float = 0) -> float:
    """The loss is a smooth function of the size only among models of the same proportions."""
    return min((each for each in usual if each > above), key=lambda each: abs(math.log(each / size)), default=size)


def _isoflop_runs(designer: Designer, largest: float) -> list[Table]:
    middle = middle_size(largest)  # losses can be compared only with one vocabulary and one context
    shared = {"vocab_size": designer.vocab_size or shapes.vocab_for(middle), "context": shapes.context_for(middle)}
    designer = replace(designer, asked=stack([{"model": shared}, designer.asked]))
    floor, runs = designer.draft(shapes.SMALLEST, 1e6).active, []
    usual = shapes.usual_sizes(designer.asked["model"])
    for curve, share in enumerate(BUDGETS, 1):
        smallest, size = max(floor, math.sqrt(share * largest / (6 * _LONGEST))), 0.0
        for index in range(SIZES):
            size = _nearest_usual(smallest * _SIZE_STEP**index, usual, above=size)
            runs.append(planned_run(designer, f"{curve}{'abcd'[index]}", size, share * largest))
    return runs


def _stretched(run: Table, factor: float) -> Table:
    steps = max(1, round(factor * run["steps"]))
    tokens = run["tokens"] // run["steps"] * steps
    longer = {key: run[key] * steps / run["steps"] for key in ("flops", "seconds")}
    return stack([run, longer, {"steps": steps, "tokens": tokens, "settings": {"train": {"tokens": tokens}}}])


def _passes(runs: list[Table], designer: Designer) -> float:
    return float(max(run["tokens"] for run in runs) / designer.unique_tokens)


def within(runs: list[Table], seconds: float, designer: Designer | None = None) -> list[Table]:
    """Stretched alike to take `seconds` in all. With a `designer`, no further than its text allows."""
    factor = seconds / sum(run["seconds"] for run in runs)
    factor = factor / max(1, factor * _passes(runs, designer) / _MOST_PASSES) if designer else factor
    return [_stretched(run, factor) for run in runs]


def design(designer: Designer, flops: float | None, seconds: float | None) -> list[Table]:
    """The largest ladder that the text allows, with `flops` in its largest runs or `seconds` in all."""
    largest, slope = flops or (seconds or 0) * 0.1 * designer.card.flops / (SIZES * sum(BUDGETS)), 0.6
    tried: list[tuple[float, float, list[Table]]] = []
    while not tried or (len(tried) < _TRIES and abs(tried[-1][1]) > 0.15):
        runs = _isoflop_runs(designer, largest)
        spent = sum(run["seconds"] for run in runs) / seconds if seconds else largest / (flops or 1)
        excess = math.log(max(spent, _passes(runs, designer) / _MOST_PASSES))
        if tried:  # small models cannot fill a GPU, so the time grows much more slowly than their FLOPs
            slope = min(1.0, max(0.3, (excess - tried[-1][1]) / math.log(largest / tried[-1][0])))
        tried.append((largest, excess, runs))
        largest *= math.exp(-excess / slope)
    _, excess, runs = min(tried, key=lambda each: abs(each[1]))
    return [_stretched(run, math.exp(-excess)) for run in runs]


def check_ladder(runs: list[Table], designer: Designer) -> None:
    if min(run["steps"] for run in runs) < _FEWEST_STEPS:
        raise StokerError(
            f"The sweep's smallest runs would have fewer than {_FEWEST_STEPS} steps. "
            "Raise --time or --flops, add text, or use a smaller --vocab-size."
        )
    if _passes(runs, designer) > 0.99 * _MOST_PASSES:
        log.warning("The text is small for this budget, so the sweep is shorter: no run repeats it more than twice.")


@dataclass(frozen=True)
class Ladder:
    path: str
    fit: fitting.Fit
    check: dict[str, float] | None  # a larger run, which the fit has not seen

    def as_json(self) -> dict[str, Any]:
        return self.fit.as_json() | {"path": self.path, "check": self.check}

    def as_text(self) -> str:
        lines = [self.fit.as_text(), ""]
        if check := self.check:
            lines.append(
                f"At {_CHECKED} times the compute, {count(check['parameters'])} parameters on {count(check['tokens'])} "
                f"tokens: predicted {check['predicted_loss']:.3f}, "
                f"trained to {check['loss']:.3f} ({check['error']:+.1%})."
            )
        return "\n".join([*lines, f"Plan with it: stoker plan --fit {shlex.quote(self.path)} --time 1h"])


def run_ladder(runs: SweepFolder, designer: Designer, check: bool) -> Ladder:
    planned = runs.design["runs"]
    for number, run in enumerate(planned, 1):
        runs.loss(run, f"Run {number} of {len(planned)}")
        runs.write_table(fitting.RUNS, ["name", "parameters", "tokens", "flops"], planned)
    fit, checked = fitting.fit(runs.path), None
    if find_spec("matplotlib"):
        charts.draw_fit(fit, ChartFile.in_own_folder(runs.path / "fit.svg"))
    if check:
        adjusted_law, points = AdjustedLaw(fit.predictor.law, designer.unique_tokens), fit.points
        if "check" not in runs.design:
            size = adjusted_law.size_within(_CHECKED * 6 * max(points.parameters * points.tokens))
            size = min(max(size, points.parameters.min()), 4 * points.parameters.max())
            size = _nearest_usual(size, shapes.usual_sizes(designer.asked["model"]))
            runs.store(check=planned_run(designer, "check", size, _CHECKED * points.flops.max()))
        run = runs.design["check"]
        predicted = adjusted_law.loss(run["parameters"], run["tokens"])
        loss = runs.loss(run, f"The check, predicted to reach {predicted:.3f}")
        if math.isnan(loss):
            raise StokerError(f"The check diverged. `stoker fit {runs.path}` still gives the law.")
        checked = {key: run[key] for key in ("parameters", "tokens", "flops")}
        checked |= {"predicted_loss": predicted, "loss": loss, "error": predicted / loss - 1}
        runs.store(check_error=checked["error"])
        if abs(checked["error"]) > GOOD_CHECK:
            log.warning("The law missed the check, so do not rely on it. Sweep for longer, or on more text.")
    return Ladder(str(runs.path), fit, checked)
