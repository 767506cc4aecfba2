"""Frozen layers and attention after a prefix, against their definitions in float64."""

import pytest
import torch
import torch.nn.functional as F

from kernel_checks import compare, dtypes, large, make
from stoker import kernels
from stoker.kernels.activation import activate_reference
from stoker.kernels.lora import expand, expand_reference, frozen_linear_reference
from stoker.kernels.packed import Frozen
from stoker.quant import NF4
from support import DEVICE, DTYPES, TOLERANCE, assert_near

pytestmark = pytest.mark.triton


def frozen(outputs, inputs, spans, rank, dtype, packed):
    weight, layout = make((outputs, inputs), dtype) * inputs**-0.5, NF4.layout(inputs) if packed else None
    a = make((len(spans) * rank, inputs), dtype) * inputs**-0.5 if spans else None
    b = make((sum(stop - start for start, stop in spans), rank), dtype) * rank**-0.5 if spans else None
    return Frozen(NF4.pack(weight) if packed else weight, a, b, spans, 0.7, layout)


def against_float64(op, definition, x, weights, backend):
    results, upstream = [], None
    for function, cast in ((op, torch.Tensor.clone), (definition, torch.Tensor.double)):
        leaves = [cast(x).requires_grad_()]
        mine = [w._replace(a=cast(w.a), b=cast(w.b)) if w.spans else w for w in weights]
        leaves += [factor.requires_grad_() for w in mine if w.spans for factor in (w.a, w.b)]
        with kernels.use(backend):
            y = function(leaves[0], *mine)
            upstream = make(y.shape, y.dtype) if upstream is None else upstream
            results.append([y, *torch.autograd.grad(y, leaves, cast(upstream))])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        assert_near(actual, expected, TOLERANCE[x.dtype], f"result {index}")


@dtypes
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("outputs", "inputs", "spans", "rank"),
    [(70, 131, ((0, 30), (50, 70)), 3), (20, 64, ((4, 12),), 40), large(6144, 4096, ((0, 4096), (5120, 6144)), 16)],
)
def test_the_expanded_weight_is_rounded_once(outputs, inputs, spans, rank, packed, dtype):
    weight = frozen(outputs, inputs, spans, rank, dtype, packed)
    with kernels.use("own"):
        ours, plain = expand(weight, dtype), expand(Frozen(weight.values, layout=weight.layout), dtype)
    assert_near(ours, expand_reference(weight, torch.float64), max(1e-6, torch.finfo(dtype).eps / 3))
    between = slice(spans[0][1], spans[1][0] if spans[1:] else outputs)  # such as K, between Q and V
    assert torch.equal(ours[between], plain[between])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(("backend", "packed"), [("own", False), ("own", True), ("auto", False), ("auto", True)])
@pytest.mark.parametrize(("rows", "width"), [(19, 24), large(4096, 2048)])
def test_a_frozen_layer(rows, width, backend, packed, dtype):
    weight = frozen(3 * width, width, ((0, width), (2 * width, 3 * width)), 8, dtype, packed)
    x, bias = make((2, rows, width), dtype, "sliced"), make((3 * width,), dtype)
    definition = lambda x, weight: frozen_linear_reference(x, weight, bias.double())  # noqa: E731
    against_float64(lambda x, weight: kernels.frozen_linear(x, weight, bias), definition, x, [weight], backend)
    with kernels.use(backend), torch.no_grad():  # a few rows take the update on the activations
        decoded = kernels.frozen_linear(x[:, :2], weight, bias)
    exact = F.linear(x[:, :2].double(), expand_reference(weight, torch.float64), bias.double())
    assert_near(decoded, exact, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    ("kind", "rows", "width", "hidden", "packed", "backend"),
    [
        ("swiglu", 33, 24, 40, False, "own"),
        ("gelu", 33, 24, 40, True, "own"),
        large("swiglu", 4096, 2048, 8192, False, "auto"),
        large("swiglu", 1024, 576, 1536, True, "auto"),
    ],
)
def test_a_frozen_feed_forward(kind, rows, width, hidden, packed, backend, dtype):
    gated = kind == "swiglu"
    up = frozen(hidden * (1 + gated), width, ((0, hidden), (hidden, 2 * hidden)) * gated, 16, dtype, packed)
    down, bias = frozen(width, hidden, ((0, width),), 16, dtype, packed), make((up.shape[0],), dtype)

    def definition(x, up, down):
        return frozen_linear_reference(activate_reference(frozen_linear_reference(x, up, bias.double()), kind), down)

    op = lambda x, up, down: kernels.frozen_feed_forward(x, up, bias, down, None, kind)  # noqa: E731
    against_float64(op, definition, make((rows, width), dtype), [up, down], backend)


def test_weights_that_do_not_fit_are_refused():
    weight, x = frozen(8, 4, ((0, 4),), 2, torch.float32, False), make((3, 4), torch.float32)
    for wrong, said in [
        (weight._replace(spans=((0, 5),)), "do not fit"),
        (weight._replace(spans=((6, 10),)), "within 8 rows"),
        (weight._replace(values=weight.values.T), "does not fit its input"),
        (weight._replace(values=weight.values.clone().requires_grad_()), "no gradient"),
    ]:
        with pytest.raises(ValueError, match=said):
            kernels.frozen_linear(x, wrong)


@pytest.mark.parametrize(
    ("length", "size", "documents", "dropout", "dtype"),
    [
        (21, 16, False, 0.0, torch.float32),
        (21, 16, True, 0.2, torch.float32),
        (21, 16, True, 0.0, torch.float16),
        large(1024, 64, True, 0.0, torch.bfloat16),
    ],
)
def test_attention_after_a_prefix(length, size, documents, dropout, dtype):
    opens, keys = torch.rand(2, length, device=DEVICE) < 0.2, torch.randint(99999, (2, length), device=DEVICE).int()
    options = {"starts": kernels.visible_from(opens) if documents else None, "dropout": dropout, "keys": keys}
    inputs = [make((5, 4, size), dtype, "transposed"), make((2, length, 8, size), dtype)]
    compare(lambda prefix, qkv: kernels.attend_after(prefix, qkv, 2, **options), inputs, dtype)


def test_each_document_sees_the_prefix_as_if_it_came_just_before():
    prefix, qkv = make((5, 4, 8), torch.float64), make((1, 12, 8, 8), torch.float64)
    starts = kernels.visible_from(torch.arange(12, device=DEVICE)[None] == 7)
    with kernels.use("reference"):
        together = kernels.attend_after(prefix, qkv, 2, starts=starts)
        for part in (slice(0, 7), slice(7, 12)):
            alone = kernels.attend(torch.cat([F.pad(prefix, (0, 0, 4, 0))[None], qkv[:, part]], 1), 2, offset=5)
            assert_near(together[:, part], alone, 1e-12)
