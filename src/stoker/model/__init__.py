"""The one model. A spec makes it GPT-2, Llama, Mamba, or anything between."""

from stoker.model.adapters.settings import AdapterSettings
from stoker.model.context import ForwardContext, LayerContext, RouterStats
from stoker.model.parameters import (
    active_count,
    flops_per_token,
    frozen_table,
    initial_weights,
    layer_of,
    parameter_count,
    parameter_table,
    trained_count,
    trained_table,
)
from stoker.model.spec import LayerSpec, ModelSpec, RopeScaling
from stoker.model.sublayer import ParameterInfo
from stoker.model.transformer import CausalLM, Transformer, build, eval_mode
from stoker.model.view import SequenceView

__all__ = [
    "AdapterSettings",
    "CausalLM",
    "ForwardContext",
    "LayerContext",
    "LayerSpec",
    "ModelSpec",
    "ParameterInfo",
    "RopeScaling",
    "RouterStats",
    "SequenceView",
    "Transformer",
    "active_count",
    "build",
    "eval_mode",
    "flops_per_token",
    "frozen_table",
    "initial_weights",
    "layer_of",
    "parameter_count",
    "parameter_table",
    "trained_count",
    "trained_table",
]
