"""Dynamic loss scaling for fp16 (Micikevicius et al. 2018), kept on the device so that nothing waits."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 500


class LossScale:
    """The loss is multiplied by `scale`, so that small gradients do not round to zero.

    A step whose gradient overflows leaves the weights alone and halves the scale. A run of good steps doubles it.
    """

    def __init__(self, device: torch.device) -> None:
        self.state = torch.empty(3, device=device)
        self.scale, self._good, self.skipped = self.state
        self.reset()

    def reset(self) -> None:
        self.state.copy_(torch.tensor([_FIRST_SCALE, 0, 0]))

    def adjust(self, finite: Tensor) -> None:
        """This is arithmetic on a boolean tensor, because an `if` would wait for the device."""
        good = (self._good + 1) * finite
        grow = good >= _STEPS_TO_DOUBLE
        self.scale.mul_(torch.where(finite, 1.0 + grow, 0.5))
        self._good.copy_(good * ~grow)
        self.skipped.add_(~finite)
