"""What a Hugging Face family declares: the specs that it expresses, its config.json, and its tensors."""

from collections.abc import Collection, Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stoker.config import Table, flatten, nest
from stoker.errors import StokerError
from stoker.model import ModelSpec, ParameterInfo, layer_of, parameter_table
from stoker.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

Config = Mapping[str, Any]  # the contents of a config.json

_SIZES = ("vocab_size", "context", "layers", "width", "heads", "kv_heads", "head_size", "hidden")
_TRAINING_ONLY = (
    "dropout",
    "attention_dropout",
    "init",
    "base_width",
    "experts.capacity",
    "experts.balance_loss",
    "experts.z_loss",
)
# These matter only to the kinds of layer that read them.
_KIND_SETTINGS = ("latent", "ssm")
_ALWAYS_ALLOWED = (*_SIZES, *_TRAINING_ONLY, *_KIND_SETTINGS, "norm_eps", "tied_head")
_CHOICES = ("mixers", "feed_forwards", "activation")

# transformers' names for Stoker's activations. An export uses the first.
_ACTIVATION_NAMES = {
    "gelu": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "relu2": ("relu2",),
    "swiglu": ("silu", "swish"),
}


class UnsupportedError(StokerError):
    """A config.json asks for something that Stoker's model lacks. The message names it: "the activation 'elu'"."""


class Architecture:
    """A model class of another library, which computes some of Stoker's specs.

    A setting that it does not declare must have its default. So when the model gains an option, every export refuses
    that option until its family takes it up. Settings are named as in `--set`, without `model.`, and one that
    differs by layer is named as in `per_layer.window`.
    """

    mixers: tuple[str, ...] = ("attention",)
    feed_forwards: tuple[str, ...] = ("dense",)
    activations: tuple[str, ...] = ("swiglu",)  # the first is the one that a config.json may leave out
    fixed: Mapping[str, Any] = {}  # the settings that it always has, where they are not the spec's defaults
    options: Collection[str] = ()  # the settings, or whole sections of them, that may have any value

    def limits(self, spec: ModelSpec) -> Iterable[str]:
        """What else `spec` has that this class cannot, each as a phrase such as "an odd width"."""
        return ()

    def foreign_layers(self, spec: ModelSpec) -> list[str]:
        """The kinds of layer in `spec` that this class does not have."""
        foreign = [f"model.mixers={kind}" for kind in spec.mixers if kind not in self.mixers]
        foreign += [f"model.feed_forwards={kind}" for kind in spec.feed_forwards if kind not in self.feed_forwards]
        return list(dict.fromkeys(foreign))

    def obstacles(self, spec: ModelSpec) -> list[str]:
        """All that `spec` has and this class cannot. There are none if it expresses the spec."""
        found = self.foreign_layers(spec)
        if "activation" not in self.options and spec.activation not in self.activations:
            found.append(f"model.activation={spec.activation}")
        expected = flatten(type(spec).model_construct().model_dump()) | dict(self.fixed)
        for key, value in flatten(spec.model_dump(exclude={"per_layer"})).items():
            if value != expected.get(key) and not self._allows(key):
                found.append(f"model.{key}={str(value).lower()}")
        overridden = sorted({key for overrides in spec.per_layer for key in flatten(overrides.model_dump())})
        found += [f"{key} in model.per_layer" for key in overridden if not self._allows(f"per_layer.{key}")]
        return [*found, *self.limits(spec)]

    def _allows(self, key: str) -> bool:
        """Whether the setting, or a section that holds it, may have any value."""
        return any(f"{key}.".startswith(f"{name}.") for name in (*_ALWAYS_ALLOWED, *_CHOICES, *self.options))


class GGUFArchitecture(Architecture):
    """One of llama.cpp's architectures. The writer knows the settings and tensor names that they all share."""

    name: str
    tensors: Mapping[str, list[str]] = {}  # for each of Stoker's modules whose tensors do not have the usual names
    interleaved_rotary = False  # the rotation pairs element 2i with 2i + 1, and not i with i + size / 2
    requires_biases = False  # a model without them gets zeros

    def obstacles(self, spec: ModelSpec) -> list[str]:
        """A sliding window is no obstacle, because the file's context is cut to it."""
        return super().obstacles(spec.model_copy(update={"window": 0}))

    def add_settings(self, writer: "GGUFWriter", spec: ModelSpec) -> None:
        """Write the keys that only this architecture has."""

    def ollama_faults(self, tokenizer: Tokenizer) -> Iterable[str]:
        """What versions of Ollama before 0.30 get wrong, each as a phrase that follows "Older ones"."""
        return ()


