"""The sizes that a spec may have and the Triton kernels do not take."""

import torch

from stoker.errors import StokerError
from stoker.kernels.backend import Backend, use, wants_triton
from stoker.model.spec import ModelSpec


def require_kernels(spec: ModelSpec, backend: Backend, device: torch.device) -> None:
    """Refuse up front what would fail in the first step, or only in a run's first sample."""
    with use(backend):
        if not wants_triton(device):
            return
    from stoker.kernels.gpu import attention, common, linear_attention, paged

    head, rope, group = spec.head_size, spec.latent.rope_size, spec.ssm.expand * spec.width // spec.ssm.groups
    for mixer, name, size, most in (
        ("attention", "head_size", head, attention.MAX_HEAD_SIZE),
        ("latent", "head_size + model.latent.rope_size", head + rope, attention.MAX_HEAD_SIZE),
        ("latent", "latent.kv_rank + model.latent.rope_size", spec.latent.kv_rank + rope, paged.MAX_SHARED_SIZE),
        ("linear", "head_size", head, linear_attention.MAX_SIZE),
        ("mamba2", "head_size", head, linear_attention.MAX_SIZE),
        ("mamba2", "ssm.expand × model.width / model.ssm.groups", group, common.MAX_WIDTH),
    ):
        if mixer in spec.mixers and size > most:
            raise StokerError(
                f"model.{name} is {size:,}, and Stoker's kernels for {mixer} take at most {most:,}. "
                "Lower it, or pass --kernels reference."
            )
