"""What the guard and the logs cost GPT-2 124M on a GPU.

    python benchmarks/measure_watching.py DATA

The clock runs through the syncs too, but for validation. Vitals come twice as often as in a long run.
"""

import logging
import sys
import tempfile
import time
from contextlib import ExitStack
from unittest.mock import patch

import stoker
from stoker.training.callbacks.metrics import Metrics
from stoker.training.callbacks.monitor import SystemMonitor
from stoker.training.trainer import Trainer

STEPS = 12
BOTH = {"eval.samples": 0, "eval.every_steps": 10**6, "checkpoint.save": False, "report.vitals_every": STEPS}
BARE = {"guard.enabled": False, "report.tensorboard": False}
seconds = {}


def timed(name):
    method = getattr(Trainer, name)

    def call(*arguments):
        start, result = time.perf_counter(), method(*arguments)
        seconds[name] = time.perf_counter() - start
        return result

    return patch.object(Trainer, name, call)


logging.getLogger("stoker").setLevel(logging.ERROR)
for watched in (False, True, True, False):
    with ExitStack() as stack:
        for context in (timed("train"), timed("score")):
            stack.enter_context(context)
        if not watched:
            stack.enter_context(patch.object(SystemMonitor, "applies", lambda run: False))
            stack.enter_context(patch.object(Metrics, "on_step_end", lambda *_: None))
        run, settings = stack.enter_context(tempfile.TemporaryDirectory()), BOTH | ({} if watched else BARE)
        result = stoker.train(sys.argv[1], run, preset="gpt2-124m", steps=STEPS, settings=settings)
    print(f"{'watched' if watched else 'bare'}: {result.tokens / (seconds['train'] - seconds['score']):,.0f} tokens/s")
