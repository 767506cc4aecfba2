"""Whole training steps: Stoker's trainer, and the same model in transformers."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker import config, hardware, kernels
from stoker.bench import liger
from stoker.bench.measure import Result
from stoker.bench.peers import COMPILE, LIGER, PEFT, STOKER, TRANSFORMERS, not_installed
from stoker.config import Table
from stoker.data import Sampler, TokenStream
from stoker.data.shards import write_stream
from stoker.errors import StokerError
from stoker.interop.families import choose_family, export_obstacle, to_config
from stoker.interop.peft import target_modules
from stoker.model import AdapterSettings, flops_per_token, frozen_table, trained_count
from stoker.parallel.context import DistContext, fake_process_group
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings, section, stack
from stoker.training.trainer import Trainer
from stoker.training.warmup import time_steps, warm_up

# What each preset's benchmark adds to it.
WORKLOADS: dict[str, Table] = {
    "tiny": {"model": {"vocab_size": 512}},
    "shakespeare": {"model": {"vocab_size": 65}},
    "gpt2-124m": {"train": {"micro_batch_size": 64}},
    "llama-1b": {"train": {"batch_size": 8, "micro_batch_size": 8}},
    "mixtral": {"model": {"vocab_size": 32000}, "train": {"batch_size": 16, "micro_batch_size": 16}},
    "llama-8b": {"train": {"batch_size": 16, "micro_batch_size": 1}, "parallel": {"devices": 8, "zero": 3}},
}
# With an adapter, in place of those.
_ADAPTED: dict[str, Table] = {
    "llama-8b": {"model": {"context": 2048}, "train": {"batch_size": 4, "micro_batch_size": 1, "recompute": "full"}},
}
_BYTES_PER_WEIGHT = 24  # any step writes and reads an fp32 gradient, and reads and writes a weight and a moment


class Workload:
    """A preset on random tokens with the skew of text, read from shards as in any run."""

    def __init__(self, name: str, overrides: Table, seconds: float) -> None:
        self.name, self._seconds = name, seconds
        adapted = AdapterSettings.parse(section(overrides, "adapter"), "adapter.")
        additions = _ADAPTED.get(name, WORKLOADS[name]) if adapted else WORKLOADS[name]
        self.settings = RunSettings.parse(stack([config.preset(name), additions, overrides]))
        if not self.settings.model.vocab_size or self.settings.train.mask_documents:
            raise StokerError("A benchmark has no tokenizer: it needs model.vocab_size, and has no documents to mask.")
        self.device = hardware.pick_device(self.settings.train.device)
        self.fp8 = self.settings.train.precision == "fp8"
        self._folder = tempfile.TemporaryDirectory()
        spec = self.settings.trained_spec
        ids = (spec.vocab_size ** np.random.default_rng(0).random(2**22)).astype(np.uint32) - 1  # Zipf's law
        entry = write_stream(Path(self._folder.name), "train", [([0], ids)], spec.vocab_size)
        self._sampler = Sampler(TokenStream(Path(self._folder.name), entry | {"bytes": 0}), spec.context, seed=0)

    def label(self, peer: str) -> str:
        """The name of a peer's result. Every peer is a way to run the model of transformers."""
        parts = [TRANSFORMERS]
        if self.settings.adapter:
            parts.append(PEFT)
        if peer != TRANSFORMERS:
            parts.append(peer)
        return " + ".join(parts)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _result(self, by: str, step_seconds: float, held_before: int, fp8: bool = False) -> Result:
        """The figures are those of one device."""
        spec = self.settings.trained_spec
        devices = self.settings.parallel.devices
        tokens = self.settings.step_tokens / devices
        flops = tokens * flops_per_token(spec)
        frozen_bytes = sum(
            math.prod(info.stored_shape) * (1 if info.packing else 2) for info in frozen_table(spec).values()
        )
        traffic = (_BYTES_PER_WEIGHT * trained_count(spec) + 2 * frozen_bytes) / devices
        memory_gib = None
        if self.device.type == "cuda":
            memory_gib = (torch.cuda.max_memory_allocated(self.device) - held_before) / 2**30
        return Result(self.name, by, 1000 * step_seconds, flops, traffic, memory_gib, tokens / step_seconds, fp8)

    def stoker(self) -> Result:
        """Of several devices, the first runs alone: its memory is real, and its time lacks the communication."""
        held = self._allocated()
        parallel = self.settings.parallel
        dist = DistContext(0, parallel.devices)
        with ExitStack() as contexts:
            contexts.enter_context(kernels.use(self.settings.kernels))
            if dist.world_size > 1:
                contexts.enter_context(fake_process_group(dist.world_size))
            elif parallel.distributed:
                contexts.enter_context(dist.connected(self.device, parallel.timeout))
            trainer = Trainer(self.settings, self._sampler, self.device, CausalLMLoss(), dist)
            warm_up(trainer)
            steps = max(2, round(self._seconds / time_steps(trainer, 1)))
            if dist.world_size > 1:
                by = f"{STOKER}, rank 0 of {dist.world_size} alone"
                return self._result(by, time_steps(trainer, steps), held, self.fp8)
            trainer.reset()
            trainer.train(steps, [])
        return self._result(STOKER, trainer.state.train_seconds / steps, held, self.fp8)

    def obstacle(self, peer: str) -> str | None:
        """Why `peer` cannot take this step, or None if it can."""
        spec = self.settings.model
        if self.settings.parallel.devices > 1 or self.settings.parallel.offload:
            return "it runs only with the whole model on one device"
        if spec.adapter.kind not in ("none", "lora"):
            return "of the adapters, it is timed only with a LoRA"
        if peer != TRANSFORMERS and self.device.type != "cuda":
            return "timed only on a CUDA GPU"
        missing = not_installed(peer) or not_installed(TRANSFORMERS)
        if spec.adapter and not missing:
            missing = not_installed(PEFT)
        if missing:
            return missing
        reason = export_obstacle(spec)
        if reason:
            return f"transformers has no such model: {reason}"
        if peer == LIGER and not liger.has_patch(choose_family(spec).name):
            return f"Liger has no patch for {choose_family(spec).architecture}"
        return None

    def peer(self, peer: str) -> Result:
        """Times the same step in transformers, which `peer` may compile or patch."""
        import transformers

        held = self._allocated()
        settings = to_config(self.settings.model) | {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
        hf_config = transformers.AutoConfig.for_model(**settings)
        # Autocast does not reach its grouped matmuls, which are fast only on weights in bf16.
        needs_bf16 = self.settings.adapter or self.settings.model.experts.count
        dtype = torch.bfloat16 if needs_bf16 and self.device.type == "cuda" else torch.float32
        options = {"experts_implementation": "grouped_mm"} if self.settings.model.experts.count else {}
        if peer == COMPILE and not settings.get("sliding_window"):
            # When compiled it spells the causal mask out, which rules out flash attention. Another name gets no mask.
            transformers.AttentionInterface.register("causal_sdpa", transformers.AttentionInterface()["sdpa"])
            options["attn_implementation"] = "causal_sdpa"
        with self.device:
            model: Any = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=dtype, **options)
        with ExitStack() as contexts:
            if peer == LIGER:
                contexts.enter_context(liger.patched(model))
            if self.settings.adapter:
                model = contexts.enter_context(self._with_lora(model))
            step = self._step(torch.compile(model.train()) if peer == COMPILE else model.train())
            self._time(step, 2)
            steps = max(2, round(self._seconds / self._time(step, 1)))
            return self._result(self.label(peer), self._time(step, steps), held)

    @contextmanager
    def _with_lora(self, model: Any) -> Iterator[Any]:
        """Adds the same LoRA. By default peft would cast each input to fp32, and autocast would then cast it back."""
        import peft
        from peft.helpers import disable_input_dtype_casting

        spec, adapter = self.settings.model, self.settings.adapter
        sizes: dict[str, Any] = {
            "r": adapter.rank,
            "lora_alpha": adapter.alpha,
            "target_modules": target_modules(choose_family(spec), spec),
        }
        adapted = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=choose_family(spec).conv1d, **sizes))
        with disable_input_dtype_casting(adapted):
            yield adapted

    def _step(self, model: Any) -> Callable[[], None]:
        """Returns a peer's training step: bf16 autocast, clipping and the fused AdamW."""
        train, on_gpu = self.settings.train, self.device.type == "cuda"
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
        cursor = 0

        def step() -> None:
            nonlocal cursor
            tokens = torch.from_numpy(self._sampler.windows(cursor, train.batch_size))[:, :-1].to(self.device)
            cursor += train.batch_size
            for part in tokens.split(train.micro_batch_size or train.batch_size):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=on_gpu):
                    loss = model(input_ids=part, labels=part).loss
                (loss * len(part) / len(tokens)).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def _time(self, step: Callable[[], None], steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        hardware.synchronize(self.device)
        return (time.perf_counter() - start) / steps
