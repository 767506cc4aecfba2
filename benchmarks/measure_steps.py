"""Predicted and real step time and peak memory, on a GPU.

    python benchmarks/measure_steps.py OUT.json [NAME...]
    python benchmarks/measure_steps.py OUT.json --refit

The first runs the configurations that OUT.json lacks, and writes their figures as they come. The second needs no GPU:
it fits the constants to CALIBRATION alone, and prints all rows.
"""

import gc
import json
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from stoker import config
from stoker.cost_model import memory, step_time
from stoker.hardware.cards import GIB, card_named
from stoker.optim.rules.muon import Muon
from stoker.training.settings import RunSettings, stack
from stoker.training.sizing import workload


def step(preset, batch, micro=None, optimizer=None, parallel=None, precision="auto", recompute="none", **model):
    train = {"batch_size": batch, "micro_batch_size": micro or batch, "precision": precision, "recompute": recompute}
    changes = {"model": model, "train": train, "optimizer": optimizer or {}, "parallel": parallel or {}}
    return stack([config.preset(preset) if preset else {}, changes])


def recipe(layers, width, hidden, batch, **changes):
    shape = {"vocab_size": 32768, "head_size": 128, "qk_norm": True, "context": 1024} | changes
    return step(None, batch, optimizer=dict(Muon.tuned_settings), layers=layers, width=width, hidden=hidden, **shape)


# With the seconds and GiB measured on an H100, which stand until OUT.json has newer ones.
CALIBRATION = {
    "gpt2-124m": (step("gpt2-124m", 512, 64), 524288 / 598e3, 21.8),
    "gpt2-124m fp8": (step("gpt2-124m", 512, 64, precision="fp8"), 524288 / 674e3, 18.9),
    "llama-1b": (step("llama-1b", 8), 16384 / 66.3e3, 37.6),
    "llama-1b fp8": (step("llama-1b", 8, precision="fp8"), 16384 / 86e3, 37.9),
    "recipe 6 × 384": (recipe(6, 384, 1536, 32), 25.3 / 1615, None),
    "shakespeare": (step("shakespeare", 64, vocab_size=65, dropout=0.2, attention_dropout=0.2), 2.95 / 580, None),
}
# `step_time._FILLING` was fitted to these, on an H200.
SMALL = {
    "a sweep's 2 × 64": recipe(2, 64, 208, 32, vocab_size=1024, head_size=16, context=128),
    "a sweep's 5 × 192": recipe(5, 192, 640, 96, vocab_size=1024, head_size=32, context=128),
}
# Neighbours share their widths, and so their compiled kernels.
HELD_OUT = {
    "recipe 8 × 512": recipe(8, 512, 2048, 48),
    "recipe 16 × 1024": recipe(16, 1024, 2752, 16, context=2048),
    "gpt2-350m": step("gpt2-124m", 32, layers=24, width=1024, heads=16),
    "gpt2-350m, 4 × 8": step("gpt2-124m", 32, 8, layers=24, width=1024, heads=16),
    "gpt2-350m, full recomputation": step("gpt2-124m", 64, recompute="full", layers=24, width=1024, heads=16),
    "llama-1b, 4 × 2": step("llama-1b", 8, 2),
    "llama-1b, selective recomputation": step("llama-1b", 16, recompute="selective"),
    "llama-1b, context 8192": step("llama-1b", 2, context=8192),
    "llama-8b, 8 layers": step("llama-8b", 2, 1, layers=8),
    "llama-8b, 6 layers, fp8": step("llama-8b", 4, precision="fp8", layers=6, context=4096),
    "llama-1b, ZeRO 2 on one rank": step("llama-1b", 8, 4, parallel={"zero": 2}),
    "recipe 4 × 256": recipe(4, 256, 704, 32, head_size=64, context=256),
    "a sweep's 3 × 96": recipe(3, 96, 320, 64, vocab_size=1024, head_size=16, context=128),
}
# Presets with other kinds of layer, which run only if they are named.
KINDS = {
    name: stack([step(name, 16, vocab_size=32768), {"train": {"mask_documents": False}}])
    for name in ("mixtral", "deepseek", "jamba", "latent", "linear", "s4", "mamba", "mamba2", "rwkv")
}
TABLES = HELD_OUT | SMALL | KINDS | {name: table for name, (table, *_) in CALIBRATION.items()}
TABLES["smoke"] = step("tiny", 4, vocab_size=512)


def run(name):
    from stoker import hardware
    from stoker.bench.workloads import Workload

    bench = Workload("tiny", TABLES[name] | {"model": RunSettings.parse(TABLES[name]).model.model_dump()}, seconds=1.0)
    bench.settings = RunSettings.parse(TABLES[name])
    gc.collect()
    if bench.device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # a run of its own would have to allocate them
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    result = bench.stoker()
    card = hardware.describe(bench.device) if bench.device.type == "cuda" else "h100"
    return {"seconds": result.milliseconds / 1000, "gib": result.memory_gib, "card": card}


def predicted(name, figures, constants=step_time.FITTED):
    work = workload(RunSettings.parse(TABLES[name]))
    return sum(step_time.step_time(work, card_named(figures["card"]), constants=constants)), sum(
        memory.peak(work)
    ) / GIB


def show(name, figures, constants=step_time.FITTED):
    (seconds, gib), real = predicted(name, figures, constants), figures["seconds"]
    role = "held out" if name in HELD_OUT | KINDS else "fitted"
    line = f"{name:<36}{role:<10}{1000 * real:7.1f} ms, {seconds / real - 1:+6.1%}"
    print(
        line + (f"  {figures['gib']:5.1f} GiB, {gib / figures['gib'] - 1:+6.1%}" if figures["gib"] else ""), flush=True
    )


def refit(found):
    found = {name: {"seconds": s, "gib": gib, "card": "h100"} for name, (_, s, gib) in CALIBRATION.items()} | found

    def constants(x):
        return step_time.FITTED._replace(matmul=x[0], traffic=x[1], launch=x[2] * 1e-6, fp8=x[3])

    def errors(x):
        return [np.log(predicted(name, found[name], constants(x))[0] / found[name]["seconds"]) for name in CALIBRATION]

    print("best:", constants(least_squares(errors, [1, 1, 2, 1.8], bounds=(0, [2, 3, 10, 2])).x.round(3).tolist()))
    print("With the constants as they are in cost_model/step_time.py:")
    for name, figures in found.items():
        show(name, figures)


def measure(out, names):
    found = json.loads(out.read_text()) if out.exists() else {}
    if names == ["--refit"]:
        return refit(found)
    for name in names:
        try:
            found[name] = found.get(name) or run(name)
        except Exception:  # the others are still worth having
            traceback.print_exc(limit=-3)
            continue
        out.write_text(json.dumps(found, indent=1))
        show(name, found[name])


if __name__ == "__main__":
    measure(Path(sys.argv[1]), sys.argv[2:] or list(HELD_OUT))
