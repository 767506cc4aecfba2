"""Mixtral, and `MixtralLike`, the base of the families whose experts are stored as its are."""

from collections.abc import Collection, Container, Iterator, Mapping

from stoker.config import Table
from stoker.interop.families.base import Config, UnsupportedError
from stoker.interop.families.llama import ROTARY, LlamaLike
from stoker.model import ModelSpec, ParameterInfo, layer_of
from stoker.registry import register

# As transformers 5 holds the experts in memory, and some trainers save them: (experts, outputs, inputs).
_FUSED_EXPERTS = {"up": "experts.gate_up_proj", "down": "experts.down_proj"}


class MixtralLike(LlamaLike):
    """Softmax scores, no shared experts, and a module for each expert. The window, if any, is in every layer."""

    feed_forwards: tuple[str, ...] = ("experts",)
    options: Collection[str] = (
        *ROTARY,
        "window",
        "experts.count",
        "experts.active",
        "experts.hidden",
        "experts.normalize",
    )
    keys = {**LlamaLike.keys, "experts.active": "num_experts_per_tok", "experts.balance_loss": "router_aux_loss_coef"}
    required = (*LlamaLike.required, "experts.active")

    moe_module: str
    expert_modules: Mapping[str, list[str]]  # inside each expert, for "up" and "down"

    def read_config(self, config: Config) -> Table:
        settings = super().read_config(config)
        settings["feed_forwards"] = "experts"
        if settings["experts"]["active"] == 1 and settings["experts"].get("normalize", True):
            raise UnsupportedError("one expert for each token with a gate of 1")
        return settings

    def _moe_matrix(self, name: str, spec: ModelSpec) -> tuple[str, str] | None:
        """For a parameter of a layer's experts: the prefix of its tensors, and "router", "up" or "down"."""
        layer = layer_of(name)
        if layer is None or ".feed_forward." not in name or spec.feed_forward_of(layer) != "experts":
            return None
        return f"{self.layer_prefix.format(layer)}{self.moe_module}.", name.split(".")[3]

    def tensor_names(self, name: str, spec: ModelSpec) -> list[str]:
        if (found := self._moe_matrix(name, spec)) is None:
            return super().tensor_names(name, spec)
        prefix, matrix = found
        if matrix == "router":
            return [f"{prefix}gate.weight"]
        experts = range(spec.experts.count)
        return [f"{prefix}experts.{index}.{part}.weight" for index in experts for part in self.expert_modules[matrix]]

    def find_tensors(
        self, name: str, info: ParameterInfo, spec: ModelSpec, stored: Container[str]
    ) -> dict[str, tuple[int, ...]]:
        prefix, matrix = self._moe_matrix(name, spec) or ("", "")
        if matrix in _FUSED_EXPERTS and (key := self.stored_name(prefix + _FUSED_EXPERTS[matrix], stored)) in stored:
            rows, columns = info.shape
            return {key: (spec.experts.count, rows // spec.experts.count, columns)}
        return super().find_tensors(name, info, spec, stored)


@register("family", "mixtral")
class Mixtral(MixtralLike):
    architecture = "MixtralForCausalLM"
    keys = {**MixtralLike.keys, "experts.count": "num_local_experts", "experts.hidden": "intermediate_size"}
    defaults = {"num_key_value_heads": 8, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
    aliases = {"num_experts": "num_local_experts"}
    moe_module = "block_sparse_moe"
    expert_modules = {"up": ["w1", "w3"], "down": ["w2"]}

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        if spec.experts.count and not spec.experts.gating.normalised:
            yield "gates that do not add up to 1"

    def spellings(self, key: str) -> list[str]:
        """transformers 5 calls the module `mlp`."""
        return super().spellings(key) + super().spellings(key.replace(".block_sparse_moe.", ".mlp."))
