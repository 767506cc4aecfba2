import csv
import json
import math
import signal
from functools import partial, partialmethod
from unittest.mock import Mock

import pytest
import torch

import stoker
from stoker import StokerError, kernels
from stoker.cost_model import step_time
from stoker.hardware.cards import CARDS
from stoker.model import ModelSpec
from stoker.scaling import calibration, fitting, ladder, rates, runs
from stoker.scaling.design import Designer
from stoker.scaling.sweep import sweep
from stoker.training.callbacks import validation
from stoker.training.settings import RunSettings
from stoker.training.sizing import workload
from support import events, run_cli, snapshot

SMALL = {"data.tokenizer": "char", "train.device": "cpu", "model.context": 16, "train.batch_size": 8}


def test_a_ladder_continues_fits_and_plans(story, tmp_path, monkeypatch):
    out, started = tmp_path / "sweep", []

    def train(*arguments, **options):
        if len(started) == 3:
            started.append(None)
            raise KeyboardInterrupt
        started.append(arguments[1].name)
        return stoker.train(*arguments, **options)

    monkeypatch.setattr(runs, "train", train)
    for name, fewer in (("BUDGETS", [0.25, 0.5, 1]), ("SIZES", 3), ("_CHECKED", 1.5)):
        monkeypatch.setattr(ladder, name, fewer)
    monkeypatch.setattr(fitting, "fit", partial(fitting.fit, bootstrap=20))
    with pytest.raises(KeyboardInterrupt):
        sweep(story, out, flops=2e9, settings=SMALL)
    assert len((out / "runs.csv").read_text().splitlines()) == 1 + 3
    found = sweep(story, out, flops=2e9, check=True, settings=SMALL)
    assert len(started) == len(set(started)) == 1 + 9 + 1

    rows = list(csv.DictReader((out / "runs.csv").read_text().splitlines()))
    for row in rows:
        run = out / "runs" / row["name"]
        assert events(run, "start")[0]["parameters"] == int(row["parameters"])
        assert events(run, "validation")[-1]["loss"] == float(row["loss"])
    assert [float(row["flops"]) for row in rows[-3:]] == pytest.approx([2e9] * 3, rel=0.02)
    assert "check" not in [row["name"] for row in rows]
    assert found.check["flops"] == pytest.approx(1.5 * 2e9, rel=0.03)
    assert found.check["loss"] == events(out / "runs" / "check", "validation")[-1]["loss"]

    planned = stoker.plan(fit=out, flops=1e10)
    assert planned.predicted_loss < max(float(row["loss"]) for row in rows)
    assert planned.laws["Your fit"]["parameters"] == pytest.approx(found.fit.predictor.law.best_size(planned.flops))
    assert ("missed its sweep's check" in planned.as_text()) == (abs(found.check["error"]) > 0.03)
    assert str(out / "data") in planned.command and "model.context=16" in planned.command

    before = snapshot(out)
    with pytest.raises(StokerError, match="holds a sweep with --flops = 2"):
        sweep(story, out, flops=8e9, settings=SMALL)
    assert snapshot(out) == before


def test_a_signal_after_a_runs_last_step_stops_the_sweep_and_keeps_that_run(story, tmp_path, monkeypatch):
    monkeypatch.setattr(validation.Validation, "on_sync", partialmethod(signalled, validation.Validation.on_sync))
    with pytest.raises(KeyboardInterrupt):
        sweep(story, tmp_path, preset="tiny", lr="0.01,0.02,0.04", tokens=256, settings=SMALL)
    assert len(json.loads((tmp_path / "sweep.json").read_text())["losses"]) == 1


def signalled(hook, paused, trainer):
    paused(hook, trainer)
    if trainer.state.val:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("slowness", "unique"), [(3, math.inf), (0.1, 2e7)])
