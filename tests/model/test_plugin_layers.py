"""Mixers and feed-forwards from users' files, and specs that differ by layer."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stoker
from engine.small import engine_of, logprobs_of, small_model
from stoker import StokerError, registry
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.engine.cuda_graphs import Graphs
from stoker.kernels import Fp8Scales
from stoker.model import AdapterSettings, CausalLM, ForwardContext, ModelSpec, build, initial_weights, parameter_table
from stoker.model.adapters.merging import Merged
from stoker.model.checks import can_capture, check_layers
from stoker.model.recompute import recompute
from stoker.plugin import Linear
from stoker.quantizer.api import parse_settings
from stoker.quantizer.layerwise import Placement
from stoker.quantizer.methods import quantized
from stoker.scoring import Windows
from stoker.scoring.likelihood import Request, score_batch
from support import DEVICE, ROOT, assert_near, exhaustive, outcome, random_model, random_weights, run_cli, small_spec

EXAMPLE, USER_LAYERS = ROOT / "examples" / "mixer.py", ROOT / "tests" / "model" / "user_layers.py"
CPU = torch.device("cpu")
PER_LAYER = [
    {"window": 3, "rope_base": 50.0},
    {"heads": 6, "kv_heads": 2, "head_size": 4, "hidden": 48, "qk_norm": True},
    {"window": 7, "rotary": False, "norm": "layernorm", "heads": 2, "kv_heads": 2, "head_size": 8},
]
MODELS = {
    "example": {"mixers": "min_gru,short_conv", "feed_forwards": "squared_mlp", "options": {"taps": 3}},
    "cached": {"mixers": "masked_attention,gated_attention", "feed_forwards": "sequential", "window": 9},
    "hybrid": {"layers": 3, "mixers": "running_mean,mamba,attention", "ssm": {"modes": 4}},
    "borrowed": {"mixers": "gru,doubled_attention", "dropout": 0.1},
    "per layer": {"layers": 4, "per_layer": PER_LAYER},
}
every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    """They are registered for one test at a time."""
    for parts in (registry.MIXERS, registry.FEED_FORWARDS):
        list(parts)  # Stoker's own register themselves only once
        monkeypatch.setattr(parts, "_parts", dict(parts._parts))
    return {**runpy.run_path(EXAMPLE), **runpy.run_path(USER_LAYERS)}


def spec_of(name, **changes):
    return small_spec("llama", **MODELS[name] | changes)


@every_model
@pytest.mark.parametrize("step_tokens", [64, 5, 1], ids=["prefill", "chunked", "token by token"])
def test_the_engine_gives_the_logits_of_the_whole_sequence(name, step_tokens):
    """Requests share steps and reuse slots, in memory that is full of NaN."""
    model = small_model(**MODELS[name])
    engine = engine_of(model, max_sequences=3, step_tokens=step_tokens)
    cache = engine._executor._runners[0].kv_cache
    with torch.inference_mode():
        for held in (*cache.caches, *(state for layer in cache.states for state in layer.values())):
            held.fill_(math.nan)
    prompts = [torch.randint(60, (length,)).tolist() for length in (13, 1, 6, 2)]
    for ids, written in zip(prompts, engine.generate(prompts, max_tokens=4, logprobs=0, seed=0), strict=True):
        expected = logprobs_of(model, ids + written.tokens)[-5:-1][range(4), written.tokens]
        assert [each.logprob for each in written.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


@every_model
def test_packed_documents_and_shared_prefixes_are_scored_as_they_are_alone(name):
    model, tokens = random_model(spec_of(name)), torch.randint(67, (2, 14))
    opens = torch.zeros_like(tokens, dtype=torch.bool)
    opens[0, 4] = opens[1, 9] = True
    packed = model(tokens, ForwardContext(opens_document=opens))
    assert_near(packed[:1, 4:], model(tokens[:1, 4:]), 1e-4)
    assert_near(packed[1:, :9], model(tokens[1:, :9]), 1e-4)

    requests = [Request(tuple(tokens[0, :9].tolist()), tuple(row[9:].tolist())) for row in tokens]
    for request, found in zip(requests, score_batch(model, requests), strict=True):
        ids = torch.tensor([request.context + request.continuation])
        losses = F.cross_entropy(CausalLM(model)(ids)[0, 8:-1], ids[0, 9:], reduction="sum")
        assert found.logprob == pytest.approx(-losses.item(), rel=1e-4)


@every_model
def test_gradients_are_the_same_when_recomputed_and_near_in_bf16(name):
    def gradients(what, dtype=torch.float32):
        model = recompute(build(spec, {key: weight.to(dtype) for key, weight in weights.items()}), what)
        context = ForwardContext(opens_document=tokens < 9, dropout_seeds=torch.tensor([5, 99], dtype=torch.int32))
        model.loss(model(tokens, context), tokens.roll(1)).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    spec, tokens = spec_of(name, init="gpt2"), torch.randint(67, (2, 12))
    weights = dict(initial_weights(spec, 0, CPU))
    plain = gradients("none")
    assert_near(gradients("selective"), plain, 1e-6)
    assert_near(gradients("full"), plain, 1e-6)
    assert_near(gradients("none", torch.bfloat16), plain, 0.05)


def test_each_layer_computes_what_a_model_with_its_settings_does():
    """The oracle is a pipeline of stages from models that each have one setting for all layers."""
    spec, tokens, residual = spec_of("per layer"), torch.randint(67, (2, 24)), None
    weights = random_weights(spec)
    for index, overrides in enumerate([*PER_LAYER, PER_LAYER[0]]):
        overrides = dict(overrides)
        positions = "rotary" if overrides.pop("rotary", True) else "none"
        with torch.device("meta"):
            uniform = small_spec("llama", layers=4, positions=positions, **overrides)
            stage = stoker.model.Transformer(uniform, range(index, index + 1))
        residual = stoker.model.transformer.materialise(stage, weights, {})(tokens, None, residual)
    assert_near(build(spec, weights)(tokens), residual, 1e-6)


def test_only_a_spec_that_has_them_stores_its_overrides_and_options():
    assert not {"per_layer", "options"} & small_spec("llama").model_dump().keys()
    for spec in (spec_of("per layer"), spec_of("example")):
        assert ModelSpec.model_validate_json(spec.model_dump_json()) == spec
    thinned = spec_of("per layer").with_layers([1, 3])
    assert [(layer.heads, layer.window) for layer in thinned.layer_specs] == [(6, 0), (4, 3)]
    assert not ModelSpec.parse(spec_of("example").with_layers([0]).model_dump()).options


def test_a_plain_module_is_its_own_model_with_its_own_initial_values(plugins):
    spec = spec_of("cached", mixers="masked_attention", options={"growth": 8})
    table, weights = parameter_table(spec), dict(initial_weights(spec, 3, CPU))
    assert [table[f"blocks.{layer}.feed_forward.0.weight"].shape for layer in (0, 1)] == [(32, 32), (40, 32)]
    assert [table[f"blocks.1.mixer.{name}"].role for name in ("qkv.weight", "temperature")] == ["matrix", "bias"]
    assert weights["blocks.1.mixer.temperature"].tolist() == [1.5]
    assert weights["blocks.1.feed_forward.1.weight"].eq(1).all()
    name = "blocks.1.mixer.out.weight"
    assert 0.9 < weights[name].abs().max() * 32**0.5 <= 1 and not weights[name].equal(weights[name.replace("1", "0")])
    assert weights[name].equal(dict(initial_weights(spec, 3, CPU, {name}))[name])
    assert not weights[name].equal(dict(initial_weights(spec, 4, CPU, {name}))[name])

    model, x = build(spec, weights), torch.randn(2, 7, 32)
    assert model.state_dict().keys() == table.keys()
    mixer, theirs = model.blocks[1].mixer, plugins["MaskedAttention"](32, 4, 24, 1)
    theirs.qkv, theirs.out, theirs.projection = mixer.qkv, mixer.out, mixer.projection
    assert mixer.projection.equal(build(spec, weights).blocks[1].mixer.projection)
    assert_near(mixer(x, stoker.model.LayerContext(model.full_views(x[..., 0])[1])), theirs(x), 1e-6)


@pytest.mark.parametrize("changes", [{"mixers": "gated_attention"}, MODELS["per layer"]], ids=["plug-in", "per layer"])
def test_a_layer_that_is_built_from_linear_takes_a_lora_and_is_quantised(changes):
    spec, tokens = small_spec("llama", **changes), torch.randint(67, (2, 12))
    adapted = spec.adapted(AdapterSettings(kind="lora", rank=2, targets="v,out"))
    weights = random_weights(adapted)
    hidden = build(adapted, weights)(tokens)
    assert_near(hidden, build(spec, dict(Merged(adapted, weights)))(tokens), 1e-4)
    assert not torch.allclose(hidden, build(spec, weights)(tokens), atol=0.1)

    tokenizer, weights = small_model().tokenizer, random_weights(spec)
    text = Windows([torch.randint(60, (200,)).numpy()], 0, tokenizer, 24)
    quantization, settings = parse_settings("smoothquant", {})
    placement = Placement(CPU, torch.float32)
    packed = quantized(Bundle(spec, weights, tokenizer), quantization, text, settings, placement, torch.float32)
    assert packed.weights["blocks.1.mixer.qkv.weight"].dtype == torch.uint8
    with torch.no_grad():
        assert_near(build(packed.spec, packed.weights)(tokens), build(spec, weights)(tokens), 0.15)


class Unnamed(nn.Module):
    """None of its matrices has `lora_targets`."""

    supports_lora = True

    def __init__(self, width):
        super().__init__()
        self.inner, self.gate = Linear(width, (width, width)), Linear(width, width)
        self.last = Linear(2 * width, width, writes_residual=True)

    def forward(self, x):
        return self.last(self.inner(x)) * self.gate(x).sigmoid()


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ((), "mixer.inner mixer.gate mixer.last feed_forward.inner feed_forward.gate feed_forward.last"),
        ("out,up", "mixer.last feed_forward.inner"),
        ("gate", "mixer.gate feed_forward.gate"),
    ],
)
def test_a_matrix_without_lora_targets_goes_by_its_name_or_its_place(targets, expected):
    for kind in ("mixer", "feed_forward"):
        stoker.register(kind, "unnamed")(Unnamed)
    spec, tokens = small_spec("llama", layers=1, mixers="unnamed", feed_forwards="unnamed"), torch.randint(67, (2, 5))
    adapted = spec.adapted(AdapterSettings(kind="lora", rank=2, targets=targets))
    weights = random_weights(adapted)
    assert [key for key in weights if "lora_a" in key] == [f"blocks.0.{name}.lora_a" for name in expected.split()]
    assert_near(build(adapted, weights)(tokens), build(spec, dict(Merged(adapted, weights)))(tokens), 1e-4)
    with pytest.raises(ValueError, match=r"q,k, and this model has none .* are: v, out, gate, up"):
        spec.adapted(AdapterSettings(kind="lora", targets="q,k"))


def test_a_layer_that_is_built_from_linear_multiplies_in_fp8():
    spec, tokens = small_spec("llama", mixers="gated_attention", layers=1), torch.randint(67, (2, 16))
    weights = random_weights(spec)
    matrices = [name for name in weights if ".mixer." in name]
    model = build(spec, weights, dict(zip(matrices, Fp8Scales(len(matrices), CPU).state, strict=True)))
    exact, rounded = model.eval()(tokens), model.train()(tokens)
    assert not torch.allclose(rounded, exact, atol=1e-3)
    assert_near(rounded, exact, 0.2)


def test_a_recurrence_decodes_without_reading_from_the_device():
    """The meta device has no values, as a CUDA graph has none while it is captured. Prompts stay out of its graphs."""
    spec = spec_of("example", mixers="min_gru,running_mean", options={})
    model = random_model(spec, "meta")
    rows = torch.zeros(4, dtype=torch.int32, device="meta")
    views = stoker.engine.kv_cache.KVCache(model, 8, 4).views(stoker.kernels.Pages(rows[:, None], rows, rows, 2))
    assert model(rows[None], ForwardContext(rows, views=views)).shape == (1, 4, 32)

    graphs = Graphs(decode_only=True)
    graphs._rowwise = ["one", "two", "four"]
    decoding = type("Batch", (), {"runs": (), "slots": [0, 1, 2], "logits_indices": [0, 1, 2]})
    assert graphs.fitting(decoding) == "four"
    assert graphs.fitting(type("Batch", (decoding,), {"runs": (2,)})) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("mixers", "held"), [("min_gru,gated_attention", True), ("short_conv", False)])
def test_graphs_hold_the_plug_ins_that_never_wait_for_the_gpu(mixers, held):
    model = small_model(mixers=mixers, feed_forwards="squared_mlp")
    assert can_capture(model.network.spec, DEVICE) == held
    assert bool(engine_of(model)._executor._runners[0]._graphs._rowwise) == held


def layer(forward, init=lambda self, width: None, **attributes):
    def construct(self, width):
        nn.Module.__init__(self)
        self.linear = nn.Linear(width, width)
        init(self, width)

    return type("Mine", (nn.Module,), {"__init__": construct, "forward": forward} | attributes)


def plain(self, x):
    return self.linear(x)


def recurring(step):
    return lambda self, x, context: context.recur("h", step, self.linear(x))


def setting(name, make):
    return lambda self, width: setattr(self, name, make(self))


MISTAKES = [
    ("mixer", layer(lambda self, x: self.linear(x).flip(1).cumsum(1).flip(1)), "whole sequence than token by token"),
    ("mixer", layer(lambda self, x, context: self.linear(x).cumsum(1)), "must go through context.recur"),
    ("mixer", layer(lambda self, x: self.linear(x) - x.mean(0)), "whole sequence than token by token"),
    ("feed_forward", layer(lambda self, x: self.linear(x).cumsum(1)), "whole sequence than token by token"),
    ("mixer", layer(recurring(lambda h, x: (x, h))), "state 'h', which its state_shapes do not declare"),
    ("mixer", layer(recurring(lambda h, x: x), state_shapes={"h": (32,)}), "its output and a new state"),
    ("mixer", layer(recurring(lambda h, x: (x, h)), state_shapes={"h": 32}), "to tuples of sizes"),
    ("mixer", layer(plain, state_shapes={"h": (32,)}), "only as forward(self, x, context)"),
    (
        "mixer",
        layer(lambda self, x, context: context.over_sequence(lambda x: x[:, :, 0], self.linear(x)[:, :, None])),
        "keeps (1, 32) of each token, so it must declare that pair as its cache_shape",
    ),
    ("mixer", layer(lambda self, x: self.linear(x)[..., :8]), "with the shape of x"),
    ("mixer", layer(lambda self, x: (self.linear(x), None)), "with the shape of x"),
    ("mixer", layer(lambda self, x: self.missing(x)), "no attribute 'missing' (test_plugin_layers.py, line"),
    ("mixer", layer(lambda self, x: F.dropout(self.linear(x), 0.1, self.training)), "draws random numbers"),
    ("mixer", layer(lambda self, x: x), "'linear.weight', which gets no gradient"),
    ("mixer", layer(plain, setting("twin", lambda self: self.linear)), "under two names"),
    ("mixer", layer(plain, setting("fixed", lambda _: nn.Parameter(torch.ones(2), False))), "Make it a buffer"),
    ("mixer", layer(plain, supports_lora=True), "needs stoker.plugin.Linear"),
    ("mixer", layer(plain, __init__=lambda self, d_model: None), "takes the argument 'd_model'"),
    ("mixer", layer(plain, lambda self, width: 1 / 0), "failed with ZeroDivisionError"),
    ("mixer", type("Mine", (nn.Module,), {}), "needs a method forward"),
    ("mixer", plain, "must be a subclass of torch.nn.Module"),
]


@pytest.mark.parametrize(("kind", "part", "said"), MISTAKES)
def test_a_layer_that_breaks_the_contract_is_told_how(kind, part, said):
    stoker.register(kind, "mine")(part)
    with pytest.raises(StokerError, match=f"The {kind} 'mine' .*{re.escape(said)}"):
        check_layers(small_spec("llama", **{f"{kind}s": "mine"}), "reference", CPU)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model.mixers": "short_conv", "model.options.tap": 2}, "takes model.options.tap.* those are: taps"),
        ({"model.options.taps": 2}, "those are: none"),
        ({"model.mixers": "min_gru", "train.precision": "fp8"}, "model.mixers=min_gru"),
        ({"model.mixers": "min_gru", "parallel.tensor": 2, "parallel.devices": 2}, "model.mixers=min_gru"),
        ({"model.per_layer": [{}, {"heads": 3, "kv_heads": 2}]}, "In layer 1, .*must divide model.heads=3"),
        ({"model.per_layer": [{}, {}, {}]}, "names 3 layers"),
        ({"model.per_layer": [{"width": 8}]}, "Unknown setting 'model.per_layer.0.width'"),
        (
            {"model.per_layer": [{"heads": 3, "kv_heads": 3}], "parallel.tensor": 2, "parallel.devices": 2},
            "does not divide model.heads=3",
        ),
    ],
)
def test_settings_that_do_not_go_with_the_layers(story, tmp_path, settings, said):
    with pytest.raises(StokerError, match=said):
        stoker.train(story, tmp_path / "run", preset="tiny", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_model_with_plug_ins_is_planned():
    plan = stoker.plan(flops=1e15, settings={"model": MODELS["example"]})
    assert "min_gru" in str(plan.as_json())


QUICK = {"train.mask_documents": True, "train.batch_size": 8, "eval.samples": 0, "data.val_max_bytes": 400}
QUICK |= {"model.width": 32, "model.context": 16, "report.tensorboard": False, "train.device": "cpu"}


def test_the_example_trains_and_resumes_and_its_run_needs_it(story, tmp_path):
    def train():
        settings = QUICK | {"model": MODELS["example"], "model.dropout": 0.1, "checkpoint.keep_every": 10}
        return stoker.train(story, run, preset="tiny", steps=20, tokenizer="char", settings=settings)

    run = tmp_path / "run"
    assert train().val_loss < math.log(34) - 0.5  # below an even guess among its characters
    first = outcome(run)
    RunFolder(run).discard_after(10)
    train()
    assert outcome(run) == first and stoker.load(run).generate("The", max_tokens=5)
    for out in ("out", "out.gguf"):
        with pytest.raises(StokerError, match=r"model\.mixers=min_gru"):
            stoker.export(run, tmp_path / out)

    del registry.MIXERS._parts["min_gru"]
    uses = [lambda: stoker.load(run), lambda: stoker.evaluate(run, text=story), train]
    for use in (*uses, lambda: stoker.export(run, tmp_path / "out")):
        with pytest.raises(StokerError, match=r"no mixer 'min_gru'.*--plugin"):
            use()


def test_an_export_refuses_layers_that_differ(tmp_path):
    model = small_model(per_layer=[{"rope_base": 50.0}, {}])
    for out in ("out", "out.gguf"):
        with pytest.raises(StokerError, match=r"model\.per_layer"):
            stoker.export(model, tmp_path / out)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        exhaustive(["mixers=min_gru,short_conv", "feed_forwards=squared_mlp"], [f"zero={zero}" for zero in range(4)]),
        exhaustive(["mixers=masked_attention,running_mean", "feed_forwards=sequential"], ["zero=3", "pipeline=2"]),
        exhaustive(["mixers=gated_attention,attention", "per_layer=[{window=3},{heads=6,kv_heads=2}]"], ["tensor=2"]),
    ],
)
def test_two_ranks_train_them_as_one_does(story, tmp_path, model, layouts):
    def final_weights(out, *flags):
        assignments = [f"{key}={str(value).lower()}" for key, value in QUICK.items()]
        assignments += ["train.recompute=full", "model.heads=4", *(f"model.{each}" for each in model)]
        arguments = [story, "--out", out, "--preset=tiny", "--steps=4", "--tokenizer=char", *flags]
        arguments += [f"--plugin={EXAMPLE}", f"--plugin={USER_LAYERS}", *(f"--set={each}" for each in assignments)]
        done = run_cli("train", *arguments)
        assert done.returncode == 0, done.stderr
        return torch.cat([weight.flatten() for weight in stoker.load(out / "latest").network.parameters()])

    alone = final_weights(tmp_path / "alone")
    for layout in layouts:
        assert_near(final_weights(tmp_path / layout, "--devices=2", f"--set=parallel.{layout}"), alone, 2e-3, layout)
