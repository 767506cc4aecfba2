"""What the guard does to diverging, corrupted and healthy runs.

    python benchmarks/measure_guard.py FOLDER [PART...]

The parts are rates, corruption, healthy and tuning. Runs that FOLDER already holds are not trained again.
"""

import json
import logging
import math
import os
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import stoker
from training.odd_data import corrupted, tickets

DATA = Path(os.environ.get("STOKER_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
VOCABULARY, STEPS, BATCH = 512, 600, 16
BASE = {
    "model.context": 32,
    "model.qk_norm": False,
    "train.batch_size": BATCH,
    "train.steps": STEPS,
    "train.device": "cpu",
    "optimizer.kind": "adamw",
    "optimizer.lr": 0.01,
    "schedule.warmup": 0.2,
    "schedule.cooldown": 0.3,
    "eval.samples": 0,
    "report.tensorboard": False,
}
MUON = {"optimizer.kind": "muon", "optimizer.lr": 0.02, "schedule.warmup": 0.02, "schedule.cooldown": 1.0}
HEALTHY = {
    "Muon": ("plays", MUON),
    "AdamW without warm-up": ("plays", {"optimizer.lr": 0.003, "schedule.warmup": 0.0}),
    "4 layers, width 96, QK-norm": ("plays", MUON | {"model.layers": 4, "model.width": 96, "model.qk_norm": True}),
    "1 layer, width 32, dropout": ("plays", {"model.layers": 1, "model.width": 32, "model.dropout": 0.2}),
    "batch ramp from 2 to 16": ("even", MUON | {"train.first_batch_size": 2, "train.ramp_steps": 300}),
    "fp16": ("even", {"train.precision": "fp16", "train.batch_size": 4, "train.steps": 300}),
    "batch of 1, even mixture": ("even", {"train.batch_size": 1, "optimizer.lr": 0.002, "train.steps": 1500}),
    "batch of 2, rare source": ("rare", MUON | {"train.batch_size": 2, "train.steps": 1000}),
    "LAMB, rare source": ("rare", {"optimizer.kind": "lamb", "optimizer.lr": 0.02, "train.batch_size": 8}),
    "memorising a small text": ("small", MUON | {"schedule.cooldown": 0.1}),
    "experts, rare source": ("rare", MUON | {"model.experts.count": 4, "model.experts.active": 1}),
    "experts, batch of 2, even mixture": ("even", MUON | {"model.experts.count": 4, "train.batch_size": 2}),
}
TUNING = {"train.steps": 500, "train.device": "cpu", "eval.samples": 0, "report.tensorboard": False}
LORA, SMALL_BATCH = {"adapter.kind": "lora"}, {"train.batch_size": 2}
TUNED = {
    "8 rare examples in 20,000": ("tickets-8", {}),
    "8 rare examples, small batches": ("tickets-8", SMALL_BATCH | {"train.steps": 1500}),
    "100 rare examples": ("tickets-100", {}),
    "100 rare examples, small batches": ("tickets-100", SMALL_BATCH),
    "2,000 rare examples, batch of 1": ("tickets-2000", {"train.batch_size": 1}),
    "100 rare examples, Muon": ("tickets-100", {"optimizer.kind": "muon"}),
    "100 rare examples, no clipping": ("tickets-100", {"optimizer.clip": 0}),
    "100 rare examples, LoRA": ("tickets-100", LORA),
    "noisy labels of one token, batch of 1": ("labels", {"train.batch_size": 1, "schedule.warmup": 0}),
    "noisy labels of one token, LoRA": ("labels", LORA | SMALL_BATCH),
    "other languages, batch of 2": ("languages", SMALL_BATCH | {"data.val_max_bytes": 20_000, "data.clean": "none"}),
}


def noisy_labels():
    """One in ten is wrong, so a batch's loss is either near 0 or very high."""
    rng = random.Random(0)
    flags = [(rng.random() < 0.5, rng.random() < 0.1) for _ in range(5000)]
    return [
        {"prompt": f"Gauge {number} is {'high' if high else 'low'}:", "completion": "Y" if high != wrong else "N"}
        for number, (high, wrong) in enumerate(flags)
    ]


def tuning_source(folder, name):
    if name == "languages":
        return DATA / "udhr.jsonl.xz"
    path = folder / f"{name}.jsonl"
    if not path.exists():
        rows = noisy_labels() if name == "labels" else tickets(20_000, int(name.removeprefix("tickets-")))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepared(folder, name):
    plays, languages, out = DATA / "tinyshakespeare.txt", DATA / "udhr.jsonl.xz", folder / f"data-{name}"
    (small := folder / "small.txt").write_text(plays.read_text()[:60_000])
    sources = {"plays": [plays], "small": [small], "even": [f"{plays}@0.5", f"{languages}@0.5"]}
    sources["rare"] = [f"{plays}@0.98", f"{languages}@0.02"]
    if not out.exists():
        settings = {"data.val_max_bytes": 40_000}
        stoker.prepare(sources[name], out, vocab_size=VOCABULARY, clean="none", workers=1, settings=settings)
    return out


def run_folder(folder, name):
    return folder / name.replace(" ", "-").replace(",", "")


def train(folder, name, data, settings, base=None):
    """The validation loss at the last step, and what the guard did."""
    out = run_folder(folder, name)
    try:
        if base:
            stoker.train(tuning_source(folder, data), out, base=base, workers=1, settings=TUNING | settings)
        else:
            stoker.train(prepared(folder, data), out, preset="tiny", settings=BASE | settings)
        failed = False
    except stoker.StokerError as error:
        if "diverged" not in str(error):
            raise
        failed = True
    events = [json.loads(line) for line in (out / "events.jsonl").read_text().splitlines()]
    rollbacks = [event for event in events if event["event"] == "rollback"]
    loss = math.nan if failed else [event for event in events if event["event"] == "validation"][-1]["loss"]
    skipped = (out / "metrics.jsonl").read_text().count("skipped")
    factor = rollbacks[-1]["lr_factor"] if rollbacks else 1
    again = sum(event["step"] - event["to_step"] for event in rollbacks)
    return loss, f"{len(rollbacks)} rollbacks, {again} steps again, rate x{factor:g}, {skipped} updates skipped"


def compare(folder, name, reference, settings):
    for guarded in (False, True):
        loss, story = train(folder, f"{name} guard {guarded}", "plays", settings | {"guard.enabled": guarded})
        print(f"{name}, guard {guarded}: {loss:.4f} ({loss / reference - 1:+.1%})", story * guarded, flush=True)


def rates(folder):
    sweep = {rate: train(folder, f"rate {rate}", "plays", {"optimizer.lr": rate})[0] for rate in (0.003, 0.01, 0.02)}
    print("sweep:", {rate: round(loss, 4) for rate, loss in sweep.items()}, flush=True)
    for rate in (0.1, 0.2, 0.3, 0.5, 1.0, 3.0):
        compare(folder, f"rate {rate}", min(sweep.values()), {"optimizer.lr": rate})


def corruption(folder):
    clean, _ = train(folder, "rate 0.01", "plays", {})
    print(f"clean: {clean:.4f}", flush=True)
    for kind in ("random", "repeated"):
        for first, end in ((200, 260), (400, 550)):
            with corrupted(kind, first * BATCH, end * BATCH, VOCABULARY):
                compare(folder, f"{kind} in steps {first + 1} to {end}", clean, {})


def healthy(folder):
    for seed, (name, (data, settings)) in enumerate(HEALTHY.items(), 1):
        loss, story = train(folder, name, data, settings | {"train.seed": seed})
        print(f"{name}: {loss:.4f}, {story}", flush=True)


def tuning(folder):
    train(folder, "rate 0.01", "plays", {})
    for seed, (name, (data, settings)) in enumerate(TUNED.items(), 1):
        loss, story = train(folder, name, data, settings | {"train.seed": seed}, base=run_folder(folder, "rate 0.01"))
        print(f"{name}: {loss:.4f}, {story}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    (root := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    parts = {"rates": rates, "corruption": corruption, "healthy": healthy, "tuning": tuning}
    for part in sys.argv[2:] or parts:
        parts[part](root)
