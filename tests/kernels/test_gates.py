"""The kernels of the short convolution, the gates, value embeddings and embedding skips."""

import pytest
import torch

from kernel_checks import compare, dtypes, large, make
from stoker import kernels
from support import DEVICE, assert_near, exhaustive


def documents(batch, length):
    return torch.rand(batch, length, device=DEVICE) < 0.2


def test_the_convolutions_reference_is_the_definition():
    x, taps, weight = (make(shape, torch.float64) for shape in [(2, 11, 5), (3, 5), (4, 5)])
    opens = documents(2, 11)
    starts, expected = kernels.visible_from(opens), x.clone()
    for row, token, distance in torch.cartesian_prod(*map(torch.arange, (2, 11, 3))).tolist():
        if token - distance >= starts[row, token]:
            expected[row, token] += taps[-1 - distance] * x[row, token - distance]
    with kernels.use("reference"):
        y, gates = kernels.convolve_and_gate(x, taps, weight, opens_document=opens)
    assert_near(y, expected, 1e-12)
    assert_near(gates, 2 / (1 + (-x @ weight.T).exp()), 1e-12)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(
    ("shape", "taps", "gates", "packed", "layout"),
    [
        ((3, 19, 136), 4, 6, True, "dense"),
        ((2, 5, 20), 8, 0, False, "transposed"),
        ((1, 3, 40), 0, 33, False, "sliced"),
        exhaustive((5, 1, 8), 2, 1, True, "expanded"),
        large((24, 1024, 384), 4, 6, True, "dense"),
        large((3, 1021, 384), 4, 3, False, "dense"),
    ],
)
def test_convolve_and_gate(dtype, shape, taps, gates, packed, layout):
    width, opens = shape[2], documents(*shape[:2]) if packed else None
    weights = [make((rows, width), dtype, layout) * width**-0.5 if rows else None for rows in (taps, gates)]

    def op(*inputs):
        return kernels.convolve_and_gate(*inputs, opens_document=opens)[: 2 if gates else 1]

    compare(op, [make(shape, dtype, layout), *weights], dtype, layout)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(
    ("shape", "kv_heads", "vocabulary", "layout"),
    [
        ((2, 37, 10, 12), 3, 5, "dense"),
        exhaustive((2, 3, 3, 8), 1, 9, "transposed"),
        large((24, 1024, 9, 128), 3, 32768, "dense"),
    ],
)
def test_add_value_embeddings(dtype, shape, kv_heads, vocabulary, layout):
    tokens = (torch.rand(shape[:2], device=DEVICE) ** 3 * vocabulary).long()
    table, gates = make((vocabulary, kv_heads * shape[3]), dtype, layout), make((*shape[:2], 2 * kv_heads), dtype)

    def op(qkv, table, gates):
        return kernels.add_value_embeddings(qkv.clone(), tokens, table, gates[..., kv_heads:])

    compare(op, [make(shape, dtype, layout), table, gates], dtype, layout)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(("shape", "kv_heads"), [((2, 70, 4, 16), 1), large((2, 1021, 9, 128), 3)])
def test_gated_attention(dtype, shape, kv_heads):
    """One head is all but shut."""
    heads = shape[2] - 2 * kv_heads
    logits = make((*shape[:2], heads + 1), torch.float32)
    logits[:, ::3, 0] = -30
    seeds = torch.randint(2**31, shape[:2], dtype=torch.int32, device=DEVICE)
    options = {"starts": kernels.visible_from(documents(*shape[:2])), "dropout": 0.2, "keys": seeds}

    def op(qkv, logits):
        return kernels.attend(qkv, kv_heads, gates=(2 * logits.sigmoid())[..., :heads], **options)

    compare(op, [make(shape, dtype), logits], dtype)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(("shape", "layout"), [((3, 21, 300), "sliced"), large((8, 1021, 384), "dense")])
def test_add_scaled(dtype, shape, layout):
    compare(kernels.add_scaled, [make(each, dtype, layout) for each in (shape, shape, shape[-1:])], dtype, layout)
