"""Accelerators, by their makers' data sheets. docs/reference/compatibility.md has the sources."""

import difflib
import re
from dataclasses import dataclass, replace

from stoker.errors import StokerError

GIB = 2**30


@dataclass(frozen=True)
class Card:
    flops: float  # each second: dense bf16 with fp32 accumulation
    memory: int  # the bytes that a program can have
    bandwidth: float = 0.0  # of that memory, in bytes each second; 0: unknown, and `flops` is what training sustains
    link: float = 25e9  # bytes each second and each way, to the other cards of its node
    network: float = 12.5e9  # and to those of other nodes
    watts: float = 0.0
    price: float = 0.0  # a rough rent, in dollars an hour
    fp8: bool = False
    name: str = ""
    node: int = 8  # the cards that share the fast links
    sustained: float = 0.68  # the share of `flops` that large matmuls keep up, as on the H100
    pace: float = 1.0  # a measured step's time over the predicted one


def _card(
    name: str,
    tflops: float,
    gib: int,
    bandwidth: float,
    link: float,
    network: float,
    watts: float,
    price: float,
    fp8: bool = True,
    node: int = Card.node,
    sustained: float = Card.sustained,
) -> Card:
    """From the units of a data sheet, in which the three rates are GB/s."""
    rates = (1e9 * bandwidth, 1e9 * link, 1e9 * network)
    return Card(1e12 * tflops, gib * GIB, *rates, watts, price, fp8, name, node, sustained)


_A100 = 0.756  # its sustained share, fitted to Megatron-LM's runs: benchmarks/measure_published.py
# TFLOP/s, GiB, then GB/s of the memory, the link and the network, then watts and dollars.
CARDS = {
    "b200": _card("NVIDIA B200", 2250, 178, 7700, 900, 50, 1000, 5.5),
    "h200-nvl": _card("NVIDIA H200 NVL", 835, 139, 4800, 64, 25, 600, 3.0),
    "h200": _card("NVIDIA H200", 989, 139, 4800, 450, 50, 700, 3.5),
    "h100-nvl": _card("NVIDIA H100 NVL", 835, 93, 3900, 64, 25, 400, 2.4),
    "h100-pcie": _card("NVIDIA H100 PCIe", 756, 79, 2000, 64, 25, 350, 2.1),
    "h100": _card("NVIDIA H100", 989, 79, 3350, 450, 50, 700, 2.5),
    "a100-pcie-40gb": _card("NVIDIA A100 PCIe 40GB", 312, 39, 1555, 32, 25, 250, 1.0, fp8=False),
    "a100-pcie": _card("NVIDIA A100 PCIe 80GB", 312, 79, 1935, 32, 25, 300, 1.4, fp8=False),
    "a100-40gb": _card("NVIDIA A100 40GB", 312, 39, 1555, 300, 25, 400, 1.2, fp8=False, sustained=_A100),
    "a100": _card("NVIDIA A100 80GB", 312, 79, 2039, 300, 25, 400, 1.6, fp8=False, sustained=_A100),
    "l40s": _card("NVIDIA L40S", 362, 44, 864, 32, 6, 350, 1.0),
    "l4": _card("NVIDIA L4", 121, 22, 300, 32, 1.5, 72, 0.5, sustained=0.5),
    "rtx-5090": _card("NVIDIA RTX 5090", 209.5, 31, 1792, 32, 0.3, 575, 0.8, sustained=0.95),
    "rtx-4090": _card("NVIDIA RTX 4090", 165, 23, 1008, 16, 0.3, 450, 0.5, sustained=0.95),
    "rtx-3090": _card("NVIDIA RTX 3090", 71, 23, 936, 16, 0.3, 350, 0.3, fp8=False, sustained=0.95),
    "mi355x": _card("AMD MI355X", 2517, 287, 8000, 538, 50, 1400, 5.0, sustained=0.5),
    "mi325x": _card("AMD MI325X", 1307, 255, 6000, 448, 50, 1000, 2.7, sustained=0.5),
    "mi300x": _card("AMD MI300X", 1307, 191, 5300, 448, 50, 750, 2.2, sustained=0.5),
    "tpu-v6e": _card("Google TPU v6e", 918, 31, 1640, 200, 12, 380, 2.7, fp8=False, node=256),
    "tpu-v5p": _card("Google TPU v5p", 459, 95, 2765, 300, 6, 540, 4.2, fp8=False, node=8960),
    "tpu-v5e": _card("Google TPU v5e", 197, 15, 819, 100, 3, 225, 1.2, fp8=False, node=256),
    "tpu-v4": _card("Google TPU v4", 275, 31, 1200, 150, 6, 340, 3.2, fp8=False, node=4096),
}


# Words of a name that do not make it another card. Any other word does, as in RTX 3090 Ti and GRID A100-4C.
_PLAIN_WORD = re.compile(r"nvidia|geforce|tesla|amd|instinct|google|graphics|gpu|oam|sxm\d?|hbm\d?e?")
_MIG_PROFILE = re.compile(r"\bmig[ -](?:(\d)c\.)?([1-7])g\.(\d+)gb\S*", re.IGNORECASE)
_MIG_SLICES = 7
_PCIE_LINK = 64e9  # no card on PCIe alone has a faster one


def _words(name: str) -> set[str]:
    name = re.sub(r"rtx|tpu", " ", name.lower())
    name = re.sub(r"\b(\d\d\b|\d{2,3}(?= ?g))(?: ?gi?b?\b)?", r"\1gb ", name)  # the memory
    return set(re.findall(r"[a-z]+\d*[a-z]*|\d+[a-z]*", name))


def has_memory(card: Card, memory: float) -> bool:
    """Whether that many bytes are this card's. The size on the box is somewhat more than a program can have."""
    return 0.9 * card.memory <= memory <= 1.12 * card.memory


def _describes(word: str, card: Card) -> bool:
    if size := re.fullmatch(r"(\d+)gb", word):
        return has_memory(card, int(size[1]) * GIB)
    return bool(_PLAIN_WORD.fullmatch(word)) or (word == "pcie" and card.link <= _PCIE_LINK)


def listed(name: str) -> Card | None:
    """The card that a name such as 'NVIDIA H100 80GB HBM3' means. None for a variant whose figures are not here."""
    words = _words(_MIG_PROFILE.sub(" ", name))
    for key, card in CARDS.items():
        if _words(key) <= words and all(_describes(word, card) for word in words - _words(key)):
            profile = _MIG_PROFILE.search(name)
            return _mig_slice(card, profile) if profile else card
    return None


def _mig_slice(card: Card, profile: re.Match[str]) -> Card:
    """A slice has sevenths of the arithmetic, the bandwidth of its share of the memory, and no fast links."""
    compute, memory = int(profile[1] or profile[2]) / _MIG_SLICES, min(1.0, int(profile[3]) * GIB / card.memory)
    return replace(
        card,
        name=f"{card.name} {profile[0]}",
        flops=compute * card.flops,
        memory=int(0.95 * memory * card.memory),
        bandwidth=memory * card.bandwidth,
        link=card.network,
        watts=compute * card.watts,
        price=compute * card.price,
    )


def card_named(name: str) -> Card:
    if card := listed(name):
        return card
    nearest = difflib.get_close_matches(name.lower(), CARDS, n=1, cutoff=0)[0]
    raise StokerError(
        f"Unknown --gpu '{name}'. Did you mean {nearest}? Choose from {', '.join(CARDS)}; "
        "or give local, which measures this machine's device."
    )
