"""Weights under transformers' names and layouts, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.model import ModelSpec, parameter_table

# Each of Stoker's modules, and the modules that hold its segments in transformers.
_GPT2 = {
    "embedding": ["wte"],
    "positions": ["wpe"],
    "norm": ["ln_f"],
    "mixer_norm": ["ln_1"],
    "mixer.qkv": ["attn.c_attn"],
    "mixer.out": ["attn.c_proj"],
    "feed_forward_norm": ["ln_2"],
    "feed_forward.up": ["mlp.c_fc"],
    "feed_forward.down": ["mlp.c_proj"],
}
_LLAMA = {
    "embedding": ["embed_tokens"],
    "norm": ["norm"],
    "mixer_norm": ["input_layernorm"],
    "mixer.qk_norm": ["self_attn.q_norm", "self_attn.k_norm"],
    "mixer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mixer.out": ["self_attn.o_proj"],
    "feed_forward_norm": ["post_attention_layernorm"],
    "feed_forward.up": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_forward.down": ["mlp.down_proj"],
}


def _their_names(name: str, spec: ModelSpec) -> list[str]:
    if name == "head.weight":
        return ["lm_head.weight"]
    gpt2 = spec.positions == "learned"
    prefix, modules = ("transformer.", _GPT2) if gpt2 else ("model.", _LLAMA)
    if name.startswith("blocks."):
        _, layer, name = name.split(".", 2)
        prefix += f"{'h' if gpt2 else 'layers'}.{layer}."
    module, kind = (name, "weight") if name.endswith("qk_norm") else name.rsplit(".", 1)
    theirs = modules[module][-len(spec.up_widths) :] if module == "feed_forward.up" else modules[module]
    return [f"{prefix}{each}.{kind}" for each in theirs]


def to_transformers(spec: ModelSpec, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    gpt2, converted = spec.positions == "learned", dict[str, Tensor]()
    if gpt2:
        spec, weights = _as_plain_gpt2(spec, weights)
    for name, info in parameter_table(spec).items():
        if gpt2:  # its matrices are fused as Stoker's are, but stored as (inputs, outputs)
            parts = [weights[name].T if info.role == "matrix" else weights[name]]
        else:
            parts = list(weights[name] if name.endswith("qk_norm") else weights[name].split(info.segments))
        converted |= dict(zip(_their_names(name, spec), parts, strict=True))
    return converted


def _as_plain_gpt2(spec: ModelSpec, weights: Mapping[str, Tensor]) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The same function with zeros for missing biases, and a copy of the shared K and V for each head."""
    plain, filled = spec.model_copy(update={"bias": True, "kv_heads": spec.heads}), {}
    for name, info in parameter_table(plain).items():
        if name not in weights:
            filled[name] = weights["embedding.weight"].new_zeros(info.shape)
        elif ".qkv." in name:
            q, *shared = (part.unflatten(0, (-1, spec.head_size)) for part in weights[name].split(spec.qkv_widths))
            copies = [part.repeat_interleave(spec.heads // spec.kv_heads, dim=0) for part in shared]
            filled[name] = torch.cat([q, *copies]).flatten(0, 1)
        else:
            filled[name] = weights[name]
    return plain, filled


def from_transformers(spec: ModelSpec, theirs: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    weights = {}
    for name, info in parameter_table(spec).items():
        parts = []
        for key in _their_names(name, spec):
            # A model that was saved without its head, as the original GPT-2 was, has no outer prefix.
            part = theirs.get(key, theirs.get(key.split(".", 1)[1]))
            if part is None:
                raise StokerError(f"{source} has no tensor '{key}'. It is incomplete, or quantised.")
            part = part[None] if name.endswith("qk_norm") else part
            parts.append(part.T if spec.positions == "learned" and info.role == "matrix" else part)
        fits = sum(map(len, parts)) == info.shape[0] and all(p.shape[1:] == info.shape[1:] for p in parts)
        if not fits:
            raise StokerError(f"In {source}, the shape of '{key}' does not agree with config.json.")
        weights[name] = torch.cat(parts)
    return weights
