"""GRPO on sums.

    python benchmarks/measure_reinforcement.py FOLDER [hasty|careful|sharpened]

The careful model has trained briefly on worked sums, so it always works a sum out, and often slips. The hasty one has
gone on to text in which most sums have only their total, so it usually guesses. GRPO rewards only the right total.
`sharpened` is the careful model with settings that were tuned for it, on seed 0 and other sums.
The sums for that training, for GRPO and for the figures are all distinct. The folder keeps the runs.
"""

import json
import logging
import random
import sys
from pathlib import Path

import stoker
from measure_search import SETTINGS, worked

SEEDS, FIRST_STEPS, HASTY_STEPS = (1, 2, 3), 620, 100
WORKED, PROMPTS, UNSEEN = 60_000, 2_000, 1_000
QUIET = {"eval.samples": 0, "report.tensorboard": False}
USUAL = {"train.steps": 120}
# Only Muon has a rate for the norms' gains. One validation keeps the last step, whatever its greedy reward.
SHARPENED = {
    "train.steps": 200, "eval.every_steps": 200, "train.batch_size": 128, "reinforce.kl": 0,
    "optimizer.kind": "muon", "optimizer.lr": 3e-5, "optimizer.adamw_lr": 3e-6, "optimizer.gain_lr": 5e-3,
}  # fmt: skip


def hasty(number, terms):
    """Two sums in three have no steps."""
    question, steps = worked(*terms)
    return question + (f"={sum(terms)}" if number % 3 else steps)


def right_total(prompt, completion, total):
    return completion.rpartition("=")[2] == str(total)


def accuracy(model, sums, temperature):
    samplings = [{"temperature": temperature, "seed": seed} for seed in range(len(sums))]
    written = stoker.Engine(model).generate([worked(*each)[0] for each in sums], samplings)
    return sum(right_total("", one.text, sum(each)) for one, each in zip(written, sums, strict=True)) / len(sums)


def main(folder, kind="hasty"):
    logging.getLogger("stoker").setLevel(logging.WARNING)
    numbers = random.Random(0).sample(range(90**4), WORKED + PROMPTS + UNSEEN)
    sums, folder = [[10 + number // 90**place % 90 for place in range(4)] for number in numbers], Path(folder)
    files = {
        "worked.jsonl": [{"text": "".join(worked(*each))} for each in sums[:WORKED]],
        "hasty.jsonl": [{"text": hasty(at, each)} for at, each in enumerate(sums[: WORKED // 4])],
        "prompts.jsonl": [{"prompt": worked(*each)[0], "total": sum(each)} for each in sums[WORKED:-UNSEEN]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in files.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    data = stoker.prepare(folder / "worked.jsonl", folder / "data", tokenizer="char", clean="none").path

    def show(name, run):
        greedy, sampled = (accuracy(run, sums[-UNSEEN:], temperature) for temperature in (0, 1))
        spent = f"{run.parameters:,} parameters, {run.train_seconds:.0f} s, best at step {run.best_step}"
        print(f"{name}: greedy {greedy:.1%}, sampled {sampled:.1%} ({spent})", flush=True)

    base = stoker.train(data, folder / "before", preset="tiny", steps=FIRST_STEPS, settings=SETTINGS | QUIET)
    if kind == "hasty":
        options = {"base": base, "steps": HASTY_STEPS, "clean": "none", "settings": QUIET | {"train.batch_size": 32}}
        base = stoker.train(folder / "hasty.jsonl", folder / "hasty", **options)
    show("before", base)
    settings = QUIET | (SHARPENED if kind == "sharpened" else USUAL)
    for seed in SEEDS:
        options = {"base": base, "reward": right_total, "seed": seed, "settings": settings}
        show(f"seed {seed}", stoker.train(folder / "prompts.jsonl", folder / f"{kind}-{seed}", **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
