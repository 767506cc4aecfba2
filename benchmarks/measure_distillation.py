"""A student with and without a teacher.

    python benchmarks/measure_distillation.py TEXT FOLDER

The first 90% of the text is for training, the next 5% chooses rates and checkpoints, and the last 5% gives the figures.
Each way gets the same sweep of rates, on a seed of its own. The folder keeps the runs for the next time.
"""

import logging
import sys
from pathlib import Path

import stoker

SEEDS, TUNING_SEED, STEPS = (1, 2, 3), 0, 500
FACTORS = (0.5, 1, 2, 4)  # on both of the default rates
QUIET = {"eval.samples": 0, "report.tensorboard": False}
TEACHER = {"model.layers": 4, "model.width": 128, "model.kv_heads": 4, "train.batch_size": 32}


def main(text, folder):
    logging.getLogger("stoker").setLevel(logging.WARNING)
    whole, folder = Path(text).read_text(encoding="utf-8"), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, start, stop in (("train", 0, 90), ("val", 90, 95), ("test", 95, 100)):
        (folder / f"{name}.txt").write_text(whole[len(whole) * start // 100 : len(whole) * stop // 100], "utf-8")
    data = stoker.prepare(folder / "train.txt", folder / "data", val=folder / "val.txt", vocab_size=512).path

    def test_loss(run):
        return stoker.evaluate(run, folder / "test.txt").loss

    def student(way, factor, seed):
        rates = {"optimizer.lr": 0.02 * factor, "optimizer.adamw_lr": 0.004 * factor}
        options = {"preset": "tiny", "steps": STEPS, "seed": seed, "settings": QUIET | rates}
        return stoker.train(data, folder / f"{way}-{factor}-{seed}", **options, **ways[way])

    teacher = stoker.train(data, folder / "teacher", preset="tiny", steps=1000, settings=QUIET | TEACHER)
    print(f"teacher: {teacher.parameters:,} parameters, {teacher.tokens:,} tokens, loss {test_loss(teacher):.4f}")
    ways = {"alone": {}, "distilled": {"teacher": teacher}}
    for way in ways:
        sweep = {factor: student(way, factor, TUNING_SEED).val_loss for factor in FACTORS}
        best = min(sweep, key=sweep.get)
        print(f"{way}, validation loss by rate:", ", ".join(f"{factor}× {loss:.4f}" for factor, loss in sweep.items()))
        for seed in SEEDS:
            run = student(way, best, seed)
            size = f"{run.parameters:,} parameters, {run.tokens:,} tokens, {run.train_seconds:.0f} s"
            print(f"{way}, {best}×, seed {seed}: {size}, loss {test_loss(run):.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
