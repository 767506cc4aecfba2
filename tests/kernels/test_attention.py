import pytest
import torch

from kernel_checks import LAYOUTS, compare, dtypes, large, make
from stoker import kernels
from stoker.kernels.dropout import attention_keep_mask, salt_from_head
from support import DEVICE, TOLERANCE, assert_near


def options_for(features, batch, length):
    offset = length // 3 if "offset" in features else length - 1 if "decode" in features else 0
    options = {"offset": offset}
    if "documents" in features or "window" in features:
        opens = torch.rand(batch, length, device=DEVICE) < (4 / length if "documents" in features else 0)
        options["starts"] = kernels.visible_from(opens, length // 4 if "window" in features else 0)[:, offset:]
    if "dropout" in features:
        keys = torch.randint(2**31, (batch, length - offset), dtype=torch.int32, device=DEVICE)
        options |= {"dropout": 0.3, "keys": keys, "salt": 5}
    return options


FEATURES = ["causal", "documents", "window", "dropout", "offset", "decode", "offset documents window dropout"]


@pytest.mark.parametrize("features", FEATURES)
def test_the_reference_is_the_definition(features):
    qkv, options = make((2, 21, 8, 6), torch.float64), options_for(features, 2, 21)
    offset, expected = options["offset"], []
    keep = torch.ones(2, 4, 21 - offset, 21, device=DEVICE, dtype=torch.float64)
    if "keys" in options:
        keep = attention_keep_mask(options["keys"], 5, 4, 21, 0.3).double() / 0.7
    for b, i, h in torch.cartesian_prod(torch.arange(2), torch.arange(21 - offset), torch.arange(4)).tolist():
        seen = slice(int(options["starts"][b, i]) if "starts" in options else 0, offset + i + 1)
        weights = (qkv[b, seen, 4 + h // 2] @ qkv[b, offset + i, h] / 6**0.5).softmax(0)
        expected.append((weights * keep[b, h, i, seen]) @ qkv[b, seen, 6 + h // 2])
    with kernels.use("reference"):
        assert_near(kernels.attend(qkv, 2, **options), torch.stack(expected).view(2, -1, 4, 6), 1e-12)


def test_visible_from():
    opens = torch.tensor([[0, 0, 0, 0, 1, 0, 1, 1, 0]]).bool()
    assert kernels.visible_from(opens).tolist() == [[0, 0, 0, 0, 4, 4, 6, 7, 7]]
    assert kernels.visible_from(opens, window=2).tolist() == [[0, 0, 1, 2, 4, 4, 6, 7, 7]]


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(("shape", "kv_heads"), [((2, 141, 4, 16), 1), large((2, 1021, 8, 64), 2)])
def test_attend(dtype, features, shape, kv_heads):
    options = options_for(features, *shape[:2])
    compare(lambda qkv: kernels.attend(qkv, kv_heads, **options), [make(shape, dtype)], dtype)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(((2, 19, 6, 10), layout) for layout in LAYOUTS),
        large((1, 777, 6, 128), "dense"),
        large((1, 99, 6, 200), "dense"),
    ],
)
def test_attend_on_awkward_heads(dtype, shape, layout):
    compare(lambda qkv: kernels.attend(qkv, 2), [make(shape, dtype, layout)], dtype, layout)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(
    ("shape", "kv_heads", "features", "layout"),
    [
        ((2, 19, 6, 10), 1, "documents dropout", "sliced"),
        ((2, 3, 3, 16), 1, "", "transposed"),
        ((1, 19, 3, 16), 1, "offset", "dense"),
        large((8, 1021, 9, 128), 3, "documents", "dense"),
        large((3, 1024, 12, 64), 2, "documents dropout", "dense"),
    ],
)
def test_attend_with_qk_norm_and_rotary_positions(dtype, shape, kv_heads, features, layout):
    batch, length, fused_heads, size = shape
    options, angles = options_for(features, batch, length), make((length, size // 2), torch.float32)
    gates = 0.5 + torch.rand(batch, length - options["offset"], fused_heads - 2 * kv_heads, device=DEVICE)

    def attend(qkv, gains, gates):
        rotary = kernels.Rotary(angles.cos(), angles.sin(), gains)
        if qkv.dtype == torch.float64:
            return kernels.attend(kernels.rotate(qkv, kv_heads, *rotary), kv_heads, gates=gates, **options)
        return kernels.attend(qkv, kv_heads, gates=gates, rotary=rotary, **options)

    compare(attend, [make(shape, dtype, layout), 1 + make((2, size), dtype) / 8, gates], dtype, layout)


@pytest.mark.triton
def test_attend_in_waves_of_heads(monkeypatch):
    """Five heads of two tiles each run as a wave of three and one of two."""
    monkeypatch.setattr("stoker.kernels.gpu.attention._WAVE_BYTES", 3 * 2 * 70 * 16 * 4)
    compare(lambda qkv: kernels.attend(qkv, 5), [make((1, 70, 15, 16), torch.float32)], torch.float32)


def test_attention_masks_are_unbiased_and_independent():
    keys = torch.arange(2000, dtype=torch.int32)[None]
    first, second = attention_keep_mask(keys, 0, 2, 512, 0.2)[0].double() - 0.8  # two heads
    error = 4 / first.numel() ** 0.5
    assert abs(first.mean()) < 0.4 * error
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs((a * b).mean()) < 0.16 * error
    assert first.mean(0).std() == pytest.approx(0.4 / 2000**0.5, rel=0.15)
    assert first.mean(1).std() == pytest.approx(0.4 / 512**0.5, rel=0.15)


SALTS = [0, 1, 5, -1, -(2**31), 2**31 - 1]


@pytest.mark.parametrize("salt", SALTS)
def test_a_salt_from_a_head_gives_the_masks_of_the_later_heads(salt):
    keys = torch.arange(6, dtype=torch.int32).view(2, 3)
    whole = attention_keep_mask(keys, salt, 64, 32, 0.5)
    assert salt_from_head(salt, 0) == salt
    for first in range(64):
        assert torch.equal(
            attention_keep_mask(keys, salt_from_head(salt, first), 64 - first, 32, 0.5), whole[:, first:]
        )


@pytest.mark.triton
@pytest.mark.parametrize("salt", SALTS[-3:])
def test_attend_takes_any_salt(salt):
    options = options_for("dropout", 1, 19) | {"salt": salt}
    compare(lambda qkv: kernels.attend(qkv, 1, **options), [make((1, 19, 4, 16), torch.float32)], torch.float32)


@pytest.mark.parametrize("backend", ["reference", pytest.param("own", marks=pytest.mark.triton)])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 19, 8, 16), torch.float32), large((2, 1021, 8, 64), torch.bfloat16)], ids=str
)
def test_split_heads_drop_what_they_do_in_the_whole_model(backend, shape, dtype):
    qkv, options = make(shape, dtype).requires_grad_(), options_for("dropout", *shape[:2])
    second_group, salt = [2, 3, 5, 7], salt_from_head(options["salt"], 2)
    with kernels.use(backend):
        whole = kernels.attend(qkv, 2, **options)[:, :, 2:]
        alone = kernels.attend(qkv[:, :, second_group], 1, **options | {"salt": salt})
    upstream = torch.randn_like(alone)
    assert_near(alone, whole, TOLERANCE[dtype])
    assert_near(*(torch.autograd.grad(out, qkv, upstream)[0] for out in (alone, whole)), TOLERANCE[dtype])
