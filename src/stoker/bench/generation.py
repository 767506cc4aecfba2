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
from stoker.engine import Engine, EngineSettings
from stoker.engine.kv_cache import cache_bytes_per_token, state_bytes_per_sequence
from stoker.engine.loading import LoadedModel, open_on, placement
from stoker.interop.families import export_obstacle, to_config
from stoker.model import build, initial_weights, parameter_table
from stoker.quant import Quantization, mark_outliers
from stoker.tokenizer import Tokenizer
from stoker.training.settings import RunSettings, stack


class Load(NamedTuple):
    """A number of simultaneous requests, and the tokens in each one's prompt and output."""

    requests: int
    prompt: int
    output: int

    def __str__(self) -> str:
        return f"{self.requests} × ({self.prompt} in, {self.output} out)"


_GPU_LOADS = [Load(1, 128, 256), Load(256, 512, 256)]
_CPU_LOADS = [Load(1, 128, 128), Load(16, 128, 32)]
PACKED_LOADS = [Load(1, 128, 256), Load(16, 128, 64), Load(8, 2048, 1)]  # decoding alone, decoding a batch, prefill
# GPTQ and AWQ choose other levels than rounding does, and store and multiply them in the same way.
FORMS = {f"{bits}-bit": Quantization.parse({"method": "rtn", "bits": bits}) for bits in (4, 8)} | {
    method: Quantization.parse({"method": method}) for method in ("nf4", "smoothquant", "llm-int8", "fp8")
}


class _Settings(Section):
    device: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    engine: EngineSettings = EngineSettings()


class Generation:
    """Greedy output for distinct prompts of random ids, with prefill, no prefix cache, and the end token ignored."""

    def __init__(self, model: str, overrides: Table, seconds: float, form: str | None = None) -> None:
        """`form` is one of `FORMS`, for a preset."""
        settings = _Settings.parse(overrides)
        start = time.perf_counter()
        where = settings.device, settings.precision, settings.kernels
        self._model = _untrained(model, form, *where) if model in WORKLOADS else open_on(model, *where)
        self.device = self._model.device
        self._seconds = seconds
        self._random = random.Random(0)
        options = {"prefix_cache": False, "sampling_defaults": False} | settings.engine.model_dump(exclude_unset=True)
        self.engine = Engine(self._model, settings={f"engine.{key}": value for key, value in options.items()})
        self.ready_seconds = time.perf_counter() - start
        self._costs: dict[Load, tuple[float, float]] = {}  # FLOPs and bytes moved, as Stoker's engine counted them
        self.loads = self.fitted(_GPU_LOADS if self.on_gpu else _CPU_LOADS)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self._model.transformer.state_dict().values())

    def fitted(self, loads: list[Load]) -> list[Load]:
        """Returns the loads, shortened where they would not fit the model's context."""
        fitted = []
        for requests, prompt, output in loads:
            share = min(1.0, self.engine.context / (prompt + output))
            fitted.append(Load(requests, max(1, int(share * prompt)), max(1, int(share * output))))
        return fitted

    def stoker(self, load: Load, by: str = STOKER) -> Result:
        def generate(prompts: list[list[int]], tokens: int) -> int:
            network = self._model.transformer
            flops_before = self.engine.stats().flops
            written = self.engine.generate(prompts, temperature=0, max_tokens=tokens, ignore_end=True)
            per_token = cache_bytes_per_token(network, self.engine.settings.cache_bits)
            per_request = (load.prompt + tokens / 2) * per_token + 2 * state_bytes_per_sequence(network.spec)
            traffic = tokens * (self.weight_bytes + load.requests * per_request)
            self._costs[load] = self.engine.stats().flops - flops_before, traffic
            return sum(len(each.tokens) for each in written)

        return self._time(load, by, generate)

    @property
    def peer(self) -> str:
        return f"{TRANSFORMERS}, not quantised" if self._model.transformer.spec.quantization else TRANSFORMERS

    def obstacle(self) -> str | None:
        reason = export_obstacle(self._model.transformer.spec)
        return not_installed(TRANSFORMERS) or (reason and f"transformers has no such model: {reason}")

    def transformers(self, load: Load) -> Result:
        """Its weights are random, which does not change its speed."""
        import transformers

        network = self._model.transformer
        fields = to_config(network.spec) | {"bos_token_id": 0, "eos_token_id": None}
        hf_config = transformers.AutoConfig.for_model(**fields)
        with self.device:
            model: Any = transformers.AutoModelForCausalLM.from_config(hf_config, dtype=network.dtype)

        def generate(prompts: list[list[int]], tokens: int) -> int:
            ids = torch.tensor(prompts, device=self.device)
            options = {"do_sample": False, "max_new_tokens": tokens, "pad_token_id": 0}
            return model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[:, load.prompt :].numel()

        return self._time(load, self.peer, generate)

    def _time(self, load: Load, by: str, generate: Callable[[list[list[int]], int], int]) -> Result:
        """The median of as many rounds as fill the time, after one that is not counted."""
        vocabulary = range(self._model.tokenizer.vocab_size)
        times: list[float] = []
        while len(times) < 2 or sum(times) < self._seconds:
            prompts = [self._random.choices(vocabulary, k=load.prompt) for _ in range(load.requests)]
            start = time.perf_counter()
            tokens = generate(prompts, load.output)
            hardware.synchronize(self.device)
            times.append(time.perf_counter() - start)
        seconds = sorted(times[1:])[(len(times) - 1) // 2]
        if load.output <= 1:  # a prefill's rate is that of its prompts
            tokens = load.requests * load.prompt
        return Result(str(load), by, 1000 * seconds, *self._costs[load], tokens_per_second=tokens / seconds)


def _untrained(preset: str, form: str | None, device: str, precision: str, kernels: str) -> LoadedModel:
    """A preset with random weights, and a tokenizer whose every id is a word of three letters."""
    spec = RunSettings.parse(stack([config.preset(preset), WORKLOADS[preset]])).model
    where, dtype, backend = placement(device, precision, kernels)
    words = islice(map("".join, product(ascii_letters, repeat=3)), spec.vocab_size)
    definition = tokenizers.Tokenizer(tokenizers.models.BPE({word: id for id, word in enumerate(words)}, []))
    definition.decoder = tokenizers.decoders.Fuse()
    packed = spec.quantized(FORMS[form] if form else Quantization())
    weights = {}
    table = parameter_table(packed)
    for name, weight in initial_weights(spec, 0, where):
        marks, packing = None, table[name].packing
        if packing and packing.outliers:
            marks = mark_outliers(torch.arange(packing.layout(weight.shape[1]).outliers, device=where), weight.shape[1])
            weights[f"{name.removesuffix('.weight')}.outliers"] = marks
        weights[name] = packing.pack(weight, marks=marks) if packing else weight.to(dtype)
    return LoadedModel(build(packed, weights).eval(), Tokenizer(definition.to_str()), backend)
