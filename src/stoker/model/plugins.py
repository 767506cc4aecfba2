"""Makes a layer kind out of a plain PyTorch module, by inferring what Stoker's own kinds declare.

- The arguments of `__init__` that have no default are filled by name from the layer's spec, as in `width` or `heads`,
  and one named `spec` gets all of it. Those with a default are options, which `model.options.NAME` sets.
- The weights of PyTorch's linear, recurrent and attention layers are matrices. Other parameters train as biases do,
  without weight decay. All start with the values that `__init__` gives them, from the run's seed. Buffers are
  constants, and are not stored.
- `forward` takes `(x, context)`, or x alone. A mixer of x alone is given whole documents, so in generation the engine
  keeps its inputs and runs it over all of them for each new token.
"""

import inspect
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
from torch import Tensor, nn

from stoker.errors import StokerError, guarded
from stoker.model.adapters.settings import TARGETS
from stoker.model.linear import Linear
from stoker.model.sublayer import ParameterInfo, Sublayer, declaration, declare
from stoker.registry import MIXERS, Registry

if TYPE_CHECKING:
    from stoker.model.context import LayerContext
    from stoker.model.spec import LayerSpec

_NEED_OWN_LINEAR = ("supports_lora", "supports_fp8", "supports_quantization", "supports_tp")
_WITH_MATRICES = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


def layer_class(registry: Registry, name: str) -> type[Sublayer]:
    """The class of a registered mixer or feed-forward, in the form that a block builds and calls."""
    registered = registry[name]
    if getattr(registered, "__dict__", {}).get("verified"):  # a subclass does not inherit that
        return registered
    return _plugin_class(registered, f"The {registry.kind} '{name}'", registry is MIXERS)


def prototype(kind: type[Sublayer], spec: "LayerSpec") -> Sublayer:
    """A module on the meta device. Layers that are alike share one, so it must not be changed."""
    layer_idx = 0 if kind.verified else spec.layer_idx  # a plug-in's shapes may depend on its place
    return _prototype(cast(Hashable, kind), spec, layer_idx)


@lru_cache(maxsize=1024)
def _prototype(kind: Any, spec: "LayerSpec", layer_idx: int) -> Sublayer:
    with torch.device("meta"):
        return kind(spec)


