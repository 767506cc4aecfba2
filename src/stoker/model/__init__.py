"""The one model. A spec makes it GPT-2, Llama, or anything between."""

from stoker.model.parameters import ParameterInfo, flops_per_token, layer_of, parameter_count, parameter_table
from stoker.model.spec import ModelSpec, RopeScaling
from stoker.model.transformer import Transformer, build, initial_weights
from stoker.model.view import SequenceView

__all__ = [
    "ModelSpec",
    "ParameterInfo",
    "RopeScaling",
    "SequenceView",
    "Transformer",
    "build",
    "flops_per_token",
    "initial_weights",
    "layer_of",
    "parameter_count",
    "parameter_table",
]
