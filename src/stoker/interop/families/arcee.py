"""Arcee: Llama with a feed-forward that has no gate."""

from stoker.interop.families.base import Config, GGUFArchitecture
from stoker.interop.families.llama import ROTARY, Llama
from stoker.registry import register


class ArceeGGUF(GGUFArchitecture):
    name = "arcee"
    activations = ("relu2",)
    options = (*ROTARY, "qkv_bias")
    interleaved_rotary = True


@register("family", "arcee")
class Arcee(Llama):
    architecture = "ArceeForCausalLM"
    gguf = ArceeGGUF()
    activations = ("relu2", "gelu")
    defaults: Config = {}
    tensors = {**Llama.tensors, "feed_forward.up": ["mlp.up_proj"]}
