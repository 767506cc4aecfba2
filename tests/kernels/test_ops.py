"""Each Triton kernel against its reference in float64: outputs and gradients, on awkward shapes."""

import pytest
import torch
import torch.nn.functional as F

from kernel_checks import LAYOUTS, compare, dtypes, large, make
from stoker import StokerError, kernels
from stoker.kernels.dropout import keep_mask
from support import DEVICE, DTYPES, GPU, assert_near, exhaustive

pytestmark = pytest.mark.triton


@dtypes
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(((3, 13, 77), layout) for layout in LAYOUTS),
        ((1, 5), "dense"),
        large((5, 1021, 384), "dense"),
        large((67, 4100), "sliced"),
    ],
)
@pytest.mark.parametrize(("center", "residual", "dropout"), [(True, True, 0.2), (False, True, 0), (False, False, 0.5)])
def test_add_norm(dtype, shape, layout, center, residual, dropout):
    keys = torch.randint(-(2**31), 2**31, shape[:-1], dtype=torch.int32, device=DEVICE)
    weight, bias = make((shape[-1], 2), dtype).T  # strided
    inputs = [
        make(shape, dtype, layout),
        make(shape, dtype, layout) if residual else None,
        weight,
        bias if center else None,
    ]
    compare(
        lambda *t: kernels.add_norm(*t, center=center, dropout=dropout, keys=keys, salt=3),
        inputs,
        dtype,
        layout,
    )


@pytest.mark.parametrize("used", [0, 1])
def test_add_norm_with_one_output_unused(used):
    inputs = [make((9, 40), torch.float32) for _ in range(2)]
    weight = make((40,), torch.float32)
    compare(lambda x, r: kernels.add_norm(x, r, weight.to(x.dtype))[used], inputs, torch.float32)


def test_layer_norm_of_rows_far_from_zero():
    x = make((4, 300), torch.float32) + 1000
    with kernels.use("own"):
        normed, _ = kernels.add_norm(x, None, torch.ones_like(x[0]), center=True)
    assert_near(normed, F.layer_norm(x.double(), (300,)), 1e-3)


def test_dropout_masks_are_unbiased_and_independent():
    keys = torch.arange(2000, dtype=torch.int32)  # neighbouring keys, as the model makes them
    first, second = (keep_mask(keys, salt, 512, 0.2).double() - 0.8 for salt in (0, 1))
    error = 4 / first.numel() ** 0.5
    assert abs(first.mean()) < 0.4 * error
    for a, b in [
        (first, second),
        (first[1:], second[:-1]),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
    ]:
        assert abs((a * b).mean()) < 0.16 * error
    assert first.mean(0).std() == pytest.approx(0.4 / 2000**0.5, rel=0.15)
    assert first.mean(1).std() == pytest.approx(0.4 / 512**0.5, rel=0.15)


@dtypes
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(((3, 7, 154), layout) for layout in LAYOUTS),
        ((1, 2), "dense"),
        large((1021, 3072), "dense"),
        large((67, 4102), "sliced"),
    ],
)
@pytest.mark.parametrize("kind", ["gelu", "swiglu", "relu2"])
def test_activate(dtype, shape, layout, kind):
    compare(lambda x: kernels.activate(x, kind), [make(shape, dtype, layout)], dtype, layout)


