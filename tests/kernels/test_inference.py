"""The ops that only inference uses."""

from dataclasses import replace

import pytest
import torch

from kernel_checks import LAYOUTS, dtypes, in_8_bits, large, make
from stoker import kernels
from stoker.kernels import onednn
from stoker.kernels.paged import store, tile_runs
from support import DEVICE, GPU, TOLERANCE, assert_near

backends = pytest.mark.parametrize("backend", ["reference", pytest.param("own", marks=pytest.mark.triton)])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attention_in_float64(qkv, kv_heads, window, start):
    q, k, v = qkv.double().split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    k, v = (each.repeat_interleave(q.shape[1] // kv_heads, 1) for each in (k, v))
    at = torch.arange(len(qkv), device=DEVICE)
    distance = at[start:, None] - at
    scores = torch.einsum("ihd,jhd->hij", q[start:], k) / q.shape[2] ** 0.5
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(qkv))), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(2), v)


def check_paged(backend, dtype, heads, kv_heads, size, block, window, spans, unused_blocks=0, narrow=False):
    """spans: each sequence's first new position and its length. What is not theirs in the cache is NaN."""
    most = -(-max(length for _, length in spans) // block)
    table = (unused_blocks + torch.randperm(len(spans) * most, device=DEVICE)).int().view(len(spans), most)
    cells = (unused_blocks + table.numel()) * block
    cache = torch.full((cells, 2 * kv_heads, size), torch.nan, dtype=dtype, device=DEVICE)
    scales = None
    if narrow:
        cache, scales = torch.zeros_like(cache, dtype=torch.int8), cache[..., 0].float().contiguous()
    whole, rows, expected = [make((length, heads + 2 * kv_heads, size), dtype) for _, length in spans], [], []
    for slot, (qkv, (start, length)) in enumerate(zip(whole, spans, strict=True)):
        at = torch.arange(start, device=DEVICE)
        store(cache, scales, table[slot, at // block].long() * block + at % block, qkv[:start, heads:])
        if narrow:
            qkv = torch.cat([qkv[:, :heads].double(), in_8_bits(qkv[:, heads:], torch.int8)], 1)
        rows += [(slot, position) for position in range(start, length)]
        expected.append(attention_in_float64(qkv, kv_heads, window, start))
    runs = tuple(length - start for start, length in spans if length - start > 1)
    new = torch.cat([qkv[start:] for qkv, (start, _) in zip(whole, spans, strict=True)])
    for told in {runs, ()}:  # a CUDA graph takes every row alone
        pages = kernels.Pages(table, *map(ints, zip(*rows, strict=True)), block, told, window)
        with kernels.use(backend):
            mixed = kernels.paged_attend(new, cache.clone(), pages, scales.clone() if narrow else None)
        assert_near(mixed, torch.cat(expected), TOLERANCE[dtype])
    if backend == "own":  # or all of them in tiles, with some empty ones
        from stoker.kernels.gpu.paged import tile_rows

        size = tile_rows(heads, 2 * kv_heads, size, dtype)
        tiles = {size: ints([*tile_runs(0, (length - start for start, length in spans), size), (0, 0)])}
        with kernels.use(backend):
            mixed = kernels.paged_attend(new, cache, replace(pages, runs=(len(new),), tiles=tiles), scales)
        assert_near(mixed, torch.cat(expected), TOLERANCE[dtype])


@backends
@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block", "window", "spans"),
    [
        (2, 1, 16, 16, 0, [(0, 1)]),
        (2, 1, 16, 16, 0, [(199, 200)]),
        (6, 2, 24, 5, 0, [(70, 71), (3, 4), (66, 69), (0, 5)]),
        (3, 1, 8, 4, 7, [(40, 41), (2, 3), (0, 25)]),
        (132, 2, 256, 4, 0, [(20, 21), (0, 2)]),  # too many heads for one program on a small card
        large(32, 8, 64, 16, 0, [*((n, n + 1) for n in range(0, 3000, 37)), (1000, 1700), (0, 513)]),
        large(32, 8, 64, 16, 0, [(4000, 4001)]),
        large(9, 3, 128, 32, 300, [(900, 901), (17, 18), (100, 800)]),
        large(4, 4, 256, 1, 0, [(300, 301), (0, 200)]),
        large(71, 1, 64, 16, 0, [(300, 301), (0, 100)]),
    ],
)
def test_paged_attention(backend, dtype, heads, kv_heads, size, block, window, spans):
    check_paged(backend, dtype, heads, kv_heads, size, block, window, spans)


@backends
@dtypes
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block", "window", "spans"),
    [
        (6, 3, 24, 5, 0, [(70, 71), (0, 3)]),
        large(32, 8, 128, 16, 300, [(2000, 2001), (17, 18), (100, 800)]),
        large(4, 4, 256, 1, 0, [(300, 301), (0, 200)]),
    ],
)
def test_an_8_bit_cache(backend, dtype, heads, kv_heads, size, block, window, spans):
    check_paged(backend, dtype, heads, kv_heads, size, block, window, spans, narrow=True)


@backends
@dtypes
@pytest.mark.parametrize(
    ("heads", "size", "length"), [(3, 20, 9), (8, 576, 2), large(12, 288, 500), large(128, 576, 200)]
)
def test_one_vector_can_be_every_heads_key_and_value(backend, dtype, heads, size, length):
    rows, at = make((length, heads + 1, size), dtype), ints(range(length))
    expected = attention_in_float64(torch.cat([2 * rows[:, :-1].double(), rows[:, -1:], rows[:, -1:]], 1), 1, 0, 0)
    for runs in [(), (length,)]:
        pages = kernels.Pages(at.flip(0)[None].contiguous(), 0 * at, at, 1, runs)
        with kernels.use(backend):
            mixed = kernels.paged_attend(rows, rows.new_empty(length, 1, size), pages, scale=2 * size**-0.5)
        assert_near(mixed, expected, TOLERANCE[dtype])


@pytest.mark.gpu
def test_a_cache_of_more_elements_than_an_int32_counts():
    check_paged("own", torch.bfloat16, 32, 8, 64, 16, 0, [(99, 100), (30, 90)], unused_blocks=2**17)


def draw(backend, logits, temperature, seeds=None, positions=None):
    rows = len(logits)
    seeds = torch.zeros(2, rows, dtype=torch.int32, device=DEVICE) if seeds is None else seeds
    positions = ints(range(rows)) if positions is None else positions
    with kernels.use(backend):
        return kernels.draw(logits, torch.full((rows,), float(temperature), device=DEVICE), seeds, positions)


@pytest.mark.parametrize("varied", ["position", "seed", "high half of the seed"])
def test_draws_follow_the_softmax(varied):
    rows, logits = 40_000, torch.linspace(-4, 2, 30, device=DEVICE)
    counter = torch.zeros(3, rows, dtype=torch.int32, device=DEVICE)
    counter[["seed", "high half of the seed", "position"].index(varied)] = ints(range(rows))
    drawn = draw("own" if GPU else "reference", logits.expand(rows, -1).contiguous(), 1.5, counter[:2], counter[2])
    chances = (logits.double() / 1.5).softmax(0)
    assert ((drawn.bincount(minlength=30) - rows * chances) ** 2 / (rows * chances)).sum() < 58.3  # χ²(29), p=0.001
    pairs, chances = (drawn[::2] // 10 * 3 + drawn[1::2] // 10).bincount(), chances.view(3, 10).sum(1)
    expected = rows / 2 * chances.outer(chances).flatten()
    assert ((pairs - expected) ** 2 / expected).sum() < 26.1  # neighbours are independent: χ²(8)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize("vocabulary", [1, 67, 5000, large(128_256)])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_kernel_draws_as_the_reference(dtype, vocabulary, temperature):
    logits = make((6, vocabulary), dtype, "sliced")
    seeds = torch.randint(-(2**31), 2**31, (2, 6), dtype=torch.int32, device=DEVICE)
    expected = draw("reference", logits.double(), temperature, seeds)
    assert torch.equal(draw("own", logits, temperature, seeds), expected)


@backends
@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_without_an_answer(backend, temperature):
    logits = torch.full((4, 3000), -torch.inf, device=DEVICE)
    logits[1:, 2500] = 0
    logits[2, 7], logits[3, 7] = torch.nan, torch.inf
    assert draw(backend, logits, temperature).tolist() == [-1, 2500, -1, -1]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a PyTorch with oneDNN")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear_layers_through_onednn(layout, monkeypatch):
    monkeypatch.setattr(onednn, "_suitable_rows", lambda: range(99))
    x, weight, bias = (make(shape, torch.float32, layout).cpu() for shape in [(2, 3, 300), (250, 300), (250,)])
    with torch.inference_mode():
        assert onednn.is_faster(x, weight)
        assert_near(kernels.linear(x, weight, bias), x.double() @ weight.double().T + bias, 1e-5)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize("kind", ["gelu", "swiglu", "relu2"])
@pytest.mark.parametrize(
    ("width", "hidden", "bias", "layout"),
    [
        (24, 7, True, "sliced"),
        (2100, 5, False, "dense"),
        large(2048, 8192, False, "dense"),
        large(577, 1001, True, "dense"),
    ],
)
def test_layers_on_one_row(dtype, kind, width, hidden, bias, layout):
    inner = hidden * (2 if kind == "swiglu" else 1)
    up, down = make((inner, width), dtype) / width**0.5, make((width, hidden), dtype) / hidden**0.5
    biases = [make((size,), dtype) if bias else None for size in (inner, width)]
    inputs = [make((1, 1, width), dtype, layout), up, biases[0], down, biases[1]]
    with torch.no_grad():
        with kernels.use("reference"):
            expected = kernels.feed_forward(*(None if each is None else each.double() for each in inputs), kind)
        with kernels.use("own"):
            assert_near(kernels.feed_forward(*inputs, kind), expected, TOLERANCE[dtype])
            assert_near(kernels.linear(*inputs[:2]), inputs[0].double() @ up.double().T, TOLERANCE[dtype])
