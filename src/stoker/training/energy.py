"""The energy that a GPU has used, from the counter in NVIDIA's driver."""

import ctypes
import math
from contextlib import suppress

import torch


class EnergyMeter:
    """NVML is part of the driver, so nothing has to be installed. GPUs before Volta have no counter."""

    def __init__(self, device: torch.device) -> None:
        self._nvml: ctypes.CDLL | None = None
        self._handle = ctypes.c_void_p()
        if device.type == "cuda":
            # By UUID, because CUDA and NVML number the devices differently.
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
            with suppress(OSError, AttributeError):
                nvml = ctypes.CDLL("libnvidia-ml.so.1")
                if not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(self._handle))):
                    self._nvml = nvml
        self._last = self._total()

    def joules(self) -> float:
        """Since the last call, or since the meter was made. NaN if it cannot be read."""
        before, self._last = self._last, self._total()
        return self._last - before if self._last >= before else math.nan

    def _total(self) -> float:
        millijoules = ctypes.c_ulonglong()
        read = getattr(self._nvml, "nvmlDeviceGetTotalEnergyConsumption", None)
        return math.nan if read is None or read(self._handle, ctypes.byref(millijoules)) else millijoules.value / 1000
