"""The one model. A spec makes it GPT-2, Llama, or anything between."""

from stoker.model.adapters.settings import AdapterSettings
from stoker.model.context import ForwardContext
from stoker.model.parameters import (
    ParameterInfo,
    active_count,
    flops_per_token,
    frozen_table,
    layer_of,
    parameter_count,
    parameter_table,
    trained_count,
    trained_table,
)
from stoker.model.spec import ModelSpec, RopeScaling
from stoker.model.transformer import CausalLM, Transformer, build, initial_weights
from stoker.model.view import SequenceView

__all__ = [
    "AdapterSettings",
    "CausalLM",
    "ForwardContext",
    "ModelSpec",
    "ParameterInfo",
    "RopeScaling",
    "SequenceView",
    "Transformer",
    "active_count",
    "build",
    "flops_per_token",
    "frozen_table",
    "initial_weights",
    "layer_of",
    "parameter_count",
    "parameter_table",
    "trained_count",
    "trained_table",
]
