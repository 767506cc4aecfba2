"""Four optimizers at a small and a large batch.

python benchmarks/measure_optimizers.py DATA [KIND [BATCH [RATE]]]
"""

import logging
import sys
import tempfile

import stoker

RATES = {"adamw": 3e-3, "muon": 0.03, "lamb": 0.015, "shampoo": 3e-3}  # and a third of each, and three times each
MODEL = {"model.layers": 4, "model.width": 256, "model.context": 256, "model.dropout": 0.0, "model.tied_head": False}
QUIET = {"eval.samples": 0, "eval.every_steps": 10**6, "checkpoint.save": False, "guard.enabled": False}
ALIKE = {"optimizer.weight_decay": 0.1, "optimizer.clip": 1.0, "schedule.warmup": 0.05}

logging.getLogger("stoker").setLevel(logging.ERROR)
for kind in sys.argv[2:3] or RATES:
    for batch in map(int, sys.argv[3:4] or (64, 512)):
        for rate in map(float, sys.argv[4:] or (RATES[kind] / 3, RATES[kind], RATES[kind] * 3)):
            chosen = {"optimizer.kind": kind, "optimizer.lr": rate, "train.batch_size": batch}
            with tempfile.TemporaryDirectory() as run:
                try:
                    result = stoker.train(sys.argv[1], run, tokens="16M", settings=MODEL | QUIET | ALIKE | chosen)
                    outcome = f"{result.val_bits_per_byte:.3f} bits per byte"
                except stoker.StokerError as error:
                    outcome = str(error)
            print(f"{kind}, batch {batch}, rate {rate:.3g}: {outcome}", flush=True)
