"""Every layout, on real ranks over gloo, against one process that takes each batch whole."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from stoker.config import parse_assignment
from stoker.parallel.launch import launch

ALIASES = {"zero", "tensor", "pipeline", "schedule", "replicas", "offload"}
# The models between them have tied and untied heads, biases, learned positions, QK-norm, windows and dropout.
ADAMW = "spec=gpt2 optimizer.kind=adamw model.dropout=0.1 optimizer.eps=1e-3"
MUON = "spec=window optimizer.kind=muon optimizer.split_heads=true optimizer.even_neurons=true optimizer.eps=1e-3"
LAMB = "spec=llama-grouped-tied-bias optimizer.kind=lamb optimizer.eps=1e-3"
SHAMPOO = "spec=llama optimizer.kind=shampoo optimizer.shampoo_block=16 optimizer.shampoo_every=3 optimizer.eps=1e-3"
RULES = {"adamw": ADAMW, "muon": MUON, "lamb": LAMB, "shampoo": SHAMPOO}
ZEROS = [f"zero={stage}" for stage in range(4)]
RAMP = "train.first_batch_size=4 train.ramp_steps=4 schedule.batch_scaling=sqrt"

LAYOUTS = {
    2: [*ZEROS, "tensor=2", "pipeline=2 schedule=gpipe", "pipeline=2", "pipeline=2 schedule=interleaved"],
    4: [*ZEROS, "zero=3 replicas=2", "zero=1 replicas=2", "tensor=4", "pipeline=4", "pipeline=4 schedule=gpipe"],
    8: ["tensor=2 pipeline=2 zero=1", "tensor=2 pipeline=2 zero=3 schedule=interleaved train.recompute=full"],
}
LAYOUTS[4] += ["pipeline=2 schedule=interleaved zero=2", "tensor=2 zero=3"]
CASES = [(ranks, layout, rule) for ranks, each in LAYOUTS.items() for layout in each for rule in ("adamw", "muon")]
CASES += [
    (2, "zero=2", "lamb"),
    (2, "zero=1", "shampoo"),
    (2, "zero=2 offload=true", "adamw"),
    (2, "zero=3 offload=true train.recompute=selective", "muon"),
    (2, "tensor=2 offload=true train.recompute=selective model.logit_cap=2", "lamb"),
    (2, f"pipeline=2 {RAMP}", "adamw"),
    (2, f"zero=3 {RAMP}", "muon"),
    (4, "tensor=2 zero=3", "shampoo"),
    (4, "tensor=2 zero=0 train.recompute=full", "lamb"),
    (4, "pipeline=2 zero=3", "lamb"),
]


def settings_of(layout, rule):
    pairs = map(parse_assignment, f"{RULES[rule]} {layout}".split())
    return {f"parallel.{key}" if key in ALIASES else key: value for key, value in pairs}


def results(ranks):
    """One launch for all the cases of this many ranks."""
    cases = {f"{layout} {rule}": settings_of(layout, rule) for count, layout, rule in CASES if count == ranks}
    path = os.pathsep.join([str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    with TemporaryDirectory() as folder, patch.dict(os.environ, PYTHONPATH=path, CUDA_VISIBLE_DEVICES=""):
        launch("layouts", [json.dumps(cases), f"{folder}/out"], ranks, 0, print, patience=300)
        return json.loads(Path(folder, "out").read_text())


@pytest.mark.parametrize("ranks", LAYOUTS)
def test_gradients_and_weights_match_one_process(ranks):
    found = results(ranks)
    for name, errors in found.items():
        print(f"{ranks} ranks, {name}:", ", ".join(f"{what} {error:.1e}" for what, error in errors.items()))
    assert len(found) == sum(count == ranks for count, _, _ in CASES)
    assert not {name: errors for name, errors in found.items() if not all(e <= 1e-5 for e in errors.values())}
