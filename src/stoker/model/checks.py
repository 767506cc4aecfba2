"""What is checked of a model's layers before it trains or generates: the kernels' limits, and a plug-in's contract."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stoker import kernels
from stoker.errors import StokerError, guarded
from stoker.kernels.backend import Backend, wants_triton
from stoker.messages import log
from stoker.model.context import LayerContext
from stoker.model.layers.rope import Rope
from stoker.model.plugins import build_seeded
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import Sublayer, declaration
from stoker.model.view import FullSequenceView, PagedView, SequenceView

_LENGTH = 5  # of each of a trial's sequences


def check_layers(spec: ModelSpec, backend: Backend, device: torch.device) -> None:
    """Refuse up front what would fail in the first step, or only in a run's first sample, or give wrong results."""
    for kind, layer in _plugins(spec):
        _check_contract(kind, layer, device)
    with kernels.use(backend):
        if not wants_triton(device):
            return
    for layer in spec.distinct_layers:
        for name, sublayer in zip((layer.mixer, layer.feed_forward), layer.sublayers, strict=False):
            for setting, size, most in sublayer.kernel_limits():
                if size > most:
                    raise StokerError(
                        f"{setting} is {size:,}, and Stoker's kernels for {name} take at most {most:,}. "
                        "Lower it, or pass --kernels reference."
                    )


def can_capture(spec: ModelSpec, device: torch.device, generating: bool = False) -> bool:
    """Whether a CUDA graph can hold the model's training step, or its decoding step. A note says why it cannot.

    A graph replays kernels and no Python, so it cannot hold a plug-in that reads a value back from the GPU.
    """
    for kind, layer in _plugins(spec):
        with _trial(kind, layer, device) as trial:
            if trial.waits_for_gpu(generating):
                work = "Generation" if generating else "Training"
                log.info("%s waits for the GPU. %s runs without CUDA graphs, which is slower.", trial.title, work)
                return False
    return True


def _plugins(spec: ModelSpec) -> list[tuple[Any, LayerSpec]]:
    return [(kind, layer) for layer in spec.unverified for kind in layer.kinds if not kind.verified]


class _Trial:
    """One sublayer with noisy weights, and two short sequences to run it on."""

    def __init__(self, kind: type[Sublayer], spec: LayerSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.title: str = vars(kind)["_title"]
        generator = torch.Generator().manual_seed(0)
        self.module = build_seeded(kind, spec, seed=0)
        for weight in self.module.parameters():
            info = declaration(weight).info
            start = weight.detach() if info.module_init else float(info.role == "gain")
            spread = 0.5 * info.shape[1] ** -0.5 if info.role == "matrix" else 0.05  # zeros would hide a mistake
            weight.data = start + spread * torch.randn(info.shape, generator=generator, device="cpu")
        self.module.to(device)
        self.length = min(_LENGTH, spec.context // 2)
        self.x = torch.randn(2, self.length, spec.width, generator=generator, device="cpu").to(device)
        self.positions = torch.arange(self.length, dtype=torch.int32, device=device)

    def _run(self, x: Tensor, view: SequenceView, positions: Tensor) -> Tensor:
        spec, size = self.spec, self.module.rope_size
        rope = Rope(size, spec.rope_base, spec.rope_scaling, spec.rotary).at(positions) if size else None
        dropout_seeds = positions.expand(x.shape[:2]).contiguous() if spec.dropout or spec.attention_dropout else None
        context = LayerContext(view, positions, rope, dropout_seeds, state_shapes=self.module.state_shapes)
        return guarded(self.title, self.module, x, context)

    def as_rows(self) -> Tensor:
        return self._run(self.x, FullSequenceView.of(self.x[..., 0], self.spec.window, None), self.positions)

    def as_packed_documents(self) -> Tensor:
        x, positions = self.x.view(1, -1, self.spec.width), self.positions.repeat(2)
        view = FullSequenceView.of(x[..., 0], self.spec.window, (positions == 0)[None])
        return self._run(x, view, positions).view_as(self.x)

    def token_by_token(self) -> Tensor:
        """As the engine decodes: each step is one row, which has a token of each sequence."""
        module, device, outputs = self.module, self.device, []
        cache = torch.empty(2 * self.length, *(module.cache_shape or (0, 0)), device=device)
        states = {name: torch.empty(2, *shape, device=device) for name, shape in module.state_shapes.items()}
        slots = torch.arange(2, dtype=torch.int32, device=device)
        for x, position in zip(self.x.unbind(1), self.positions, strict=True):
            pages = kernels.Pages(slots[:, None], slots, position.repeat(2), self.length, window=self.spec.window)
            carried = {name: kernels.Carried(state, kernels.Stretches(pages)) for name, state in states.items()}
            outputs.append(self._run(x[None], PagedView(cache, pages, None, carried), pages.positions)[0])
        return torch.stack(outputs, 1)

    def waits_for_gpu(self, generating: bool) -> bool:
        def train() -> None:
            self.as_packed_documents().sum().backward()

        self.x.requires_grad_()
        self.module.train(not generating)
        # Stoker's references of the engine's kernels do wait, and they never run in a graph.
        with kernels.use("auto" if generating else "reference"), torch.set_grad_enabled(not generating):
            return _synchronizes(self.token_by_token if generating else train)


@contextmanager
def _trial(kind: type[Sublayer], spec: LayerSpec, device: torch.device) -> Iterator[_Trial]:
    with torch.inference_mode(False), torch.enable_grad(), kernels.use("reference"):
        yield _Trial(kind, spec, device)


def _synchronizes(work: Callable[[], object]) -> bool:
    work()  # the first call may wait while libraries set themselves up
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)


@cache
def _check_contract(kind: Any, spec: LayerSpec, device: torch.device) -> None:
    with _trial(kind, spec, device) as trial:
        module, title = trial.module, trial.title
        constants = [buffer.clone() for buffer in module.buffers()]
        trial.x.requires_grad_()
        output = trial.as_rows()
        if not output.isfinite().all():
            raise StokerError(f"{title} gives NaN or infinity on random inputs, with weights near its initial ones.")
        if not (_agree(trial.as_rows(), output) and all(map(torch.equal, constants, module.buffers()))):
            raise StokerError(
                f"{title} draws random numbers or changes itself as it runs, so a run could be neither resumed nor "
                "recomputed exactly. Leave out nn.Dropout, since model.dropout acts on its output, and keep any state "
                "in state_shapes."
            )
        guarded(title, output.square().sum().backward)
        if unused := [name for name, weight in module.named_parameters() if weight.grad is None]:
            raise StokerError(f"{title} has the parameter '{unused[0]}', which gets no gradient. Use it, or remove it.")

        module.eval()
        with torch.no_grad():
            whole = trial.as_rows()
            if not (_agree(trial.token_by_token(), whole) and _agree(trial.as_packed_documents(), whole)):
                raise StokerError(
                    f"{title} gives other outputs for a whole sequence than token by token. An output may depend only "
                    "on its own token and earlier ones. Only a mixer's forward(self, x) may read those from x. Any "
                    "other must go through context.recur, context.over_sequence or context.view."
                )


def _agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-2 if actual.is_cuda else 1e-3  # cuDNN's convolutions run in TF32
    return bool((actual - expected).norm() <= tolerance * expected.norm())
