"""Fits the constants of many GPUs to half of the published runs, and predicts the rest.

python benchmarks/measure_published.py DATA
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from scaling.published import FITTING, runs
from stoker.cost_model.step_time import FITTED

every = runs(Path(sys.argv[1]))


def predicted(run, a100, wire, waiting, scores):
    if "A100" in run.card.name:
        run = run._replace(card=replace(run.card, sustained=a100), software=run.software._replace(score_bytes=scores))
    return run.predicted(FITTED._replace(wire=wire, waiting=waiting))


def errors(unknowns):
    return [np.log(predicted(run, *unknowns) / run.tflops) for run in every if run.name in FITTING]


best = least_squares(errors, [0.8, 0.7, 0.01, 32], bounds=([0.5, 0.2, 0, 10], [1, 1, 0.05, 200])).x
print("fitted: the A100's sustained share {:.3f}, wire {:.3f}, waiting {:.4f}, bytes for a score {:.0f}".format(*best))
for run in every:
    now, role = run.predicted(), "fitted" if run.name in FITTING else "held out"
    print(f"{run.name:<24}{role:<10}{run.tflops} TFLOP/s, predicted {now:.0f} ({now / run.tflops - 1:+.1%})")
