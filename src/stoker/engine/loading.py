"""A model on its device, with its tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from stoker import hardware
from stoker.checkpoint.bundle import Bundle, LazyWeights
from stoker.corpus import Source
from stoker.errors import StokerError
from stoker.interop import merged, open_model
from stoker.kernels.backend import Backend, check
from stoker.messages import log
from stoker.model import CausalLM, Transformer, build, parameter_count
from stoker.tokenizer import Tokenizer

Prompt = str | Sequence[int]
LOOKUP = "lookup"  # the draft that needs no model
_MEMORY_SHARE = 0.6


class LoadedModel:
    """`network` is the PyTorch module, from token ids to logits, and `tokenizer` makes the ids.

    `generation_config` has the model's sampling defaults, under the keys of the file of that name.
    """

    def __init__(
        self,
        network: CausalLM | Transformer,
        tokenizer: Tokenizer,
        kernels: Backend = "auto",
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.network = network if isinstance(network, CausalLM) else CausalLM(network)
        self.tokenizer, self.kernels = tokenizer, kernels
        self.generation_config = dict(generation_config or {})

    @property
    def transformer(self) -> Transformer:
        return self.network.transformer

    @property
    def device(self) -> torch.device:
        return self.network.device

    def to_bundle(self) -> Bundle:
        """The model with the weights that it has now. Each is copied to the CPU when it is read."""
        state = self.transformer.state_dict()
        weights = LazyWeights(state, lambda name: state[name].to("cpu", copy=True))
        return Bundle(self.transformer.spec, weights, self.tokenizer, sampling=self.generation_config)


def placement(device: str, precision: str, kernels: str) -> tuple[torch.device, torch.dtype, Backend]:
    where = hardware.pick_device(device)
    if precision == "fp8":
        raise StokerError("The precision fp8 is for training. Load the model in auto, fp32, bf16 or fp16.")
    return where, hardware.pick_dtype(precision, where), check(kernels, where)


def open_on(model: Source, device: str, precision: str, kernels: str) -> LoadedModel:
    where, dtype, backend = placement(device, precision, kernels)
    bundle = open_model(model, merge=False)
    return LoadedModel(_network(model, bundle, where, dtype), bundle.tokenizer, backend, bundle.sampling)


def read_to(model: Source, device: torch.device, dtype: torch.dtype) -> tuple[Transformer, Tokenizer]:
    bundle = open_model(model, merge=False)
    return _network(model, bundle, device, dtype), bundle.tokenizer


def _network(model: Source, bundle: Bundle, device: torch.device, dtype: torch.dtype) -> Transformer:
    """A LoRA is merged, which makes it free. Only a QLoRA that would crowd the device stays packed."""
    if bundle.spec.quantization.method == "fp8" and device.type == "mps":
        raise StokerError(f"{model} is quantised to FP8, which PyTorch lacks on Apple's GPU. Pass --device cpu.")
    crowds = parameter_count(bundle.spec) * dtype.itemsize > _MEMORY_SHARE * hardware.memory_bytes(device)
    if bundle.spec.adapter.packing and crowds:
        log.info("The model stays in 4 bits, which is slower: merged, it would take most of the device's memory.")
    else:
        bundle = merged(bundle)
    weights = {name: w.to(device, dtype if w.is_floating_point() else w.dtype) for name, w in bundle.weights.items()}
    return build(bundle.spec, weights).eval()


def draft_network(draft: Source | LoadedModel, target: LoadedModel) -> Transformer:
    if isinstance(draft, LoadedModel):
        network, tokenizer = draft.transformer, draft.tokenizer
    else:
        network, tokenizer = read_to(draft, target.device, target.transformer.dtype)
    if network.device != target.device:
        raise StokerError(
            f"The draft is on {network.device} and the model on {target.device}. Load both on one device."
        )
    ids = range(target.tokenizer.vocab_size)
    if network.spec.vocab_size < len(ids) or any(tokenizer.spelling(i) != target.tokenizer.spelling(i) for i in ids):
        raise StokerError(
            "The draft has another vocabulary than the model. Train both on the same prepared data, "
            f"or use the draft '{LOOKUP}', which needs no model."
        )
    return network


def prompt_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[int]:
    """Ids stay as they are. Text gets the begin token if the model expects one."""
    if isinstance(prompt, str):
        return tokenizer.encode_prompt(prompt)
    given = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    ids = list(given) if isinstance(given, Iterable) else []
    if not (ids and all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, ids)))):
        raise StokerError(f"A prompt is text, or a list of one or more token ids, and not {prompt!r:.40}.")
    if not 0 <= min(ids) <= max(ids) < tokenizer.vocab_size:
        raise StokerError(f"The prompt's token ids must be from 0 to {tokenizer.vocab_size - 1}.")
    return list(map(int, ids))
