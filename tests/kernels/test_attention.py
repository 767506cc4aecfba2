import pytest
import torch

from kernel_checks import LAYOUTS, compare, dtypes, large, make
from stoker import kernels
from stoker.kernels.dropout import attention_keep_mask
from support import DEVICE, assert_near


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


def test_attention_masks_are_unbiased_and_independent():
    keys = torch.arange(2000, dtype=torch.int32)[None]
    first, second = attention_keep_mask(keys, 0, 2, 512, 0.2)[0].double() - 0.8  # two heads
    error = 4 / first.numel() ** 0.5
    assert abs(first.mean()) < 0.4 * error
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs((a * b).mean()) < 0.16 * error
    assert first.mean(0).std() == pytest.approx(0.4 / 2000**0.5, rel=0.15)
    assert first.mean(1).std() == pytest.approx(0.4 / 512**0.5, rel=0.15)
