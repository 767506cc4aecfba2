"""Whole training steps: Stoker's trainer, and the same model in transformers."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker import config, hardware, kernels
from stoker.bench.measure import Result
from stoker.config import Table
from stoker.data import Sampler, TokenStream
from stoker.data.shards import write_stream
from stoker.errors import StokerError
from stoker.interop.families import to_config
from stoker.model import flops_per_token
from stoker.training.objective import NextToken
from stoker.training.settings import RunSettings, stack
from stoker.training.trainer import Trainer

# What each preset's benchmark adds to it.
WORKLOADS: dict[str, Table] = {
    "tiny": {"model": {"vocab_size": 512}},
    "shakespeare": {"model": {"vocab_size": 65}},
    "gpt2-124m": {"train": {"micro_batch_size": 64}},
    "llama-1b": {"train": {"batch_size": 8, "micro_batch_size": 8}},
}


class Workload:
    """A preset on random tokens with the skew of text, read from shards as in any run."""

    def __init__(self, name: str, overrides: Table, seconds: float) -> None:
        self.name, self._seconds = name, seconds
        self.settings = RunSettings.parse(stack([config.preset(name), WORKLOADS[name], overrides]))
        if not self.settings.model.vocab_size or self.settings.train.mask_documents:
            raise StokerError("A benchmark has no tokenizer: it needs model.vocab_size, and has no documents to mask.")
        self.device = hardware.pick_device(self.settings.train.device)
        self._folder, spec = tempfile.TemporaryDirectory(), self.settings.model
        ids = (spec.vocab_size ** np.random.default_rng(0).random(2**22)).astype(np.uint32) - 1  # Zipf's law
        entry = write_stream(Path(self._folder.name), "train", [(True, ids)], spec.vocab_size, None)
        self._sampler = Sampler(TokenStream(Path(self._folder.name), entry | {"bytes": 0}), spec.context, seed=0)

    def _result(self, by: str, step_seconds: float) -> Result:
        tokens, on_gpu = self.settings.step_tokens, self.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated(self.device) / 2**30 if on_gpu else None
        flops = tokens * flops_per_token(self.settings.model)
        return Result(self.name, by, 1000 * step_seconds, flops, 0, memory, tokens / step_seconds)

    def stoker(self) -> Result:
        with kernels.use(self.settings.kernels):
            trainer = Trainer(self.settings, self._sampler, self.device, NextToken())
            trainer.warm_up()
            steps = max(2, round(self._seconds / trainer.time_steps(1)))
            trainer.initialise()
            trainer.run(steps, [])
        return self._result("stoker", trainer.state.train_seconds / steps)

    def transformers(self, compiled: bool) -> Result:
        """fp32 weights under bf16 autocast, with clipping and PyTorch's fused AdamW."""
        import transformers

        train, on_gpu = self.settings.train, self.device.type == "cuda"
        settings = to_config(self.settings.model) | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
        with self.device:
            model: Any = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
        forward = torch.compile(model.train()) if compiled else model.train()
        optimizer, cursor = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), 0

        def step() -> None:
            nonlocal cursor
            tokens = torch.from_numpy(self._sampler.windows(cursor, train.batch_size))[:, :-1].to(self.device)
            cursor += train.batch_size
            for part in tokens.split(train.micro_batch_size or train.batch_size):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=on_gpu):
                    loss = forward(input_ids=part, labels=part).loss
                (loss * len(part) / len(tokens)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        self._time(step, 2)
        steps = max(2, round(self._seconds / self._time(step, 1)))
        return self._result("transformers" + " + torch.compile" * compiled, self._time(step, steps))

    def _time(self, step: Callable[[], None], steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        hardware.synchronize(self.device)
        return (time.perf_counter() - start) / steps