def test_a_ladder_keeps_to_its_time_at_the_speed_of_its_own_models(monkeypatch, slowness, unique):
    designer = Designer(None, {}, CARDS["h100"], 1024, unique)

    def step_seconds(settings, *_):
        return slowness * sum(step_time.step_time(workload(settings), designer.card)), None

    monkeypatch.setattr(calibration, "_timed_step", step_seconds)
    designed = ladder.within(calibration.retimed(ladder.design(designer, 3e13, None), designer, None), 20, designer)
    real = sum(run["steps"] * step_seconds(designer.settings(run["settings"], run["tokens"]))[0] for run in designed)
    assert [run["flops"] for run in designed[-4:]] == pytest.approx([designed[-1]["flops"]] * 4, rel=0.02)
    if math.isinf(unique):
        assert real == pytest.approx(20, rel=0.01)
    else:
        assert real < 20 and max(run["tokens"] for run in designed) == pytest.approx(2 * unique, rel=0.01)


def test_a_wider_model_has_wider_experts_and_latents():
    asked = {"model": {"mixers": "latent", "experts": {"count": 4}}}
    runs = rates.design(Designer("tiny", asked, CARDS["h100"], 512), [0.01], [64, 256], None, None, 1e4)
    narrow, wide = (ModelSpec.parse(run["settings"]["model"]) for run in runs)
    assert (wide.experts.hidden, wide.latent.kv_rank) == (4 * narrow.experts.hidden, 4 * narrow.latent.kv_rank)


def test_one_model_is_timed_once_for_all_its_rates(monkeypatch):
    designer = Designer("tiny", {}, CARDS["h100"], 512)
    monkeypatch.setattr(calibration, "_timed_step", Mock(return_value=(0.5, 1)))
    timed = calibration.retimed(rates.design(designer, [0.01, 0.02, 0.04], [], None, None, 2048), designer, None)
    assert [run["seconds"] for run in timed] == pytest.approx([1.0] * 3) and calibration._timed_step.call_count == 1


def test_rates_at_two_widths(story, tmp_path):
    fixed = [
        word for pair in (SMALL | {"optimizer.kind": "adamw"}).items() for word in ("--set", "{}={}".format(*pair))
    ]
    asked = ["--preset", "tiny", "--lr", "1e-5,0.01,30000", "--widths", "16,32", "--tokens", "2k", *fixed]
    found = json.loads(run_cli("sweep", story, "--out", tmp_path, *asked, "--json").stdout)
    assert found["base_width"] == 16 and all(1e-5 < rate < 1 for rate in found["best"].values())
    for run in found["runs"]:
        stored = json.loads((tmp_path / "runs" / f"{run['width']}-{run['lr']:g}" / "run.json").read_text())["settings"]
        assert (stored["model"]["width"], stored["model"]["head_size"]) == (run["width"], 16)
        assert stored["optimizer"]["lr"] == run["lr"]
        assert ((run["loss"] or math.inf) < 3.2) == (run["lr"] == 0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "1m", "flops": 1e12}, "Give only one"),
        ({"widths": "32,64"}, "for a sweep of rates"),
        ({"lr": "0.1,0.2"}, "at least 3"),
        ({"lr": "0.1,fast,0.3"}, "--lr needs a number"),
        ({"settings": {"parallel.devices": 2}}, "one device"),
        ({"flops": 1e7, "settings": SMALL}, "fewer than 8 steps"),
    ],
)
def test_mistakes_are_named(story, tmp_path, options, message):
    with pytest.raises(StokerError, match=message):
        sweep(story, tmp_path / "sweep", **options)


def test_a_folder_of_other_files_is_left_alone(story, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(StokerError, match="already holds other files"):
        sweep(story, tmp_path, flops=1e10)
    assert snapshot(tmp_path) == {"notes.txt": b"mine"}


def test_a_timed_step_masks_documents_as_the_run_will(monkeypatch):
    model = {"vocab_size": 8, "layers": 1, "width": 32, "context": 16}
    settings = RunSettings.parse({"model": model, "train": {"batch_size": 2, "mask_documents": True}})
    monkeypatch.setattr(kernels, "visible_from", Mock(wraps=kernels.visible_from))
    calibration._timed_step(settings, torch.device("cpu"), 0.0)
    assert kernels.visible_from.call_args.args[0].any()
