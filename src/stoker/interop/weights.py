"""Weights under transformers' names and layouts, and back."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from stoker.checkpoint.hf_records import Record
from stoker.interop.compressed import scheme_for, their_tensors
from stoker.interop.families import absent_biases, family_of
from stoker.interop.shards import Shards
from stoker.messages import log
from stoker.model import ModelSpec, layer_of, parameter_table
from stoker.model.parameters import ParameterInfo

_HEAD = "lm_head.weight"
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")  # which older releases saved with the weights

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
# As the published checkpoints have them: the mixture's module, and each expert's matrices.
_EXPERTS = {
    "mixtral": ("block_sparse_moe", {"up": ["w1", "w3"], "down": ["w2"]}),
    "qwen3_moe": ("mlp", {"up": ["gate_proj", "up_proj"], "down": ["down_proj"]}),
}
# As transformers 5 holds them in memory, and some trainers save them: (experts, outputs, inputs), in the module `mlp`.
_FUSED_EXPERTS = {"up": "experts.gate_up_proj", "down": "experts.down_proj"}
_MAMBA = {  # by parameter, and none is cut into segments
    "embedding.weight": "embeddings.weight",
    "norm.weight": "norm_f.weight",
    "mixer_norm.weight": "norm.weight",
    "mixer.input.weight": "mixer.in_proj.weight",
    "mixer.conv": "mixer.conv1d.weight",
    "mixer.conv_bias": "mixer.conv1d.bias",
    "mixer.select.weight": "mixer.x_proj.weight",
    "mixer.step.weight": "mixer.dt_proj.weight",
    "mixer.step.bias": "mixer.dt_proj.bias",
    "mixer.step_bias": "mixer.dt_bias",
    "mixer.log_rate": "mixer.A_log",
    "mixer.skip": "mixer.D",
    "mixer.norm": "mixer.norm.weight",
    "mixer.out.weight": "mixer.out_proj.weight",
}


def their_names(name: str, spec: ModelSpec) -> list[str]:
    if name == "head.weight":
        return [_HEAD]
    gpt2 = spec.positions == "learned"
    prefix, modules = ("transformer.", _GPT2) if gpt2 else ("model.", _LLAMA)
    prefix, layer = "backbone." if spec.recurrent else prefix, layer_of(name)
    if layer is not None:
        name = name.split(".", 2)[2]
        prefix += f"{'h' if gpt2 else 'layers'}.{layer}."
    if spec.recurrent:
        return [prefix + _MAMBA[name]]
    if layer is not None and name.startswith("feed_forward.") and spec.feed_forward_of(layer) == "experts":
        (mixture, matrices), matrix = _EXPERTS[family_of(spec)], name.split(".")[1]
        each = [f"experts.{index}.{part}" for index in range(spec.experts.count) for part in matrices.get(matrix, [])]
        return [f"{prefix}{mixture}.{part}.weight" for part in each or ["gate"]]
    module, kind = (name, "weight") if name.endswith("qk_norm") else name.rsplit(".", 1)
    theirs = modules[module][-len(spec.up_widths) :] if module == "feed_forward.up" else modules[module]
    return [f"{prefix}{each}.{kind}" for each in theirs]


def to_transformers(spec: ModelSpec, weights: Mapping[str, Tensor], family: str) -> Iterator[tuple[str, Tensor]]:
    """Biases that the class has and the model lacks become zeros."""
    theirs = spec
    if family == "gpt2":
        theirs = spec.model_copy(update={"bias": True, "kv_heads": spec.heads})
    elif spec.qkv_bias and family != "qwen2" and not spec.recurrent:
        theirs = spec.model_copy(update={"bias": True})
    dtype, scheme = weights["norm.weight"].dtype, scheme_for(spec)
    for name, info in parameter_table(theirs).items():
        if name not in weights and family != "gpt2" and ".feed_forward." in name:
            continue  # `mlp_bias` is a key of its own
        weight = weights[name] if name in weights else torch.zeros(info.shape, dtype=dtype)
        if scheme and info.packing:
            for key, rows in zip(their_names(name, spec), weight.split(info.segments), strict=True):
                yield from their_tensors(key, rows, info.shape[1], scheme)
            continue
        if weight.shape != info.shape:
            weight = ungrouped(weight, spec)
        if family == "gpt2":  # its matrices are fused as Stoker's are, but stored as (inputs, outputs)
            parts = [weight.T if info.role == "matrix" else weight]
        elif spec.recurrent:
            parts = [weight.reshape(_their_shapes(name, info, spec)[0])]
        else:
            parts = list(weight if name.endswith("qk_norm") else weight.split(info.segments))
        yield from zip(their_names(name, spec), parts, strict=True)


def ungrouped(qkv: Tensor, spec: ModelSpec) -> Tensor:
    """With a copy of the shared K and V for each head."""
    q, *shared = (part.unflatten(0, (-1, spec.head_size)) for part in qkv.split(spec.qkv_widths))
    copies = [part.repeat_interleave(spec.heads // spec.kv_heads, dim=0) for part in shared]
    return torch.cat([q, *copies]).flatten(0, 1)


def from_transformers(
    spec: ModelSpec, shards: Shards, config: Record, source: str
) -> tuple[ModelSpec, Mapping[str, Tensor]]:
    """The spec, corrected where the tensors know better than the config, and its weights."""
    embedding = _stored_name(their_names("embedding.weight", spec)[0], shards)
    if spec.tied_head and _HEAD in shards and embedding in shards and not _same(shards[_HEAD], shards[embedding]):
        log.warning("%s ties its head to its embedding, but the two differ. Using both.", source)
        spec = spec.model_copy(update={"tied_head": False})
    absent = absent_biases(config)
    outputs = [key for key in shards if key.endswith("o_proj.bias")]
    if absent == ".feed_forward." and outputs and not any(shards[key].any() for key in outputs):
        spec = spec.model_copy(update={"bias": False, "qkv_bias": True})

    sources: dict[str, list[str]] = {}
    for name, info in parameter_table(spec).items():
        if spec.experts.count and (fused := _fused_name(name, shards)):
            shards.require(fused, (spec.experts.count, info.shape[0] // spec.experts.count, info.shape[1]))
            sources[name] = [fused]
            continue
        sources[name] = keys = [_stored_name(key, shards) for key in their_names(name, spec)]
        if name == "embedding.weight" and spec.tied_head and embedding not in shards and _HEAD in shards:
            keys[0] = _HEAD  # safetensors keeps either one of two tied tensors
        if absent and absent in name and info.role == "bias":
            keys.clear()
        for key, shape in zip(keys, _their_shapes(name, info, spec), strict=False):
            shards.require(key, shape)
    used = {_HEAD, *(outputs if absent else []), *(key for keys in sources.values() for key in keys)}
    if unused := [key for key in shards if key not in used and not key.endswith(_BUFFERS)]:
        log.warning("%s has %d tensors that its config.json leaves out, such as %s.", source, len(unused), unused[0])
    return spec, _Weights(spec, shards, sources)


def _fused_name(name: str, shards: Shards) -> str | None:
    """The tensor that holds this matrix for all of a layer's experts, if the files have one."""
    for matrix, theirs in _FUSED_EXPERTS.items():
        if name.endswith(f".feed_forward.{matrix}.weight"):
            key = _stored_name(f"model.layers.{layer_of(name)}.block_sparse_moe.{theirs}", shards)
            if key in shards:
                return key
    return None