class Family(Architecture):
    """A `...ForCausalLM` class of transformers. It is registered under the `model_type` of its config.json."""

    architecture: str  # the name of that class
    gguf: GGUFArchitecture | None = None
    hub_names: Mapping[str, str] = {}  # the repository of each published model that has a name without an owner

    keys: Mapping[str, str] = {}  # for each setting of the spec, the key of config.json that means the same
    defaults: Config = {}  # what the class assumes for an absent key, where the spec would assume something else
    aliases: Mapping[str, str] = {}  # other names that the class takes for a key, which outrank it
    required: Collection[str] = ("vocab_size", "context", "layers", "width", "heads", "hidden")
    activation_key: str | None = "hidden_act"

    # For each of Stoker's modules, the module that holds it here, or one for each of its fused segments. Those of a
    # block follow `layer_prefix`. A parameter that is no module's weight or bias is listed with its tensors' names.
    # peft names the same modules.
    tensors: Mapping[str, list[str]]
    layer_prefix = "model.layers.{}."
    buffers: tuple[str, ...] = ()  # how the names end of what older releases saved beside the weights
    conv1d = False  # the blocks' matrices are stored as (inputs, outputs)

    def __init__(self, name: str) -> None:
        self.name = name

    def priority(self, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
        """Of the families that express a spec, an export takes the highest."""
        return 0

    def export_warnings(self, spec: ModelSpec, tokenizer: Tokenizer) -> Iterable[str]:
        return ()

    def read_config(self, config: Config) -> Table:
        """The settings of the spec. `config` has its defaults filled in, and its required sizes are sound.

        Raises UnsupportedError for a variant that Stoker's model lacks, and KeyError for a key that is missing.
        """
        carried = {ours: config[theirs] for ours, theirs in self.keys.items() if config.get(theirs) is not None}
        settings = nest(dict(self.fixed) | carried)
        if self.activation_key:
            settings["activation"] = self._read_activation(config, self.activation_key)
        return settings

    def _read_activation(self, config: Config, key: str) -> str:
        if key not in config:
            return self.activations[0]
        for activation in self.activations:
            if config[key] in _ACTIVATION_NAMES[activation]:
                return activation
        raise UnsupportedError(f"the activation '{config[key]}'")

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        """The config.json of a spec that this family expresses."""
        settings = flatten(spec.model_dump())
        config = {"architectures": [self.architecture], "model_type": self.name}
        config |= {theirs: settings[ours] for ours, theirs in self.keys.items()}
        if self.activation_key:
            config[self.activation_key] = _ACTIVATION_NAMES[spec.activation][0]
        return config

    def refine_spec(self, spec: ModelSpec, config: Config, stored: Mapping[str, Tensor]) -> ModelSpec:
        """Correct the spec where the stored tensors know better than the config."""
        return spec

    def stored_parameters(self, spec: ModelSpec, config: Config) -> dict[str, ParameterInfo]:
        """The parameters that a checkpoint holds. Zeros stand in for a bias that it or the model has alone."""
        return parameter_table(spec)

    def export_weight(self, name: str, weight: Tensor, spec: ModelSpec) -> Tensor:
        """One of Stoker's parameters as this family has it, before it is cut into segments.

        Of a block's matrix it may only move whole rows, since packed matrices and a LoRA's B pass through here too.
        The embedding and the head stay as they are.
        """
        return weight

    def import_weight(self, name: str, weight: Tensor, spec: ModelSpec) -> Tensor:
        """The inverse of `export_weight`."""
        return weight

    def spellings(self, key: str) -> list[str]:
        """The names that a tensor may be stored under. A model that was saved without its head has no outer prefix."""
        return [key, key.partition(".")[2]]

    def tensor_names(self, name: str, spec: ModelSpec) -> list[str]:
        """The tensor that holds one of Stoker's parameters, or one for each of its segments."""
        prefix, local = "", name
        if (layer := layer_of(name)) is not None:
            prefix, local = self.layer_prefix.format(layer), name.split(".", 2)[2]
        if local in self.tensors:
            return [prefix + key for key in self.tensors[local]]
        module, _, kind = local.rpartition(".")
        if module not in self.tensors:
            raise StokerError(f"The family '{self.name}' has no name for {name}. Add it to the family's `tensors`.")
        return [f"{prefix}{each}.{kind}" for each in self.tensors[module]]

    def module_names(self, name: str, spec: ModelSpec) -> list[str]:
        """The modules that hold one of Stoker's matrices or tables, as peft names them."""
        return [key.removesuffix(".weight") for key in self.tensor_names(name, spec)]

    def split(self, name: str, info: ParameterInfo, weight: Tensor, spec: ModelSpec) -> dict[str, Tensor]:
        """One of Stoker's parameters as this family's tensors."""
        keys, weight = self.tensor_names(name, spec), self.export_weight(name, weight, spec)
        if len(keys) == 1:
            parts = [weight]
        elif len(keys) != len(info.segments):
            raise StokerError(
                f"The family '{self.name}' has {len(keys)} names for {name}, which has {len(info.segments)} segments. "
                "In its `tensors`, give one for each segment, or one for the whole."
            )
        elif name.endswith("qk_norm"):  # a row for Q and one for K
            parts = list(weight)
        else:
            parts = list(weight.split(info.segments))
        if self.conv1d and info.role == "matrix":
            parts = [part.T for part in parts]
        return dict(zip(keys, parts, strict=True))

    def join(self, name: str, info: ParameterInfo, parts: list[Tensor], spec: ModelSpec) -> Tensor:
        """The inverse of `split`. It is always a copy, so it shares no memory with a file that is mapped."""
        if self.conv1d and info.role == "matrix":
            parts = [part.T for part in parts]
        weight = torch.cat(parts).view(info.stored_shape)
        return self.import_weight(name, weight, spec).contiguous()

    def stored_name(self, key: str, stored: Container[str]) -> str:
        return next((spelling for spelling in self.spellings(key) if spelling in stored), key)

    def find_tensors(
        self, name: str, info: ParameterInfo, spec: ModelSpec, stored: Container[str]
    ) -> dict[str, tuple[int, ...]]:
        """The names under which a checkpoint has one of Stoker's parameters, and the shapes that they must have."""
        parts = self.split(name, info, torch.empty(info.shape, device="meta"), spec)
        return {self.stored_name(key, stored): tuple(part.shape) for key, part in parts.items()}
