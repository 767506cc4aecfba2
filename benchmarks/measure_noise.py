"""The gradient noise scale beside the critical batch size of a real sweep.

    python benchmarks/measure_noise.py DATA [LOSS]

Each batch size trains at constant rates until its loss reaches LOSS, and keeps its fastest. The critical size is
that of steps = fewest (1 + critical / batch). The noise scale is what a run of 16 sequences at its best rate reports
when it reaches LOSS.
"""

import sys

import numpy as np
from scipy.optimize import curve_fit

from stoker.training.callback import Callback
from stoker.training.callbacks.noise_scale import measure, noise_scale
from trials import Trials

CONTEXT, MOST_TOKENS, WATCHED = 32, 4e6, 16
target = float(sys.argv[2]) if len(sys.argv) > 2 else 4.0
model = {"model.layers": 2, "model.width": 64, "model.context": CONTEXT, "model.qk_norm": True}
trials = Trials(sys.argv[1], model | {"optimizer.kind": "adamw", "schedule.cooldown": 0})


def steps_to_target(batch, rate, most, *hooks):
    window = max(4, 512 // batch)

    def enough(losses):
        return len(losses) >= window and np.mean(losses[-window:]) <= target

    changes = {"train.batch_size": batch, "optimizer.lr": rate, "schedule.warmup": min(1, 10 / most)}
    losses = trials.losses(changes, most, *hooks, enough=enough)
    return len(losses) - window / 2 if enough(losses) else np.inf


best, power = {}, -10
for batch in (4, 8, 16, 32, 64, 128, 256):
    tried = {}
    while untried := [each for each in (power, power + 1, power - 1) if each not in tried]:
        most = int(min([MOST_TOKENS / CONTEXT / batch, *(steps + 512 // batch + 4 for steps in tried.values())]))
        tried[untried[0]] = steps_to_target(batch, 2.0 ** untried[0], most)
        power = min(tried, key=tried.get)
    best[batch] = tried[power], 2.0**power
    print(f"batch {batch}: {tried[power]:.0f} steps at a rate of {2.0**power:.2g}", flush=True)

sizes, steps = np.array(list(best)), np.array([steps for steps, _ in best.values()])
(_, critical), _ = curve_fit(lambda size, fewest, c: np.log(fewest * (1 + c / size)), sizes, np.log(steps), (50, 20))


class Watch(Callback):
    def __init__(self):
        self.measurements = []

    def should_sync(self, step):
        return step % 10 == 0

    def on_sync(self, trainer):
        self.measurements.append(measure(trainer, trainer.state.cursor, WATCHED))


steps_to_target(WATCHED, best[WATCHED][1], int(MOST_TOKENS / CONTEXT / WATCHED), watch := Watch())
last, whole = (CONTEXT * noise_scale(each) for each in (watch.measurements[-16:], watch.measurements))
print(f"critical batch {critical * CONTEXT:.0f} tokens; noise scale {last:.0f} at the end, {whole:.0f} over the run")
