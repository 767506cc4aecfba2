"""Each method's arithmetic, against plain float64 versions that work on the inputs themselves."""

import pytest
import torch

from stoker.model import AdapterSettings, build
from stoker.quant import Packing
from stoker.quantizer import awq, gptq, w8a8
from stoker.quantizer.scale_folding import apply_fold, folds_of, shared_maximum
from support import DEVICE, SPECS, assert_near, random_weights, small_spec

INT4 = Packing("int4", 32)
PACKINGS = [INT4, Packing("int4", 64, symmetric=True), Packing("int8", 32), Packing("fp8", 0)]


def layer(rows, columns, tokens=600, seed=0):
    """A weight, and inputs whose columns are correlated and of very unequal sizes."""
    generator = torch.Generator().manual_seed(seed)
    weight, plain, mixing, sizes = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (tokens, columns), (columns, columns), (columns,))
    )
    return weight.to(DEVICE), ((plain + plain @ mixing * 0.2) * sizes.exp()).to(DEVICE)


def error(weight, rounded, x):
    return (x.double() @ (weight.double() - rounded.double()).T).square().sum().item()


def stored(weight, packing, grid=None):
    return packing.unpack(packing.pack(weight, grid=grid), weight.shape[1])


def brain_quantiser(weight, x, packing, grid, damping):
    """Equations 2 and 3 of Frantar et al. 2023: after each column, the others and the inverse Hessian are updated."""
    weight, x, scales, zeros = (each.double().cpu() for each in (weight, x, *grid))
    hessian, group = x.T @ x, packing.group or weight.shape[1]
    inverse = torch.linalg.inv(hessian + damping * hessian.diagonal().mean() * torch.eye(len(hessian)))
    levels = {"int4": torch.arange(16), "int8": torch.arange(-128, 128)}.get(packing.code)
    if levels is None:
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().nan_to_num(0)
    result = torch.zeros_like(weight)
    for at in hessian.diagonal().argsort(descending=True).tolist():
        choices = (levels - zeros[:, at // group, None]) * scales[:, at // group, None]
        result[:, at] = choices.gather(1, (choices - weight[:, at, None]).abs().argmin(1, keepdim=True))[:, 0]
        weight = weight - torch.outer((weight[:, at] - result[:, at]) / inverse[at, at], inverse[at])
        inverse = inverse - torch.outer(inverse[:, at], inverse[at]) / inverse[at, at]
    return result


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize("columns", [40, 168])  # the last group is short; the second spans two batches of columns
def test_gptq_is_the_optimal_brain_quantiser(packing, columns):
    weight, x = layer(24, columns)
    grid = packing.fit(weight)
    found = gptq.compensated(weight, x.T @ x, packing, grid, 0.01, "it")
    expected = brain_quantiser(weight, x, packing, grid, 0.01)
    # A tie that fp32 breaks the other way changes the rest of its row.
    assert (found.cpu().double() == expected).all(1).sum() >= 22
    assert torch.equal(stored(found, packing, grid), found)
    assert error(weight, found, x) < 0.6 * error(weight, stored(weight, packing), x)


@pytest.mark.parametrize("flaw", ["few tokens", "twin columns", "dead columns", "no input"])
def test_a_singular_hessian_still_beats_rounding(flaw, capsys):
    weight, x = layer(16, 64, tokens=8 if flaw == "few tokens" else 300)
    x[:, 1] = x[:, 0] if flaw == "twin columns" else x[:, 1]
    dead = {"dead columns": slice(5, 20), "no input": slice(None)}.get(flaw, slice(0))
    x[:, dead] = 0
    found, nearest = gptq.compensated(weight, x.T @ x, INT4, INT4.fit(weight), 0.0, "it"), stored(weight, INT4)
    assert error(weight, found, x) <= 0.8 * error(weight, nearest, x)
    assert torch.equal(found[:, dead], nearest[:, dead])
    assert ("Hessian of it is singular" in capsys.readouterr().err) == (flaw in ("few tokens", "twin columns"))


@pytest.mark.parametrize("seed", range(3))
def test_awq_finds_the_best_of_the_papers_scales(seed):
    weight, x = layer(24, 72, seed=seed)
    sizes = x.abs().mean(0)

    def cost(scales):
        return error(weight, stored(weight * scales, INT4) / scales, x)

    candidates = [sizes ** (step / 20) for step in range(20)]
    costs = [cost(each / (each.max() * each.min()).sqrt()) for each in candidates]
    assert cost(awq.best_scales(weight, sizes, x.T @ x, INT4)) == pytest.approx(min(costs), rel=1e-3)
    assert min(costs) < 0.7 * costs[0]


def test_awq_clips_each_group_as_its_own_inputs_ask():
    weight, x = layer(24, 72)
    found = stored(weight, INT4, awq.clipped_grid(weight, x.T @ x, INT4))
    tried = torch.stack([stored(weight, INT4, INT4.fit(weight * (1 - step / 20))) for step in range(10)])
    for group in (slice(0, 32), slice(32, 64), slice(64, 72)):
        ours, each = (
            ((w - weight)[..., group].double() @ x[:, group].double().T).square().sum(-1) for w in (found, tried)
        )
        assert_near(ours, each.amin(0), 1e-4)
        assert ours.sum() < each[0].sum()


def test_a_shifted_fp8_scale_rounds_no_row_worse_and_clips_nothing():
    (weight, _), packing = layer(40, 64), Packing("fp8", 0)
    weight[0] = 0
    grid = w8a8.fp8_grid(weight, None, packing)
    shifted, plain = ((stored(weight, packing, each) - weight).square().sum(1) for each in (grid, None))
    assert (shifted <= plain).all()
    assert shifted.sum() < 0.8 * plain.sum()
    assert (weight.abs() <= 448 * grid.scales).all()


def test_smoothing_is_the_papers_formula_up_to_a_factor():
    inputs, weights = torch.rand(2, 50, device=DEVICE) + 0.01
    ratios = w8a8.smoothing_scales(inputs, weights, 0.8) / (inputs**0.8 / weights**0.2)
    assert_near(ratios, ratios[:1].expand(50), 1e-5)


@pytest.mark.parametrize("unused", [slice(3, 9), slice(None)])
def test_columns_that_the_text_never_used_get_sound_scales(unused):
    weight, x = layer(8, 32)
    x[:, unused], weight[:, unused] = 0, 0
    smoothed = w8a8.smoothing_scales(x.abs().amax(0), weight.abs().amax(0), 0.5)
    for scales in (smoothed, awq.best_scales(weight, x.abs().sum(0), x.T @ x, INT4)):
        assert 1e-3 < scales.min() <= scales.max() < 1e3


MATRICES = ("mixer.qkv", "mixer.out", "feed_forward.up")


@pytest.mark.parametrize(
    ("name", "adapter"),
    [*((name, "none") for name in (*SPECS, "extras")), ("qk-norm", "prefix"), ("gpt2", "bottleneck")],
)
def test_folding_leaves_the_function_unchanged(name, adapter):
    spec = small_spec(name, layers=1).adapted(AdapterSettings.parse({"kind": adapter}))
    weights, tokens = {key: w.double() for key, w in random_weights(spec).items()}, torch.randint(67, (2, 12))
    block = {key.removeprefix("blocks.0."): w.clone() for key, w in weights.items() if key.startswith("blocks.")}
    for matrix, fold in folds_of(spec.layer(0)).items():
        scales = torch.randn(block[f"{matrix}.weight"].shape[1]).double().exp()
        apply_fold(block, matrix, shared_maximum(scales, fold), fold)
    folded = weights | {f"blocks.0.{key}": w for key, w in block.items()}
    assert not any(torch.allclose(folded[key], weights[key]) for key in (f"blocks.0.{m}.weight" for m in MATRICES))
    assert_near(build(spec, folded).eval()(tokens), build(spec, weights).eval()(tokens), 1e-6)