def build_seeded(kind: type[Sublayer], spec: "LayerSpec", seed: int) -> Sublayer:
    """A module on the CPU, with the values that its own __init__ draws from this seed."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return kind(spec)


@cache
def _plugin_class(module_class: Any, title: str, is_mixer: bool) -> type[Sublayer]:
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise StokerError(f"{title} must be a subclass of torch.nn.Module.")
    forward_arguments = _arguments(module_class.forward)
    if not forward_arguments:
        raise StokerError(f"{title} needs a method forward(self, x) or forward(self, x, context).")
    init_arguments = _arguments(module_class.__init__)
    required = [each.name for each in forward_arguments if each.default is each.empty or each.name == "context"]
    attributes = {
        "verified": False,
        "option_names": tuple(each.name for each in init_arguments if each.default is not each.empty),
        "_title": title,
        "_is_mixer": is_mixer,
        "_spec_names": tuple(each.name for each in init_arguments if each.default is each.empty),
        "_takes_context": len(required) > 1,
    }
    defaults = () if issubclass(module_class, Sublayer) else (Sublayer,)
    return type(module_class.__name__, (_Plugin, module_class, *defaults), attributes)


def _arguments(method: Any) -> list[inspect.Parameter]:
    """Those that have a name of their own, apart from `self`."""
    arguments = list(inspect.signature(method).parameters.values())[1:]
    return [each for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


class _Plugin(nn.Module):
    """It comes before the user's class among the bases, so `super()` is their module."""

    option_names: tuple[str, ...]
    state_shapes: Any
    cache_shape: Any
    _title: str
    _is_mixer: bool
    _spec_names: tuple[str, ...]
    _takes_context: bool

    def __init__(self, spec: "LayerSpec") -> None:
        arguments: dict[str, Any] = {name: spec.options[name] for name in self.option_names if name in spec.options}
        for name in self._spec_names:
            if name != "spec" and not hasattr(spec, name):
                self._refuse(
                    f"takes the argument '{name}', which a layer's spec does not have. Name it as a setting, such as "
                    "width, heads or hidden, or as spec for them all. With a default, it is an option"
                )
            arguments[name] = spec if name == "spec" else getattr(spec, name)
        if "dropout" in self._spec_names:  # the block drops out its output, with masks that a resumed run repeats
            arguments["dropout"] = 0.0
        guarded(self._title, super().__init__, **arguments)
        self._layer_spec = spec
        self._check_declarations()
        if self._is_mixer and not self._takes_context:
            self.cache_shape = (1, spec.width)
        for module in self.modules():
            self._adopt_tensors(module)
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                self._name_lora_targets(name.rpartition(".")[2], module.weight)
        self._has_constants = any(True for _ in self.buffers())

    def _refuse(self, reason: str) -> NoReturn:
        raise StokerError(f"{self._title} {reason}.")

    def _check_declarations(self) -> None:
        shapes = self.state_shapes.values() if hasattr(self.state_shapes, "values") else [None]
        if not all(map(_is_shape, shapes)):
            self._refuse('needs state_shapes to map names to tuples of sizes, as in {"memory": (width,)}')
        if self.cache_shape is not None and not (_is_shape(self.cache_shape) and len(self.cache_shape) == 2):
            self._refuse("needs cache_shape to be a pair: the vectors that it keeps for each token, and their size")
        if self.cache_shape and not self._is_mixer:
            self._refuse("has a cache_shape, and only a mixer has a cache")
        if (self.state_shapes or self.cache_shape) and not self._takes_context:
            self._refuse("declares a state or a cache, which it can reach only as forward(self, x, context)")
        if len(list(self.parameters())) != len(list(self.named_parameters(remove_duplicate=False))):
            self._refuse("holds one parameter under two names. Keep it under one, and use it twice")
        if capability := next((name for name in _NEED_OWN_LINEAR if getattr(self, name)), None):
            linears = (module for module in self.modules() if isinstance(module, nn.Linear))
            if not all(hasattr(linear.weight, "declaration") for linear in linears):
                self._refuse(f"sets {capability}, so it needs stoker.plugin.Linear in place of nn.Linear")

    def _adopt_tensors(self, module: nn.Module) -> None:
        """Declare the module's ordinary parameters, and make all its other tensors buffers that are not stored."""
        for name, weight in list(module.named_parameters(recurse=False)):
            if hasattr(weight, "declaration"):
                continue
            if not weight.requires_grad:
                self._refuse(f"has the parameter '{name}', which does not train. Make it a buffer")
            if weight.dim() == 0:  # ranks and checkpoints divide a parameter by its rows
                weight = nn.Parameter(weight.detach().view(1))
                module.register_parameter(name, weight)
            is_matrix = isinstance(module, _WITH_MATRICES) and weight.dim() == 2
            shape = tuple(weight.shape)
            declare(weight, ParameterInfo("matrix" if is_matrix else "bias", shape, shape[:1], module_init=True))
        if isinstance(module, nn.RNNBase):  # on a GPU, it would move the weights out of the optimizer's buffer
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        attributes = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, constant in (attributes | dict(module.named_buffers(recurse=False))).items():
            delattr(module, name)
            module.register_buffer(name, constant, persistent=False)

    def _name_lora_targets(self, attribute: str, weight: Any) -> None:
        """A matrix without `lora_targets` goes by its attribute if that is a target, or else by its place."""
        order, info = declaration(weight)
        if unknown := [target for target in info.lora_targets if target not in TARGETS]:
            self._refuse(f"has the LoRA target '{unknown[0]}'. Choose from: {', '.join(TARGETS)}")
        if info.lora_targets or info.role != "matrix":
            return
        inner, last = ("v", "out") if self._is_mixer else ("up", "down")
        by_place = last if info.split == "columns" else inner
        target = attribute if attribute in TARGETS else by_place
        declare(weight, replace(info, lora_targets=(target,) * len(info.segments)), order)

    def place_buffers(self, device: torch.device) -> None:
        if not self._has_constants:
            return
        kind: Any = type(self)
        for name, constant in build_seeded(kind, self._layer_spec, self._layer_spec.layer_idx).named_buffers():
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, constant.to(device))

    def forward(self, x: Tensor, context: "LayerContext") -> Tensor:
        # Buffers and states stay in fp32, and autocast lets plain code multiply them with 16-bit weights.
        in_16_bits = x.dtype.itemsize == 2
        with torch.autocast(x.device.type, x.dtype, cache_enabled=False) if in_16_bits else nullcontext():
            if self._takes_context:
                return _like(x, super().forward(x, context))
            if self._is_mixer:
                return context.over_sequence(self._forward_cached, x[:, :, None])
            return _like(x, super().forward(x))

    def _forward_cached(self, inputs: Tensor) -> Tensor:
        """The inputs have the shape that the cache holds them in: (batch, length, 1, width)."""
        x = inputs[:, :, 0]
        return _like(x, super().forward(x))


def _like(x: Tensor, output: object) -> Tensor:
    if not isinstance(output, Tensor) or output.shape != x.shape:
        raise ValueError("forward must return one tensor with the shape of x, (batch, length, width)")
    return output.to(x.dtype).contiguous()


def _is_shape(shape: object) -> bool:
    return isinstance(shape, tuple) and all(isinstance(size, int) and size > 0 for size in shape)
