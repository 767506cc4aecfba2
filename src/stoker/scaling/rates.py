"""A sweep of the learning rate, at one width or several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from stoker.config import Table
from stoker.cost_model import shapes
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import ModelSpec
from stoker.outputs import ChartFile
from stoker.scaling import charts, regression
from stoker.scaling.design import Designer
from stoker.scaling.ladder import middle_size, planned_run
from stoker.scaling.runs import SweepFolder
from stoker.training.settings import section, stack

USUAL = [2.0**power for power in range(-3, 4)]  # times the optimizer's own rate


def _at_width(spec: ModelSpec, width: int) -> Table:
    """Heads are added and keep their size, as muP needs."""
    if spec.per_layer:
        raise StokerError("--widths cannot scale the sizes in model.per_layer. Leave one of them out.")
    if width % spec.head_size:
        raise StokerError(f"--widths {width} is not a multiple of model.head_size={spec.head_size}. Change either.")
    heads, times = max(1, round(spec.heads * width / spec.width)), width / spec.width
    kv_heads = heads // math.gcd(heads, spec.heads // spec.kv_heads)

    def scaled(size: int, multiple: int) -> int:
        return size and multiple * max(1, round(size * times / multiple))

    return {
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "hidden": scaled(spec.hidden, 16),
        "experts": {"hidden": scaled(spec.experts.hidden, 16)},
        "latent": {"kv_rank": scaled(spec.latent.kv_rank, 1), "q_rank": scaled(spec.latent.q_rank, 1)},
    }


def design(
    designer: Designer,
    rates: Sequence[float],
    widths: Sequence[int],
    flops: float | None,
    seconds: float | None,
    tokens: float | None,
) -> list[Table]:
    """Every run has the same tokens: `tokens`, or what `seconds` buy in all, or what `flops` buy the first model."""
    flops = flops or (seconds or 0) * 0.2 * designer.card.flops / (len(rates or USUAL) * len(widths or [0]))
    given = designer.preset or {"layers", "width"} <= section(designer.asked, "model").keys()
    size = None if given else tokens / 20 if tokens else middle_size(flops)
    first = planned_run(designer, "", size, flops, tokens)
    for _ in range(3):
        settings = designer.settings(first["settings"], first["tokens"])
        spec = settings.model
        # Spelled out, so that the recipe cannot choose otherwise for another width or rate.
        same = {name: getattr(settings, name).model_dump() for name in ("model", "optimizer", "schedule")}
        if len(widths) > 1 and "base_width" not in section(designer.asked, "model"):
            same["model"]["base_width"] = min(widths)
        same["guard"], runs = {"enabled": False}, []  # it would lower a rate that is too high
        for width in widths or [spec.width]:
            for rate in rates or [float(f"{factor * settings.optimizer.lr:.3g}") for factor in USUAL]:
                change = {"model": _at_width(spec, width) if widths else {}, "optimizer": {"lr": rate}}
                one = replace(designer, asked=stack([first["settings"], same, change]))
                runs.append(
                    planned_run(one, f"{width}-{rate:g}", None, 0, first["tokens"]) | {"width": width, "lr": rate}
                )
        if not seconds or abs(math.log(scale := seconds / sum(run["seconds"] for run in runs))) < 0.05:
            break
        first = planned_run(designer, "", size, 0, first["tokens"] * scale)
    return runs


def vocab_size(run: Table) -> int:
    """One that suits the blocks of a run that was designed without data."""
    tables = 1 if run["settings"]["model"]["tied_head"] else 2
    embeddings = tables * run["vocab_size"] * run["width"]
    return min(int(run["vocab_size"]), shapes.vocab_for(1.5 * (run["parameters"] - embeddings)))


@dataclass(frozen=True)
class Rates:
    path: str
    losses: dict[int, dict[float, float]]  # by width, then by rate; NaN where it diverged
    base_width: int

    def best(self, width: int) -> tuple[float | None, bool]:
        """By a parabola through the lowest loss and its neighbours, and whether it has one on each side."""
        rates, losses = np.array(sorted(self.losses[width].items())).T
        if np.isnan(losses).all():
            return None, False
        lowest = int(np.nanargmin(losses))
        near, inside = slice(lowest - 1, lowest + 2), 0 < lowest < len(rates) - 1
        found = inside and np.isfinite(losses[near]).all() and regression.vertex(rates[near], losses[near])
        return float(f"{found[0] if found else rates[lowest]:.3g}"), inside

    def as_json(self) -> dict[str, Any]:
        runs = [(width, *pair) for width, by_rate in self.losses.items() for pair in by_rate.items()]
        return {
            "path": self.path,
            "runs": [{"width": w, "lr": rate, "loss": None if math.isnan(loss) else loss} for w, rate, loss in runs],
            "best": {width: self.best(width)[0] for width in self.losses},
            "base_width": self.base_width,
        }

    def as_text(self) -> str:
        rows = [["optimizer.lr", *(f"width {width}" for width in self.losses)]]
        for rate in next(iter(self.losses.values())):
            losses = (by_rate[rate] for by_rate in self.losses.values())
            rows.append([f"{rate:g}", *("diverged" if math.isnan(loss) else f"{loss:.4f}" for loss in losses)])
        rows.append(["best", *(str(self.best(width)[0] or "none") for width in self.losses)])
        lines = ["".join(f"{cell:<14}" for cell in row).rstrip() for row in rows]
        if best := self.best(max(self.losses))[0]:
            mup = f" --set model.base_width={self.base_width}, at any width" if self.base_width else ""
            lines += ["", f"Train with --set optimizer.lr={best}{mup}"]
        return "\n".join(lines)


def search(runs: SweepFolder, preset: str | None) -> Rates:
    trials, losses = runs.design["runs"], defaultdict[int, dict[float, float]](dict)
    for number, run in enumerate(trials, 1):
        losses[run["width"]][run["lr"]] = runs.loss(run, f"Run {number} of {len(trials)}, rate {run['lr']:g}", preset)
        runs.write_table("rates.csv", ["name", "width", "lr", "parameters", "tokens"], trials)
    found = Rates(str(runs.path), dict(losses), trials[0]["settings"]["model"]["base_width"])
    for width in losses:
        if not found.best(width)[1]:
            log.warning(
                "At width %d the best rate may lie outside those that were tried. Give others with --lr.", width
            )
    if find_spec("matplotlib"):
        charts.draw_rates(found.losses, ChartFile.in_own_folder(runs.path / "rates.svg"))
    return found
