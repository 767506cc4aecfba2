"""`stoker doctor`: what is installed, which kernels will run, and why not."""

import platform
from dataclasses import dataclass
from importlib import metadata

import torch

from stoker import hardware, kernels
from stoker.kernels.backend import triton_obstacle

_PACKAGES = ("torch", "triton", "tokenizers", "numba", "safetensors", "numpy", "transformers")
_KERNELS = {
    "residual + dropout + norm": "Triton",
    "activations": "Triton",
    "rotary positions": "Triton",
    "embedding": "Triton",
    "head + loss": "Triton",
    "clip + update": "Triton",
    "attention": "Triton or cuDNN, by shape",
    "matmul": "cuBLAS or Triton",
    "paged attention": "Triton",
    "sampling": "Triton",
}


@dataclass(frozen=True)
class Diagnosis:
    python: str
    packages: dict[str, str | None]  # None: not installed
    device: str
    memory_gib: float
    precision: str
    kernels: dict[str, str]  # what runs each part of a step
    cuda_graph: bool
    notes: list[str]


def doctor() -> Diagnosis:
    """Describe what `train` would use here. On a GPU this compiles and runs one kernel to make sure."""
    device = hardware.pick_device()
    obstacle = triton_obstacle(device) or _try_a_kernel(device)
    notes = []
    if device.type == "cpu":
        why = "no NVIDIA GPU or driver was found" if torch.version.cuda else "this PyTorch was built without CUDA"
        notes.append(f"Training runs on the CPU: {why}.")
    if obstacle:
        remedy = " Until then, commands need --kernels reference." if hardware.is_nvidia(device) else ""
        notes.append(f"Stoker's Triton kernels will not run: {obstacle}.{remedy}")
    fused = device.type == "cuda" and not obstacle
    return Diagnosis(
        python=platform.python_version(),
        packages={name: _version(name) for name in _PACKAGES},
        device=hardware.describe(device),
        memory_gib=round(hardware.memory_bytes(device) / 2**30, 1),
        precision=hardware.precision_of(hardware.pick_dtype("auto", device)),
        kernels=dict(_KERNELS) if fused else dict.fromkeys(_KERNELS, "PyTorch"),
        cuda_graph=fused,
        notes=notes,
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _try_a_kernel(device: torch.device) -> str | None:
    """Compile and run one kernel. Returns what went wrong, if anything did."""
    x = torch.linspace(-2, 2, 256, device=device)[None]
    try:
        with kernels.use("own"):
            right = torch.allclose(kernels.activate(x, "relu2"), x.relu().square())
    except Exception as error:  # whatever the compiler or the driver raises is the diagnosis
        return f"a trial kernel failed with {type(error).__name__}: {error}"
    return None if right else "a trial kernel gave a wrong result"
