"""Any `torch.optim.Optimizer` class as an update rule.

The class gets the fp32 master weights as ordinary parameters, their clipped mean gradients, and each group's rate
times the schedule's factor. A step that is skipped never reaches it. Before a run, it is tried on a few small tensors,
which shows the size of its state, whether it takes vectors, and whether it can be resumed and sharded.
"""

import inspect
import json
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stoker.checkpoint.storage import DTYPE_CODES, StoredTensors, TensorChunk
from stoker.errors import StokerError
from stoker.model import ParameterInfo
from stoker.optim.flat_buffers import FlatBuffers, FlatLayout, GroupSpec
from stoker.optim.rule import Placement, Rule, StepInputs, UpdateCost, decays
from stoker.optim.rules.adamw import AdamW
from stoker.registry import OPTIMIZERS

if TYPE_CHECKING:
    from stoker.optim.settings import OptimizerSettings

OptimizerClass = Callable[..., torch.optim.Optimizer]
SavedState = dict[str, dict[str, Tensor]]  # by parameter, and then by the name that each tensor is stored under

_COMMON_SETTINGS = ("weight_decay", "betas", "eps", "momentum")  # a class gets them if it has arguments so named


class TorchOptimRule(Rule):
    """If the class takes only matrices, as `torch.optim.Muon` does, AdamW updates the rest at `optimizer.adamw_lr`."""

    needs_whole_tensors = True  # nothing says that a class works element by element
    cost = UpdateCost(bytes_moved=40, workspace_bytes=16, launches=120)

    @classmethod
    def defaults(cls, settings: "OptimizerSettings") -> dict[str, Any]:
        return _class_defaults(OPTIMIZERS[settings.kind], type(settings))

    @classmethod
    def check(cls, settings: "OptimizerSettings", sharded: bool) -> None:
        optimizer_class = OPTIMIZERS[settings.kind]
        _try_out(optimizer_class, settings)
        if sharded and _couples_parameters(optimizer_class, settings):
            raise StokerError(
                f"The optimizer {settings.kind} updates each parameter in a way that depends on the others, as by a "
                "global norm or by random numbers, so one rank must update them all. "
                "Set parallel.zero=0, and leave out parallel.tensor, parallel.pipeline and parallel.expert."
            )

    @classmethod
    def describe(cls, settings: "OptimizerSettings") -> str:
        optimizer_class = OPTIMIZERS[settings.kind]
        arguments = ", ".join(f"{key}={value!r}" for key, value in _arguments(optimizer_class, settings).items())
        text = f"{settings.kind}({arguments})"
        if _try_out(optimizer_class, settings).matrices_only:
            text += f" for the layers' matrices, and AdamW at optimizer.adamw_lr={settings.adamw_lr:g} for the rest"
        return text

    @classmethod
    def group_specs(cls, info: ParameterInfo, settings: "OptimizerSettings") -> list[GroupSpec]:
        is_matrix = info.role == "matrix" and len(info.shape) == 2
        if info.sign_step or (not is_matrix and _try_out(OPTIMIZERS[settings.kind], settings).matrices_only):
            decay = settings.weight_decay if settings.adamw_decay is None else settings.adamw_decay
            return [AdamW.spec_for(info, settings.adamw_lr, decay, settings.gain_lr)]
        return [GroupSpec(cls, settings.lr, 0.0)]

    @classmethod
    def state_bytes(cls, info: ParameterInfo, settings: "OptimizerSettings") -> int:
        """An estimate, since the class may make state of any shape at any step."""
        return round(_try_out(OPTIMIZERS[settings.kind], settings).bytes_per_weight * info.size)

    def __init__(self, settings: "OptimizerSettings", layout: FlatLayout, placement: Placement) -> None:
        super().__init__(settings, layout, placement)
        self.reset()

    def reset(self) -> None:
        # A class may read the weights when it is made, so it is made at the first step, and then given `_saved`.
        self._optimizer: _NamedOptimizer | None = None
        self._saved: SavedState = {name: _encode(name, None, self.placement.state_device) for name in self.names}

    def restore(self, stored: StoredTensors) -> None:
        self.reset()
        for name in self.names:
            index = stored.require(f"{name}.json")
            tensors = {key: stored.require(key) for key in _parse(index)["tensors"]}
            self._saved[name] = {f"{name}.json": index, **tensors}

    def update(self, buffers: FlatBuffers, inputs: StepInputs) -> None:
        lr_scale = inputs.lr_scale.item()
        if self.names and lr_scale:
            if self._optimizer is None:
                weights = {name: buffers.masters[name] for name in self.names}
                decayed = {name for name in self.names if decays(self.layout.table[name])}
                optimizer_class = OPTIMIZERS[self.settings.kind]
                self._optimizer = _NamedOptimizer(optimizer_class, self.settings, weights, decayed, self._saved)
                self._saved = {}
            # Copies, because a class may overwrite its gradients, and the layers' statistics read them afterwards.
            grads = {name: buffers.grads[name] * inputs.grad_scale for name in self.names}
            self._optimizer.step(grads, lr_scale, int(inputs.step))
        for group in self.groups:
            buffers.sync_params(group.span)

    def _state_by_parameter(self) -> SavedState:
        return self._saved if self._optimizer is None else self._optimizer.save()

    def state_dict(self) -> dict[str, Tensor]:
        return {key: tensor for state in self._state_by_parameter().values() for key, tensor in state.items()}

    def state_chunks(self, with_replicated: bool = False) -> list[TensorChunk]:
        chunks = []
        for name, state in self._state_by_parameter().items():
            if with_replicated or not self.layout.shards[name].replicated:
                chunks += [TensorChunk.whole(key, tensor) for key, tensor in state.items()]
        return chunks