def _stored_name(key: str, shards: Shards) -> str:
    """A model that was saved without its head, as the original GPT-2 was, has no outer prefix. Mamba's embedding
    may have the name that its authors gave it, and Mixtral's mixture the one that transformers 5 gives it."""
    spellings = [key, key.replace(".embeddings.", ".embedding."), key.replace(".block_sparse_moe.", ".mlp.")]
    spellings += [each.split(".", 1)[1] for each in spellings]
    return next((each for each in spellings if each in shards), key)


def _same(head: Tensor, embedding: Tensor) -> bool:
    return torch.equal(head.to(embedding.dtype), embedding)


def _their_shapes(name: str, info: ParameterInfo, spec: ModelSpec) -> list[tuple[int, ...]]:
    if name.endswith("qk_norm"):
        return [info.shape[1:]] * 2
    if spec.recurrent:
        return [(info.shape[0], 1, info.shape[1]) if name.endswith("conv") else info.shape]
    if spec.positions == "learned":
        return [info.shape[::-1] if info.role == "matrix" else info.shape]
    return [(rows, *info.shape[1:]) for rows in info.segments]


class _Weights(Mapping[str, Tensor]):
    """Each is put together when it is asked for, so that a caller who converts them holds the model only once."""

    def __init__(self, spec: ModelSpec, shards: Shards, sources: Mapping[str, list[str]]) -> None:
        self._shards, self._sources, self._table = shards, sources, parameter_table(spec)
        self._transposed = spec.positions == "learned"

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __getitem__(self, name: str) -> Tensor:
        info, parts = self._table[name], [self._shards[key] for key in self._sources[name]]
        if not parts:
            return self["norm.weight"].new_zeros(info.shape)
        if self._transposed and info.role == "matrix":
            return parts[0].T.clone(memory_format=torch.contiguous_format)
        return torch.cat(parts).view(info.stored_shape)  # always a copy, which outlives any change to the file
