"""A model with its tokenizer, ready to write."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stoker import hardware
from stoker.corpus import Source
from stoker.engine.cache import KeyValueCache
from stoker.engine.sampling import Sampling, distribution
from stoker.errors import StokerError
from stoker.interop import open_model
from stoker.kernels.backend import Backend, check, use
from stoker.messages import log
from stoker.model import Transformer, build
from stoker.tokenizer import StreamDecoder, Tokenizer


class LanguageModel:
    """`network` is the PyTorch module, from token ids to logits, and `tokenizer` makes the ids."""

    def __init__(self, network: Transformer, tokenizer: Tokenizer, kernels: Backend = "auto") -> None:
        self.network, self.tokenizer, self.kernels = network, tokenizer, kernels
        self.device = network.device

    @torch.no_grad()
    def logits(self, ids: Sequence[int]) -> Tensor:
        """(len(ids), vocabulary): row i scores the token that follows ids[i]."""
        spec = self.network.spec
        most = spec.context if spec.positions == "learned" else math.inf
        if not 0 < len(ids) <= most or not all(0 <= token < spec.vocab_size for token in ids):
            raise StokerError(f"logits needs from 1 to {most} token ids, each below {spec.vocab_size}.")
        with use(self.kernels):
            return self.network(torch.tensor([list(ids)], device=self.device))[0]

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The continuation of `prompt`, up to `max_tokens` tokens or the end of a document."""
        pieces = self.stream(
            prompt, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        return "".join(pieces)

    def stream(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """`generate`, in pieces as they are written. A bad argument raises here, not on the first piece."""
        sampling = Sampling.parse(
            {
                "max_tokens": max_tokens,
                "temperature": temperature,
                "top_k": top_k,
                "top_p": top_p,
                "seed": seed,
            }
        )
        ids = [*self.tokenizer.prompt_prefix, *self.tokenizer.encode(prompt)] or self._opening()
        context = self.network.spec.context
        if len(ids) > context:
            log.warning("The prompt has %d tokens, and the model sees only the last %d.", len(ids), context)
        return self._decode(ids, self._continue(ids, sampling))

    def _opening(self) -> list[int]:
        """What stands in for an empty prompt: the start of a document, or else of a line."""
        if self.tokenizer.begin_id is not None:
            return [self.tokenizer.begin_id]
        try:
            return self.tokenizer.encode("\n")
        except StokerError:
            return [0]

    def _decode(self, prompt: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
        decoder = StreamDecoder(self.tokenizer, prompt)
        yield from filter(None, map(decoder.push, tokens))
        if rest := decoder.rest():
            yield rest

    def _continue(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        generator = torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
        context = self.network.spec.context
        window = list(prompt[-context:])
        caches: list[KeyValueCache] = []
        for _ in range(sampling.max_tokens):
            if len(window) > context:
                # Positions start again, so the cache does too. Keeping half makes that rare.
                window, caches = window[-(context // 2) :], []
            caches = caches or [KeyValueCache(self.network.spec.window) for _ in range(self.network.spec.layers)]
            logits = self._next_logits(window, caches)
            if not logits.isfinite().all():
                raise StokerError("The model's logits are not finite: its training diverged. Lower optimizer.lr.")
            token = int(torch.multinomial(distribution(logits, sampling), 1, generator=generator))
            if token == self.tokenizer.end_id:
                return
            window.append(token)
            yield token

    @torch.no_grad()
    def _next_logits(self, window: list[int], caches: list[KeyValueCache]) -> Tensor:
        known = caches[0].length
        tokens = torch.tensor([window[known:]], device=self.device)
        positions = torch.arange(known, len(window), device=self.device)
        with use(self.kernels):
            logits = self.network(tokens, positions=positions, views=caches, last_only=True)
        return logits[0, 0, : self.tokenizer.vocab_size].cpu()  # a preset's vocabulary may be larger


def load(model: Source, *, device: str = "auto", precision: str = "auto", kernels: str = "auto") -> LanguageModel:
    """Load a run folder (its best checkpoint), a checkpoint, a Hugging Face folder or a hub name."""
    where = hardware.pick_device(device)
    if precision == "fp8":
        raise StokerError("The precision fp8 is for training. Load the model in auto, fp32, bf16 or fp16.")
    dtype = hardware.pick_dtype(precision, where)
    backend = check(kernels, where)
    bundle = open_model(model)
    weights = {name: weight.to(where, dtype) for name, weight in bundle.weights.items()}
    return LanguageModel(build(bundle.spec, weights).eval(), bundle.tokenizer, backend)
