"""The packed format, against QLoRA's table and a float64 transcription of docs/reference/formats.md."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.kernels.packed import normal_floats, unpack_reference
from stoker.quant import NF4

# Dettmers et al. 2023, appendix E.
PAPER = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
])  # fmt: skip


def unpacked(data, columns):
    return unpack_reference(data, NF4.layout(columns), torch.float64).numpy()


def read_as_documented(row, columns):
    """A row's weights, and each one's scale."""
    scales_at = -(-columns // 8) * 4
    peak_at = scales_at + -(-columns // 256) * 4
    (peak,), column = np.frombuffer(row[peak_at : peak_at + 4].tobytes(), "<f4"), np.arange(columns)
    scales = float(peak) * (row[scales_at + column // 64] / 255) ** 2
    return PAPER[(row[column // 2] >> 4 * (column % 2)) & 15] * scales, scales


def test_the_levels_are_the_papers():
    np.testing.assert_allclose(normal_floats(torch.device("cpu")), PAPER, atol=3e-7, rtol=0)


@given(st.integers(1, 4), st.integers(1, 300), st.integers(-20, 10), st.integers(0, 2**31))
def test_each_weight_gets_its_nearest_level(rows, columns, magnitude, seed):
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)) ** 3 * 2.0**magnitude
    data = NF4.pack(weight)
    assert data.dtype == torch.uint8 and data.shape[1] % 16 == 0
    for row, ours, true in zip(data.numpy(), unpacked(data, columns), weight.double().numpy(), strict=True):
        read, scales = read_as_documented(row, columns)
        np.testing.assert_allclose(ours, read, rtol=1e-5)
        least = np.abs(true[:, None] - PAPER * scales[:, None]).min(1)
        assert (np.abs(read - true) <= least + 1e-6 * scales).all()


@pytest.mark.parametrize(("columns", "outlier"), [(576, 1), (4096, 1), (4096, 300)])
def test_quantising_the_scales_adds_no_error_to_speak_of(columns, outlier):
    weight = torch.randn(64, columns)
    weight[:, 0] *= outlier
    groups = weight.double().numpy().reshape(64, -1, 64)
    largest = np.abs(groups).max(2, keepdims=True)  # the paper's scales, before their own quantisation
    single = PAPER[np.abs((groups / largest)[..., None] - PAPER).argmin(3)] * largest
    data = NF4.pack(weight)
    ours = unpacked(data, columns).reshape(groups.shape)
    assert np.linalg.norm((ours - groups)[:, 1:]) < 1.01 * np.linalg.norm((single - groups)[:, 1:])
    assert 8 * data.numel() / weight.numel() < (4.16 if columns == 4096 else 4.23)


def test_zeros_stay_zeros_and_rows_stand_alone(monkeypatch):
    weight = torch.randn(130, 7).T.bfloat16()
    weight[2], weight[4, :64] = 0, 0
    whole = NF4.pack(weight)
    assert (unpacked(whole, 130)[weight == 0] == 0).all()
    monkeypatch.setattr("stoker.quant.packing.SLAB", 300)
    assert torch.equal(NF4.pack(weight), whole) and torch.equal(NF4.pack(weight[3:5]), whole[3:5])


def test_a_weight_that_is_not_finite_stays_so():
    weight = torch.ones(2, 64)
    weight[0, 5], weight[1, 9] = torch.nan, torch.inf
    assert not np.isfinite(unpacked(NF4.pack(weight), 64)).all(1).any()
