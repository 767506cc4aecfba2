"""The energy that a GPU has used, from the counter in NVIDIA's driver."""

import math
from contextlib import suppress

import pynvml
import torch


class EnergyMeter:
    """GPUs before Volta have no counter, and those of other makers have no NVML."""

    def __init__(self, device: torch.device) -> None:
        self._handle = None
        if device.type == "cuda":
            # By UUID, because CUDA and NVML number the devices differently.
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._last = self._total()

    def joules(self) -> float:
        """Since the last call, or since the meter was made. NaN if it cannot be read."""
        before, self._last = self._last, self._total()
        return self._last - before if self._last >= before else math.nan

    def _total(self) -> float:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000  # from millijoules
        return math.nan