@pytest.mark.parametrize("kind", ["gelu", "swiglu", "relu2"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_activate_saturates_without_nan(kind):
    x = torch.tensor([[-300.0, -30, 0, 30, 300, 1] * 2], device=DEVICE)
    compare(lambda x: kernels.activate(x, kind), [x], torch.float32)


@dtypes
@pytest.mark.parametrize(
    ("shape", "kv_heads", "layout"),
    [
        *(((2, 11, 4, 22), 1, layout) for layout in LAYOUTS),
        ((1, 1, 1, 4), 0, "dense"),
        ((2, 37, 8, 16), 2, "dense"),
        ((1, 5, 32, 16), 8, "dense"),
        large((3, 1021, 24, 64), 8, "dense"),
    ],
)
@pytest.mark.parametrize(("norm", "angles_by_row"), [(False, False), (True, True)])
def test_rotate(dtype, shape, kv_heads, layout, norm, angles_by_row):
    angles = 100 * make((*shape[0 if angles_by_row else 1 : 2], shape[3] // 2), torch.float32)
    inputs = [make(shape, dtype, layout), make((2, shape[3]), dtype) if norm else None]
    compare(lambda x, gains: kernels.rotate(x, kv_heads, angles.cos(), angles.sin(), gains), inputs, dtype, layout)


def test_rotation_is_complex_multiplication():
    x, angles = make((2, 5, 3, 8), torch.float64), make((5, 4), torch.float64)
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles[:, None])
    with kernels.use("reference"):
        actual = kernels.rotate(x, 0, angles.cos(), angles.sin())
    assert_near(actual, torch.cat([turned.real, turned.imag], -1), 1e-12)


@dtypes
@pytest.mark.parametrize(
    ("shape", "vocab", "width", "layout"),
    [
        *(((3, 13), 17, 77, layout) for layout in LAYOUTS),
        ((700,), 5, 8, "dense"),
        ((1,), 1, 1, "dense"),
        large((9, 1021), 50257, 384, "dense"),
        large((9, 1021), 70001, 2056, "dense"),
    ],
)
def test_embed(dtype, shape, vocab, width, layout):
    tokens = (torch.rand(shape, device=DEVICE) ** 4 * vocab).long()  # a few of them frequent, as in text
    compare(lambda table: kernels.embed(tokens, table), [make((vocab, width), dtype, layout)], dtype, layout)


@dtypes
@pytest.mark.parametrize(
    ("shape", "layout"),
    [*(((3, 13, 77), layout) for layout in LAYOUTS), ((2, 40_001), "dense"), large((1021, 4096), "dense")],
)
def test_softmax(dtype, shape, layout):
    x = make(shape, dtype, layout)
    if layout == "dense":
        x *= 3
        x[..., : shape[-1] // 2] = -torch.inf
    compare(kernels.softmax, [x], dtype, layout)


def labels(shape, vocab):
    targets = torch.randint(vocab, (*shape, 2), device=DEVICE)[..., 0]  # strided
    targets[..., 1::3] = -100
    targets[..., 0] = vocab - 1
    return targets


@dtypes
@pytest.mark.parametrize(
    ("shape", "vocab", "layout"),
    [
        *(((3, 13, 21), 65, layout) for layout in LAYOUTS),
        ((1, 8), 3, "dense"),
        large((5, 16), 17001, "dense"),
        large((3, 1021, 96), 50257, "dense"),
    ],
)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_linear_cross_entropy(dtype, shape, vocab, layout, reduction):
    targets = labels(shape[:-1], vocab)
    inputs = [
        make(shape, dtype, layout),
        make((vocab, shape[-1]), dtype, layout if layout != "expanded" else "dense") * 0.1,
    ]
    compare(lambda x, w: kernels.linear_cross_entropy(x, w, targets, reduction), inputs, dtype, layout)


@pytest.mark.parametrize("reduction", ["sum", exhaustive("none")])
def test_a_vocabulary_of_several_tiles(reduction):
    test_linear_cross_entropy(torch.float32, (5, 16), 17001, "dense", reduction)


@pytest.mark.parametrize("dtype", [dtype if GPU or dtype == torch.float32 else exhaustive(dtype) for dtype in DTYPES])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_linear_cross_entropy_in_several_chunks(dtype, reduction, monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.cross_entropy.CHUNK_LOGITS", 128 * 1088)
    targets, inputs = labels((301,), 1025), [make((301, 21), dtype), make((1025, 21), dtype) * 0.1]
    compare(lambda x, w: kernels.linear_cross_entropy(x, w, targets, reduction), inputs, dtype)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != torch.float16], ids=str)
@pytest.mark.parametrize("size", [1.0, 3.0, 30.0], ids=["sure", "wrong", "overflowing"])
@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_linear_cross_entropy_of_extreme_logits(dtype, size):
    """Every other row is sure of its target, and the rest lose up to hundreds of nats."""
    weight, targets = make((1100, 40), dtype), labels((37,), 1100)
    x = make((37, 40), dtype) * size
    x[::2] = weight[targets[::2]]
    compare(lambda x, w: kernels.linear_cross_entropy(x, w, targets), [x, weight], dtype)


@pytest.mark.parametrize("vocab", [65, 1100])
def test_linear_cross_entropy_without_gradients_labels_or_a_trained_head(vocab):
    x, weight, targets = make((9, 8), torch.float32), make((vocab, 8), torch.float32), labels((9,), vocab)
    expected = F.cross_entropy(x.double() @ weight.double().T, targets, reduction="sum")
    with kernels.use("own"):
        with torch.no_grad():
            assert_near(kernels.linear_cross_entropy(x.requires_grad_(), weight, targets), expected, 1e-6)
        nothing = kernels.linear_cross_entropy(x, weight, torch.full_like(targets, -100))
        assert nothing == 0
        assert not torch.autograd.grad(nothing, x)[0].any()
        assert kernels.linear_cross_entropy(x, weight, torch.full_like(targets, vocab)).isnan()
    compare(lambda x: kernels.linear_cross_entropy(x, weight.to(x.dtype), targets), [x], torch.float32)


def test_ops_compile_without_a_graph_break():
    angles, targets = make((6, 8), torch.float32), labels((2, 6), 65)
    keys = torch.arange(12, dtype=torch.int32, device=DEVICE).view(2, 6)

    def network(table, gain, weight, head):
        x = kernels.embed(targets.abs() % 65, table)
        normed, stream = kernels.add_norm(x, x, gain, gain, center=True, dropout=0.1, keys=keys)
        qkv = kernels.linear(normed, torch.cat([weight] * 2), torch.cat([gain] * 2)).unflatten(-1, (4, 16))
        qkv = kernels.rotate(qkv, 1, angles.cos(), angles.sin(), gain.view(2, 16))
        rotary = kernels.Rotary(angles.cos(), angles.sin(), gain.view(2, 16))
        x = kernels.attend(qkv, 1, dropout=0.1, keys=keys) + kernels.attend(qkv, 1, rotary=rotary)
        x = x.flatten(2) + kernels.softmax(stream)
        x = kernels.activate(kernels.feed_forward(x, weight, gain, weight.T, None, "gelu"), "swiglu")
        return sum(kernels.linear_cross_entropy(x, head, targets, how).sum() for how in ("sum", "none"))

    inputs = [make(shape, torch.float32).div(4).requires_grad_() for shape in [(65, 32), (32,), (32, 32), (65, 16)]]
    with kernels.use("own"):
        compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
        for actual, expected in zip(
            *(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, network)), strict=True
        ):
            assert_near(actual, expected, 1e-6)


@pytest.mark.skipif(GPU, reason="is about machines without a GPU")
def test_own_kernels_never_fall_back():
    with kernels.use("own"), pytest.raises(StokerError, match="bf16"):
        kernels.activate(torch.ones(2, 2, dtype=torch.bfloat16), "gelu")
    with kernels.use("own"), pytest.raises(StokerError, match="need a CUDA GPU"):
        kernels.activate(torch.ones(2, 2, device="meta"), "gelu")
