"""Llama 1B on a GPU: the activations that each kind of recomputation keeps, and how long a save holds training.

python benchmarks/measure_memory.py
"""

import tempfile
import time
from pathlib import Path

import torch

from stoker import config
from stoker.checkpoint.manager import CheckpointManager
from stoker.checkpoint.run_folder import RunFolder
from stoker.model import build, initial_weights, parameter_table
from stoker.model.recompute import recompute
from stoker.optim import Optimizer
from stoker.tokenizer import train_char
from stoker.training.settings import RunSettings

settings, device = RunSettings.parse(config.preset("llama-1b")), torch.device("cuda")
spec = settings.model
optimizer = Optimizer(parameter_table(spec), settings.optimizer, device, torch.bfloat16)
optimizer.load(initial_weights(spec, 0, device))
tokens = torch.randint(spec.vocab_size, (8, spec.context), device=device)

for what in ("none", "selective", "full"):
    model = recompute(build(spec, optimizer.weights), what)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = model.summed_loss(tokens, tokens)
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    peak = torch.cuda.max_memory_allocated() - before
    print(f"recompute {what}: {kept / 2**30:.2f} GiB kept for the backward pass, {peak / 2**30:.2f} GiB at the peak")

with (
    tempfile.TemporaryDirectory() as folder,
    CheckpointManager(RunFolder(Path(folder)), spec, train_char(["ab"], False)) as saver,
):
    for step in (1, 2):
        start = time.perf_counter()
        saver.save(step, *optimizer.chunks(), {"step": step})
        held = time.perf_counter() - start
        saver.wait()
        print(f"save {step}: held {held:.2f} s, written after {time.perf_counter() - start:.1f} s")
