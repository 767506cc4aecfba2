"""A spec as one of llama.cpp's architectures: its settings, and the names and layouts of its tensors."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from gguf import GGUFWriter
from torch import Tensor

from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import ModelSpec, parameter_table
from stoker.model.layers import rotation_at
from stoker.model.parameters import ParameterInfo
from stoker.model.spec import RopeScaling

# Each of Stoker's modules, and the tensors that hold its segments in llama.cpp.
_NAMES = {
    "embedding": ["token_embd"],
    "positions": ["position_embd"],
    "norm": ["output_norm"],
    "head": ["output"],
    "mixer_norm": ["attn_norm"],
    "mixer.qk_norm": ["attn_q_norm", "attn_k_norm"],
    "mixer.qkv": ["attn_q", "attn_k", "attn_v"],
    "mixer.out": ["attn_output"],
    "feed_forward_norm": ["ffn_norm"],
    "feed_forward.up": ["ffn_gate", "ffn_up"],
    "feed_forward.down": ["ffn_down"],
}
_PAIRS_NEIGHBOURS = ("llama", "arcee")  # their rotation pairs element 2i with 2i + 1, and not i with i + size / 2
_STRETCH = "rope_freqs.weight"


class Entry(NamedTuple):
    """One of llama.cpp's tensors. It is some rows of one of Stoker's, so a packed matrix is cut as any other is."""

    name: str
    shape: tuple[int, ...]
    source: str
    info: ParameterInfo
    rows: Tensor | slice


def architecture_obstacle(spec: ModelSpec) -> str | None:
    if spec.novelty or spec.positions == "none":
        return f"none of the architectures that Stoker writes has {spec.novelty or 'model.positions=none'}"
    if spec.logit_cap:
        return "it has a logit cap"
    if (spec.norm == "layernorm") != (spec.positions == "learned"):
        return "it mixes GPT-2's LayerNorm and learned positions with Llama's RMSNorm and rotary ones"
    if spec.positions == "learned":
        if spec.qk_norm or spec.activation != "gelu" or spec.qkv_widths[0] != spec.width:
            return "llama.cpp's GPT-2 has GELU and no QK-norm, and its heads times their size is its width"
    elif spec.qk_norm:
        if spec.activation != "swiglu" or spec.bias or spec.rope_scaling.factor != 1:
            return "llama.cpp's Qwen3, which has QK-norm, has SwiGLU, no feed-forward biases and no such rotary scaling"
    elif spec.activation != "swiglu" and (spec.activation != "relu2" or spec.bias):
        return "llama.cpp's Arcee, whose feed-forward has no gate, has squared ReLU and no feed-forward biases"
    return None


def architecture_of(spec: ModelSpec) -> str:
    if obstacle := architecture_obstacle(spec):
        raise StokerError(
            f"GGUF cannot hold this model: {obstacle}. Serve it with `stoker serve`, or distil it into a model of the "
            "default recipe with `stoker train --teacher`."
        )
    if spec.positions == "learned":
        return "gpt2"
    if spec.qk_norm:
        return "qwen3"
    if spec.activation == "relu2":
        return "arcee"
    as_qwen2 = spec.qkv_bias and not spec.bias and spec.rope_scaling.factor == 1 and spec.qkv_widths[0] == spec.width
    return "qwen2" if as_qwen2 else "llama"


def add_settings(writer: GGUFWriter, spec: ModelSpec) -> None:
    context = min(spec.context, spec.window or spec.context)
    if context < spec.context:
        log.warning(
            "llama.cpp has no sliding window for this architecture, so the file's context is the window: %s tokens.",
            f"{context:,}",
        )
    writer.add_context_length(context)
    writer.add_block_count(spec.layers)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.hidden)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    if spec.positions == "learned":
        writer.add_layer_norm_eps(spec.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(spec.norm_eps)
        writer.add_rope_freq_base(spec.rope_base)
        writer.add_rope_dimension_count(spec.head_size)


def entries(spec: ModelSpec, vocab_size: int) -> Iterator[Entry]:
    """Rows past the tokenizer's `vocab_size` are left out: Stoker never generates them, and llama.cpp would."""
    architecture = architecture_of(spec)
    if spec.rope_scaling.factor != 1 and architecture != "gpt2":
        shape: tuple[int, ...] = (spec.head_size // 2,)
        yield Entry(_STRETCH, shape, _STRETCH, ParameterInfo("gain", shape, shape), slice(None))
    table = parameter_table(spec.model_copy(update={"bias": True}) if architecture == "gpt2" else spec)
    for source, info in table.items():
        prefix, local = "", source
        if source.startswith("blocks."):
            _, layer, local = source.split(".", 2)
            prefix = f"blk.{layer}."
        module, kind = (local, "weight") if local.endswith("qk_norm") else local.rsplit(".", 1)
        names, segments = _NAMES[module][-len(info.segments) :], info.segments
        if module == "mixer.qkv" and architecture == "gpt2":
            names, segments = ["attn_qkv"], info.shape[:1]
        elif module in ("embedding", "head"):
            segments = (vocab_size,)
        elif module == "positions":
            segments = (min(spec.context, spec.window or spec.context),)
        start = 0
        for name, size in zip(names, segments, strict=True):
            rows: Tensor | slice = slice(start, start + size)
            if name in ("attn_q", "attn_k") and architecture in _PAIRS_NEIGHBOURS:
                rows = torch.arange(start, start + size).view(-1, 2, spec.head_size // 2).mT.flatten()
            shape = info.shape[1:] if module == "mixer.qk_norm" else (size, *info.shape[1:])
            yield Entry(f"{prefix}{name}.{kind}", shape, source, info, rows)
            start += size


def source_tensor(entry: Entry, spec: ModelSpec, weights: Mapping[str, Tensor]) -> Tensor:
    """Biases that llama.cpp's GPT-2 has and the model lacks are zeros."""
    if entry.source == _STRETCH:
        return _first_angles(spec.model_copy(update={"rope_scaling": RopeScaling()})) / _first_angles(spec)
    return weights[entry.source] if entry.source in weights else torch.zeros(entry.info.shape)


def _first_angles(spec: ModelSpec) -> Tensor:
    """The rotary frequencies. llama.cpp takes their scaling as a divisor for each."""
    cos, sin = rotation_at(torch.tensor(1), spec)
    return torch.atan2(sin, cos)