class _NamedOptimizer:
    """An instance of the class over named weights, whose state is saved and restored by those names."""

    def __init__(
        self,
        optimizer_class: OptimizerClass,
        settings: "OptimizerSettings",
        weights: Mapping[str, Tensor],
        decayed: Collection[str],
        saved: SavedState,
    ) -> None:
        self._weights = weights
        self._device = next(iter(weights.values())).device
        self._parameters = {name: nn.Parameter(weight) for name, weight in weights.items()}
        self._decayed = {self._parameters[name] for name in decayed}
        # One plain list, since some classes take no groups, and some make their own.
        with _seeded(0, self._device):
            self._optimizer = optimizer_class(list(self._parameters.values()), **_arguments(optimizer_class, settings))
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise TypeError(f"{type(self._optimizer).__name__} is not a subclass of torch.optim.Optimizer")
        self._split_off_undecayed()
        self._peak_lrs = [float(group["lr"]) for group in self._optimizer.param_groups]
        # For a class that has no weight decay of its own, this is AdamW's decoupled kind.
        self._decay = 0.0 if "weight_decay" in _signature(optimizer_class) else settings.lr * settings.weight_decay
        for name, state in saved.items():
            self._load(name, _decode(name, state, self._device))

    def _split_off_undecayed(self) -> None:
        groups = self._optimizer.param_groups
        for group in list(groups):
            undecayed = [parameter for parameter in group["params"] if parameter not in self._decayed]
            if not (undecayed and group.get("weight_decay")):
                continue
            if len(undecayed) < len(group["params"]):
                groups.append({**group, "params": undecayed, "weight_decay": 0.0})
                group["params"] = [parameter for parameter in group["params"] if parameter in self._decayed]
            else:
                group["weight_decay"] = 0.0

    @torch.no_grad()
    def step(self, grads: Mapping[str, Tensor], lr_scale: float, step: int) -> None:
        for group, peak_lr in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_scale
        for name, parameter in self._parameters.items():
            parameter.grad = grads[name]
            if self._decay and parameter in self._decayed:
                parameter.mul_(1 - lr_scale * self._decay)
        with _seeded(step, self._device):
            self._optimizer.step()
        for name, parameter in self._parameters.items():
            parameter.grad = None
            if parameter.data_ptr() != self._weights[name].data_ptr():  # the class has assigned to `parameter.data`
                self._weights[name].copy_(parameter)

    def _holders_of_counters(self, parameter: Tensor) -> dict[str, dict[Any, Any]]:
        """Where classes keep numbers that belong to no one parameter, such as a count of steps."""
        groups = (group for group in self._optimizer.param_groups if id(parameter) in map(id, group["params"]))
        return {"group": next(groups, {}), "shared": self._optimizer.state, "attributes": vars(self._optimizer)}

    def save(self) -> SavedState:
        """Each parameter has a copy of the counters, so that any rank that is given it later finds them.

        PyTorch's own `load_state_dict` is no use here: it goes by position, and casts all state to fp32.
        """
        saved = {}
        for name, parameter in self._parameters.items():
            counters = {
                where: {key: value for key, value in holder.items() if isinstance(key, str) and _is_scalar(value)}
                for where, holder in self._holders_of_counters(parameter).items()
            }
            saved[name] = _encode(name, (self._optimizer.state.get(parameter, {}), counters), self._device)
        return saved

    def _load(self, name: str, decoded: Any) -> None:
        if decoded is not None:
            parameter = self._parameters[name]
            self._optimizer.state[parameter], counters = decoded
            for where, holder in self._holders_of_counters(parameter).items():
                holder.update(counters[where])


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not isinstance(value, nn.Parameter)
    return isinstance(value, int | float | np.number)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """A class that draws random numbers gets the same ones on every replica, and after a resume."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield


# The class's arguments


@cache
def _signature(optimizer_class: OptimizerClass) -> dict[str, Any]:
    """The default of each argument, with those of the base classes to which `**kwargs` may be passed on."""
    defaults: dict[str, Any] = {}
    for each in getattr(optimizer_class, "__mro__", [optimizer_class]):
        parameters = inspect.signature(each).parameters.values()
        defaults = {parameter.name: parameter.default for parameter in parameters} | defaults
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults


@cache
def _class_defaults(optimizer_class: OptimizerClass, section: type["OptimizerSettings"]) -> dict[str, Any]:
    """The class's own defaults, where the settings can hold them. They cannot hold Adafactor's pair of epsilons."""
    defaults = {"weight_decay": 0.0}
    for key in ("lr", *_COMMON_SETTINGS):
        with suppress(StokerError, TypeError, ValueError):  # what is not callable is refused when it is tried out
            if (default := _signature(optimizer_class).get(key)) is not None:
                defaults[key] = getattr(section.parse({key: default}), key)
    return defaults


def _arguments(optimizer_class: OptimizerClass, settings: "OptimizerSettings") -> dict[str, Any]:
    """The rate, the common settings that differ from their defaults, and the options."""
    if "lr" in settings.options:
        raise StokerError("Set the learning rate as optimizer.lr, and not in optimizer.options.")
    defaults = _class_defaults(optimizer_class, type(settings))
    arguments: dict[str, Any] = {"lr": settings.lr}
    for key in _COMMON_SETTINGS:
        value = getattr(settings, key)
        if value == defaults.get(key, type(settings).model_fields[key].default):
            continue
        if key in _signature(optimizer_class):
            arguments[key] = value
        elif key != "weight_decay":
            raise StokerError(
                f"The optimizer {settings.kind} has no argument '{key}'. Leave out optimizer.{key}, and give the "
                "arguments that it has as optimizer.options.NAME."
            )
    for key, value in settings.options.items():
        arguments[key] = tuple(value) if isinstance(value, list) else value
    return arguments


# State without pickle


def _encode(name: str, state: Any, device: torch.device) -> dict[str, Tensor]:
    """A parameter's tensors as `NAME.KEY`, and `NAME.json`: the bytes of a JSON text with all else."""
    tensors: dict[str, Tensor] = {}

    def encode_tensor(tensor: Tensor, key: str) -> dict[str, Any]:
        if tensor.dtype not in DTYPE_CODES or tensor.layout != torch.strided:
            raise StokerError(f"The optimizer's state {key} is a {tensor.type()}, which a checkpoint cannot hold.")
        while key in tensors or key == f"{name}.json":
            key += "_"
        tensors[key] = tensor.detach()
        # PyTorch's optimizers count steps on the CPU, wherever the parameter is. Strides decide a matmul's rounding.
        on_host = tensor.is_cpu and (device.type != "cpu" or key.endswith(".step"))
        return {"tensor": key, "on_host": on_host, "strides": torch.empty_like(tensor, device="meta").stride()}

    def encode(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            return encode_tensor(value, key)
        if isinstance(value, np.ndarray | np.generic):
            return {"numpy": encode_tensor(torch.from_numpy(np.array(value)), key)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, dict):
            return {"dict": [[encode(k, key), encode(item, f"{key}.{k}")] for k, item in value.items()]}
        if type(value) in (list, tuple, torch.Size, deque):
            items = [encode(item, f"{key}.{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": items, "maxlen": value.maxlen}
            return items if isinstance(value, list) else {"tuple": items}
        raise StokerError(
            f"The optimizer's state {key} is a {type(value).__name__}, which cannot be saved without pickle. "
            "Keep state as tensors, numbers and strings, or as lists and dicts of them."
        )

    index: dict[str, Any] = {}
    if state is not None:
        own, counters = state
        index = {"state": encode(own, name), "counters": encode(counters, f"{name}.counters")}
    text = json.dumps({**index, "tensors": list(tensors)})
    return {f"{name}.json": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8), **tensors}


def _parse(index: Tensor) -> Any:
    return json.loads(index.numpy().tobytes())


def _decode(name: str, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    def decode(value: Any) -> Any:
        match value:
            case {"tensor": key, "on_host": on_host, "strides": strides}:
                stored, where = tensors[key], "cpu" if on_host else device
                return torch.empty_strided(stored.shape, strides, dtype=stored.dtype, device=where).copy_(stored)
            case {"numpy": tensor}:
                return decode(tensor).cpu().numpy()[()]
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(decode(items))
            case {"deque": items, "maxlen": maxlen}:
                return deque(decode(items), maxlen)
            case list():
                return [decode(item) for item in value]
        return value

    index = _parse(tensors[f"{name}.json"])
    return (decode(index["state"]), decode(index["counters"])) if "state" in index else None


# Trying the class out

_TRIAL_SHAPES = {"tall": (96, 64), "wide": (32, 48), "vector": (64,)}
_TRIAL_MATRICES = ("tall", "wide")


class _Findings(NamedTuple):
    matrices_only: bool
    device: str  # on which it ran
    bytes_per_weight: float


def _train_briefly(
    optimizer_class: OptimizerClass,
    settings: "OptimizerSettings",
    names: Collection[str],
    device: str,
    steps: int = 3,
    resuming: bool = False,
) -> tuple[dict[str, Tensor], SavedState]:
    """The weights and the state after some steps. With `resuming`, each step is taken by a new instance."""
    weights, targets = {}, {}
    for name in names:
        generator = torch.Generator().manual_seed(len(name))
        start, target = torch.randn(2, *_TRIAL_SHAPES[name], generator=generator, device="cpu", dtype=torch.float32)
        weights[name], targets[name] = (0.02 * start).to(device), target.to(device)
    decayed = [name for name in names if name in _TRIAL_MATRICES]
    optimizer = _NamedOptimizer(optimizer_class, settings, weights, decayed, {})
    for step in range(1, steps + 1):
        if resuming and step > 1:
            optimizer = _NamedOptimizer(optimizer_class, settings, weights, decayed, optimizer.save())
        optimizer.step({name: weights[name] - targets[name].roll(step % 2) for name in names}, 1.0, step)
    return weights, optimizer.save()


def _agree(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    return all(torch.allclose(ours[name], theirs[name], rtol=1e-6, atol=1e-8, equal_nan=True) for name in ours)


@cache
def _try_out(optimizer_class: OptimizerClass, settings: "OptimizerSettings") -> _Findings:
    """Raises a StokerError if the class cannot be used. A class whose kernels need a GPU is tried on one."""
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    failures = []
    for device, names in product(devices, (_TRIAL_SHAPES, _TRIAL_MATRICES)):
        try:
            weights, saved = _train_briefly(optimizer_class, settings, names, device)
            resumed, _ = _train_briefly(optimizer_class, settings, names, device, resuming=True)
        except StokerError:
            raise
        except Exception as failure:
            failures.append(failure)
            continue
        if not _agree(weights, resumed):
            raise StokerError(
                f"A run with the optimizer {settings.kind} could not be resumed, because that has state which is not "
                "saved. Keep what it knows of a parameter in self.state[parameter], and draw random numbers from "
                "PyTorch's default generator."
            )
        state_bytes = sum(tensor.nbytes for key, tensor in saved["tall"].items() if key != "tall.json")
        return _Findings("vector" not in names, device, state_bytes / weights["tall"].numel())
    raise StokerError(
        f"The optimizer {settings.kind} failed on a few small tensors ({type(failures[0]).__name__}: {failures[0]}). "
        "It must be a torch.optim.Optimizer class that takes (params, lr=...) and steps without a closure. "
        "Give its other arguments as optimizer.options.NAME."
    )


@cache
def _couples_parameters(optimizer_class: OptimizerClass, settings: "OptimizerSettings") -> bool:
    """Whether a parameter moves differently when it is alone. An estimate of a global rate needs some steps."""
    findings = _try_out(optimizer_class, settings)
    names = _TRIAL_MATRICES if findings.matrices_only else _TRIAL_SHAPES
    together, _ = _train_briefly(optimizer_class, settings, names, findings.device, steps=12)
    try:
        alone = [_train_briefly(optimizer_class, settings, [name], findings.device, steps=12)[0] for name in names]
    except Exception:  # it needs parameters of several kinds
        return True
    return not all(_agree(weights, together) for weights in alone)
