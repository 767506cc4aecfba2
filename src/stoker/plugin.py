"""The base classes and types that a plug-in builds on. `stoker.register` then makes its parts available by name."""

from stoker.config import Section
from stoker.interop.families import Family, GGUFArchitecture, UnsupportedError
from stoker.interop.families.llama import ROTARY, LlamaLike
from stoker.model import ForwardContext, LayerContext, LayerSpec, ModelSpec, Transformer
from stoker.model.linear import Linear
from stoker.model.sublayer import Costs, Precision, Sublayer, parameter
from stoker.optim.flat_buffers import FlatBuffers, GroupSpec
from stoker.optim.rule import ElementwiseRule, MatrixRule, Rule, StepInputs, UpdateCost
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.methods.base import TrainingMethod
from stoker.training.objective import Batch
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

__all__ = [
    "ROTARY",
    "Batch",
    "Callback",
    "Costs",
    "ElementwiseRule",
    "Family",
    "FlatBuffers",
    "ForwardContext",
    "GGUFArchitecture",
    "GroupSpec",
    "LayerContext",
    "LayerSpec",
    "Linear",
    "LlamaLike",
    "MatrixRule",
    "ModelSpec",
    "Precision",
    "Rule",
    "RunContext",
    "RunSettings",
    "Section",
    "StepInputs",
    "StepRecord",
    "Sublayer",
    "Trainer",
    "TrainingMethod",
    "Transformer",
    "UnsupportedError",
    "UpdateCost",
    "parameter",
]
