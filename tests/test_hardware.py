"""Cards by the names that their drivers give."""

from types import SimpleNamespace

import pytest
import torch

from stoker import StokerError, hardware
from stoker.hardware.cards import CARDS, GIB, listed
from stoker.kernels import backend

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL 94GB", "h100-nvl"),
        ("NVIDIA H200 SXM 141GB", "h200"),
        ("NVIDIA B200 192GB", "b200"),
        ("NVIDIA L40S PCIe 48GB", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 4090 D", None),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA A100-SXM-64GB", None),
        ("GRID A100-4C", None),
        ("NVIDIA L4-6Q", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA H200 PCIe", None),
    ],
)
def test_a_variant_is_not_taken_for_another(name, key):
    assert listed(name) is CARDS.get(key)


@pytest.mark.parametrize(
    ("name", "key", "sevenths", "gib"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "a100-40gb", 1, 5),
        ("NVIDIA A100 80GB PCIe MIG 3g.40gb", "a100-pcie", 3, 40),
        ("NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", "h100", 1, 40),
        ("NVIDIA H200 MIG 2g.35gb", "h200", 2, 35),
    ],
)
def test_a_mig_slice_has_its_share(name, key, sevenths, gib):
    part, whole = listed(name), CARDS[key]
    assert part.flops == pytest.approx(whole.flops * sevenths / 7)
    assert 0.9 * gib < part.memory / GIB < gib and part.bandwidth < 0.51 * whole.bandwidth


def pretend(monkeypatch, name, gib, capability, hip=None):
    properties = SimpleNamespace(total_memory=int(gib * GIB), multi_processor_count=14)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)


def test_a_slice_under_the_name_of_the_whole_card_is_told_by_its_memory(monkeypatch):
    pretend(monkeypatch, "NVIDIA H100 80GB HBM3", 79.1, (9, 0))
    assert hardware.nominal_card(CUDA, torch.bfloat16).flops == CARDS["h100"].flops
    assert hardware.has_fp8(CUDA) and backend.wants_triton(CUDA)
    pretend(monkeypatch, "NVIDIA H100 80GB HBM3", 9.75, (9, 0))
    assert hardware.nominal_card(CUDA, torch.bfloat16).flops < CARDS["h100"].flops / 7


def test_an_amd_card_does_not_pass_as_hopper(monkeypatch):
    pretend(monkeypatch, "AMD Instinct MI300X", 192, (9, 4), hip="6.4")
    assert hardware.pick_dtype("auto", CUDA) == torch.bfloat16
    assert not backend.wants_triton(CUDA)
    assert "AMD" in backend.triton_obstacle.__wrapped__(CUDA)
    with pytest.raises(StokerError, match="FP8"):
        hardware.pick_dtype("fp8", CUDA)
