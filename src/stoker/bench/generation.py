"""Generation: Stoker's engine, and the same model in transformers."""

import random
import time
from collections.abc import Callable
from itertools import islice, product
from string import ascii_letters
from typing import Any, NamedTuple

import tokenizers
import torch

from stoker import config, hardware
from stoker.bench.measure import Result
from stoker.bench.peers import STOKER, TRANSFORMERS, not_installed
from stoker.bench.workloads import WORKLOADS
from stoker.config import Section, Table
from stoker.engine import Engine
from stoker.engine.loading import Loaded, open_on, placement
from stoker.engine.runner import cache_bytes_per_token
from stoker.engine.settings import EngineSettings
from stoker.interop.families import export_obstacle, to_config
from stoker.model import build, initial_weights
from stoker.tokenizer import Tokenizer
from stoker.training.settings import RunSettings, stack


class Load(NamedTuple):
    requests: int
    prompt: int
    output: int

    def __str__(self) -> str:
        return f"{self.requests} × ({self.prompt} in, {self.output} out)"


_GPU_LOADS, _CPU_LOADS = [Load(1, 128, 256), Load(256, 512, 256)], [Load(1, 128, 128), Load(16, 128, 32)]


class _Settings(Section):
    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    engine: EngineSettings = EngineSettings()


class Generation:
    """Greedy output for distinct prompts of random ids, with prefill, no prefix cache, and the end token ignored."""

    def __init__(self, model: str, overrides: Table, seconds: float) -> None:
        settings, start = _Settings.parse(overrides), time.perf_counter()
        where = settings.device, settings.precision, settings.kernels
        self._model = _untrained(model, *where) if model in WORKLOADS else open_on(model, *where)
        self.device, self._seconds, self._random = self._model.device, seconds, random.Random(0)
        own = {"prefix_cache": False} | settings.engine.model_dump(exclude_unset=True)
        self.engine = Engine(self._model, settings={f"engine.{key}": value for key, value in own.items()})
        self.ready_seconds, self._costs = time.perf_counter() - start, dict[Load, tuple[float, float]]()
        self.loads = [_fitted(load, self.engine.context) for load in (_GPU_LOADS if self.on_gpu else _CPU_LOADS)]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def stoker(self, load: Load) -> Result:
        def generate(prompts: list[list[int]], tokens: int) -> int:
            before, network = self.engine.stats().flops, self._model.network
            written = self.engine.generate(prompts, temperature=0, max_tokens=tokens, ignore_end=True)
            weights = sum(weight.nbytes for weight in network.parameters())
            cached = load.requests * (load.prompt + tokens / 2) * cache_bytes_per_token(network)
            self._costs[load] = self.engine.stats().flops - before, tokens * (weights + cached)
            return sum(len(each.tokens) for each in written)

        return self._time(load, STOKER, generate)

    def obstacle(self) -> str | None:
        reason = export_obstacle(self._model.network.spec)
        return not_installed(TRANSFORMERS) or (reason and f"transformers has no such model: {reason}")

    def transformers(self, load: Load) -> Result:
        """Its weights are random, which does not change its speed."""
        import transformers

        network = self._model.network
        shape = transformers.AutoConfig.for_model(**to_config(network.spec) | {"bos_token_id": 0, "eos_token_id": None})
        with self.device:
            model: Any = transformers.AutoModelForCausalLM.from_config(shape, dtype=next(network.parameters()).dtype)

        def generate(prompts: list[list[int]], tokens: int) -> int:
            ids = torch.tensor(prompts, device=self.device)
            options = {"do_sample": False, "max_new_tokens": tokens, "pad_token_id": 0}
            return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[:, load.prompt :].numel()

        return self._time(load, TRANSFORMERS, generate)

    def _time(self, load: Load, by: str, generate: Callable[[list[list[int]], int], int]) -> Result:
        """The median of as many rounds as fill the time, after one that is not counted."""
        vocabulary, times = range(self._model.tokenizer.vocab_size), list[float]()
        while len(times) < 2 or sum(times) < self._seconds:
            prompts = [self._random.choices(vocabulary, k=load.prompt) for _ in range(load.requests)]
            start = time.perf_counter()
            tokens = generate(prompts, load.output)
            hardware.synchronize(self.device)
            times.append(time.perf_counter() - start)
        seconds = sorted(times[1:])[(len(times) - 1) // 2]
        return Result(str(load), by, 1000 * seconds, *self._costs[load], tokens_per_second=tokens / seconds)


def _fitted(load: Load, context: int) -> Load:
    share = min(1.0, context / (load.prompt + load.output))
    return Load(load.requests, max(1, int(share * load.prompt)), max(1, int(share * load.output)))


def _untrained(preset: str, device: str, precision: str, kernels: str) -> Loaded:
    """A preset with random weights, and a tokenizer whose every id is a word of three letters."""
    spec = RunSettings.parse(stack([config.preset(preset), WORKLOADS[preset]])).model
    where, dtype, backend = placement(device, precision, kernels)
    words = islice(map("".join, product(ascii_letters, repeat=3)), spec.vocab_size)
    definition = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, []))
    definition.decoder = tokenizers.decoders.Fuse()
    weights = {name: weight.to(dtype) for name, weight in initial_weights(spec, 0, where)}
    return Loaded(build(spec, weights).eval(), Tokenizer(definition.to_str()), backend)
