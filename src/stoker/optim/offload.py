"""ZeRO-Offload (Ren et al. 2021): fp32 weights, gradients and moments in the host's memory, updated by the CPU."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from stoker import hardware
from stoker.kernels.overlap import SideStreams
from stoker.optim.layout import Rule
from stoker.optim.settings import OptimizerSettings

CHUNK = 2**26  # weights that go to the device while the CPU updates the next ones


class OffloadStream:
    """Carries gradients to the host during the backward pass, and weights back during the update."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, SideStreams(device, count=1)  # one, so that sums keep their order

    def add(self, into: Tensor, grad: Tensor, first: bool) -> None:
        """The device does the sum: it is the faster, and the CPU never has to wait for it."""

        def work(grad: Tensor) -> None:
            total = grad.float() if first else into.to(self._device, non_blocking=True, copy=True).add_(grad)
            into.copy_(total, non_blocking=True)

        self._stream.run(work, grad)

    def wait(self) -> None:
        self._stream.join()
        hardware.synchronize(self._device)

    def send(self, copy: Tensor, master: Tensor, locked: Tensor) -> None:
        """`locked` is page-locked room of the same size. Gradients that arrive in it later come after this."""
        copy.copy_(locked.view(copy.dtype)[: len(copy)].copy_(master), non_blocking=True)


def host_adamw(
    master: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    rate: Tensor,
    step: Tensor,
    scale: Tensor,
    rule: Rule,
    settings: OptimizerSettings,
) -> None:
    """`kernels.adamw_update` as one vectorised pass on every core. It overwrites `grad`."""
    if not scale.isnan():
        adamw(
            [master],
            [grad],
            [mean],
            [square],
            [],
            [step - 1],
            fused=True,
            grad_scale=1 / scale,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            eps=settings.eps,
            maximize=False,
            lr=float(rate) * rule.lr,
            weight_decay=rule.shrink / rule.lr,
        )
