"""Accuracy on unseen sums, for each way to spend FLOPs.

    python benchmarks/measure_search.py FOLDER [STEPS]

The model trains briefly on worked sums, so that it is often wrong. The folder keeps it for the next time.
"""

import json
import random
import re
import sys
from pathlib import Path

import stoker

PROBLEMS, SAMPLES = 300, 16
SETTINGS = {
    "model.layers": 3, "model.width": 96, "model.heads": 4, "model.context": 64, "train.batch_size": 32,
    "train.mask_documents": True,
}  # fmt: skip


def worked(a, b, c, d):
    """The question, and its steps."""
    return f"{a}+{b}+{c}+{d}\n", f"{a}+{b}={a + b}\n{a + b}+{c}={a + b + c}\n{a + b + c}+{d}={a + b + c + d}"


def checker(prompt, completion):
    """A scorer that knows arithmetic: a step counts if it is the right one, and the first wrong one ends the count."""
    right = worked(*map(int, prompt.split("+")))[1].split("\n")
    marks = [ours == theirs for ours, theirs in zip(completion.splitlines(), right, strict=False)]
    return marks.index(False) - 0.5 if False in marks else len(marks)


def main(folder, steps=620):
    numbers = random.Random(0).sample(range(90**4), 60_000 + PROBLEMS)  # distinct, so the last ones are unseen
    sums = [[10 + number // 90**place % 90 for place in range(4)] for number in numbers]
    text, unseen = Path(folder) / "sums.jsonl", sums[-PROBLEMS:]
    if not text.exists():
        text.parent.mkdir(parents=True, exist_ok=True)
        text.write_text("".join(json.dumps({"text": "".join(worked(*each))}) + "\n" for each in sums[:-PROBLEMS]))
    options = {"preset": "tiny", "tokenizer": "char", "clean": "none", "settings": SETTINGS}
    engine = stoker.Engine(stoker.train(text, Path(folder) / f"run-{steps}", steps=steps, **options).path)

    ways = {
        "one sample": {"samples": 1},
        "greedy": {"samples": 1, "temperature": 0},
        "vote": {"strategy": "vote"},
        "best-of, likelihood": {"strategy": "best-of"},
        "beam, likelihood": {"strategy": "beam"},
        "best-of, checker": {"strategy": "best-of", "scorer": checker},
        "beam, checker": {"strategy": "beam", "scorer": checker},
    }
    for name, way in ways.items():
        way = {"samples": SAMPLES, "answer": re.compile(r"=(\d+)$")} | way
        found = [stoker.search(engine, worked(*each)[0], seed=seed, **way) for seed, each in enumerate(unseen)]
        right = sum(result.answer == str(sum(each)) for result, each in zip(found, unseen, strict=True))
        print(f"{name:<22}{right / PROBLEMS:7.1%}{sum(result.flops for result in found) / PROBLEMS / 1e6:8.0f} MFLOP")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
