"""Each kind of adapter in the model, the trainer and the engine."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from engine.small import ALPHABET, engine_of, greedy
from stoker import LanguageModel, StokerError, kernels
from stoker.kernels.lora import expand_reference
from stoker.model import (
    AdapterSettings,
    ForwardContext,
    build,
    flops_per_token,
    frozen_table,
    parameter_table,
    trained_table,
)
from stoker.model.adapters.merging import Merged
from stoker.model.adapters.starting import new_adapter
from stoker.model.recompute import recompute
from stoker.tokenizer import train_char
from stoker.training.settings import RunSettings
from support import DEVICE, assert_near, random_weights, small_spec

KINDS = ["lora", "qlora", "bottleneck", "prefix"]
CPU = torch.device("cpu")
TOKENS = torch.randint(60, (2, 17), generator=torch.Generator().manual_seed(0))


def adapted(name, kind, dtype=torch.float64, device=CPU, **adapter):
    """A spec and weights, in which no factor is zero."""
    spec = small_spec(name, context=48).adapted(AdapterSettings(kind=kind, **adapter))
    table, weights = parameter_table(spec), random_weights(spec)
    scaled = {key: weight * (0.3 if "lora" in key else 1) for key, weight in weights.items()}
    return spec, {key: table[key].stored(weight.to(device, dtype), device) for key, weight in scaled.items()}


@pytest.mark.parametrize("kind", ["lora", "bottleneck"])
def test_a_new_adapter_changes_nothing(kind):
    plain = small_spec("gpt2")
    spec, base = plain.adapted(AdapterSettings(kind=kind)), random_weights(plain)
    model = build(spec, base | new_adapter(spec, base, 0, [], CPU))
    assert torch.equal(model(TOKENS), build(plain, base)(TOKENS))
    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == set(trained_table(spec))


def test_a_new_prefix_is_its_text_before_the_tokens():
    plain = small_spec("qk-norm")
    spec, base, text = plain.adapted(AdapterSettings(kind="prefix", length=5)), random_weights(plain), [7, 8, 9]
    model = build(spec, base | new_adapter(spec, base, 0, text, CPU))
    whole = torch.cat([torch.tensor([[7, 8, 9, 7, 8]] * 2), TOKENS], 1)
    assert_near(model(TOKENS), build(plain, base)(whole)[:, 5:], 1e-5)


def test_adapting_q_and_v_leaves_k_alone():
    spec, weights = adapted("llama-3", "lora", torch.float32, targets='["q_proj", "v_proj"]')
    merged = Merged(spec, weights)
    for name in merged:
        pairs = zip(*(w[name].split(frozen_table(spec)[name].segments) for w in (merged, weights)), strict=True)
        changed = [not torch.equal(*pair) for pair in pairs]
        assert changed == [True, False, True] if name.endswith("qkv.weight") else not any(changed)


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "lora"), ("llama-3", "lora"), ("qk-norm", "qlora")])
@pytest.mark.parametrize("again", ["none", "selective", "full"])
def test_a_loras_gradients_are_those_of_the_merged_model(name, kind, again):
    """By the chain rule through W + s B A, with autograd's gradient of a plain model's W."""
    spec, weights = adapted(name, kind, rank=3, alpha=5, targets="q,v,out,up,down")
    merged, model = Merged(spec, weights), recompute(build(spec, weights), again)
    matrices = {key: merged.frozen(key) for key, info in frozen_table(spec).items() if info.role == "matrix"}
    plain = build(merged.spec, weights | {key: expand_reference(w, torch.float64) for key, w in matrices.items()})
    for each in (model, plain):
        each.summed_loss(TOKENS, TOKENS.roll(1)).backward()
    for key, weight in matrices.items():
        whole, layer = plain.get_parameter(key).grad * 5 / 3, model.get_submodule(key.removesuffix(".weight"))
        assert layer.weight.grad is None
        assert_near(layer.lora_a.grad, torch.cat([b.T @ whole[rows] for rows, _, b in weight.updates()]), 1e-10)
        assert_near(layer.lora_b.grad, torch.cat([whole[rows] @ a.T for rows, a, _ in weight.updates()]), 1e-10)


def test_a_bottleneck_follows_each_sublayer():
    spec, weights = adapted("llama", "bottleneck", rank=8)
    plain = build(spec.adapted(AdapterSettings()), weights)

    def houlsby(name):
        narrow, widen = ([weights[f"{name}_adapter.{m}.{k}"] for k in ("weight", "bias")] for m in ("narrow", "widen"))
        return lambda _, __, y: y + F.linear(F.gelu(F.linear(y, *narrow), approximate="tanh"), *widen)

    for name, module in plain.named_modules():
        if name.endswith(("mixer", "feed_forward")):
            module.register_forward_hook(houlsby(name))
    assert_near(build(spec, weights)(TOKENS), plain(TOKENS), 1e-12)


@pytest.mark.parametrize("kind", ["qlora", "bottleneck", "prefix"])
def test_only_the_adapter_costs_a_weights_gradient(kind):
    def counted(spec, weights):
        with FlopCounterMode(display=False) as counter:
            build(spec, weights).summed_loss(TOKENS, TOKENS).backward()
        return counter.get_total_flops()

    plain = small_spec("llama", layers=4)
    spec = plain.adapted(AdapterSettings(kind=kind, **{"length" if kind == "prefix" else "rank": 1}))
    weights = {name: parameter_table(spec)[name].stored(w, CPU) for name, w in random_weights(spec).items()}
    assert counted(spec, weights) < 0.72 * counted(plain, random_weights(plain))
    assert flops_per_token(spec) < 0.76 * flops_per_token(plain)


@pytest.mark.triton
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_give_the_references_gradients(kind):
    spec, weights = adapted("llama-grouped-tied-bias", kind, torch.float32, DEVICE)
    spec, tokens, found = spec.model_copy(update={"layers": 1}), TOKENS[:1].to(DEVICE), []
    for backend in ("own", "reference"):
        model = build(spec, weights)
        with kernels.use(backend):
            model.loss(model(tokens, ForwardContext(opens_document=tokens < 9)), tokens.roll(1)).backward()
        found.append({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})
    for name in trained_table(spec):
        assert_near(found[0][name], found[1][name], 1e-4, name)


@pytest.mark.parametrize(
    ("name", "kind", "adapter"),
    [
        ("llama-3", "qlora", {}),
        ("gpt2", "bottleneck", {}),
        ("qk-norm", "prefix", {"length": 8}),
        ("gpt2", "prefix", {"length": 6}),  # which fills no whole number of the cache's blocks
    ],
)
def test_the_engine_writes_what_the_whole_sequence_gives(name, kind, adapter):
    """In chunks, from the prefix cache, and beside a draft or a target that has no adapter."""
    spec, weights = adapted(name, kind, torch.float32, DEVICE, **adapter)
    model = LanguageModel(build(spec, weights).eval(), train_char([ALPHABET], False))
    plain = spec.adapted(AdapterSettings())
    draft = LanguageModel(build(plain, {k: w.to(DEVICE) for k, w in random_weights(plain).items()}), model.tokenizer)
    prompts = [TOKENS[0].tolist(), TOKENS[0, :13].tolist(), TOKENS[1, :2].tolist()]
    expected = {each: [greedy(each, ids, 6) for ids in prompts] for each in (model, draft)}
    assert expected[model] != expected[draft]
    for target, guesser in ((model, None), (model, draft), (draft, model)):
        engine = engine_of(target, guesser, step_tokens=9)
        for _ in range(2):
            assert [each.tokens for each in engine.generate(prompts, max_tokens=6, temperature=0)] == expected[target]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"adapter": {"rank": 4}}, "goes with adapter.kind=lora or qlora or bottleneck"),
        ({"adapter": {"kind": "prefix", "targets": "q"}}, "goes with adapter.kind=lora or qlora,"),
        ({"adapter": {"kind": "lora", "targets": "q,head"}}, "no target 'head'"),
        ({"adapter": {"kind": "lora", "targets": "gate"}, "model": {"activation": "gelu"}}, "has none"),
        ({"adapter": {"kind": "prefix"}, "model": {"window": 8}}, "sliding window"),
        ({"adapter": {"kind": "lora"}, "train": {"precision": "fp8"}}, "fp8"),
        ({"adapter": {"kind": "qlora"}, "parallel": {"devices": 2, "tensor": 2}}, "packed rows.*parallel.tensor=1"),
    ],
)
def test_settings_that_do_not_go_together(values, said):
    with pytest.raises(StokerError, match=said):
        RunSettings.parse(values)
