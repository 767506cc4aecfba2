"""The peers' names, the user's choice among them, and what must be installed."""

from collections.abc import Sequence
from importlib.util import find_spec

from stoker.errors import StokerError

STOKER = "stoker"
COMPILE, TRANSFORMERS, LIGER = "torch.compile", "transformers", "Liger"
CUBLAS, CUDNN, FLASH, FLEX = "cuBLAS", "cuDNN", "FlashAttention-2", "FlexAttention"
FLA = "flash-linear-attention"
PEFT = "peft"  # it joins each of the peers in a step with a LoRA
EVERYWHERE = (COMPILE, TRANSFORMERS, LIGER)

# Liger's ops are imported through its package for transformers.
_PACKAGES = {FLA: ["fla"], PEFT: ["peft"], TRANSFORMERS: ["transformers"], LIGER: ["liger_kernel", "transformers"]}
_NAMES_ON_PYPI = {"fla": "fla-core", "liger_kernel": "liger-kernel"}


def not_installed(peer: str) -> str | None:
    """Says what to install for this peer, or returns None if nothing is missing."""
    absent = [_NAMES_ON_PYPI.get(package, package) for package in _PACKAGES.get(peer, []) if not find_spec(package)]
    return f"not installed (pip install {' '.join(absent)})" if absent else None


def choose(asked: Sequence[str] | None, offered: Sequence[str]) -> list[str]:
    """Returns all the peers that are offered, unless some are asked for by name. Those must be installed."""
    if asked is None:
        return list(offered)
    known = {peer.lower(): peer for peer in offered}
    for name in asked:
        if name.lower() not in known:
            raise StokerError(f"This benchmark has no peer '{name}'. Choose from: {', '.join(known)}.")
        reason = not_installed(known[name.lower()])
        if reason:
            raise StokerError(f"The peer {name} is {reason}.")
    return list(dict.fromkeys(known[name.lower()] for name in asked))
