"""Value embeddings, head gates, the short convolution, embedding skips and n-gram tables."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import stoker
from engine.small import engine_of, greedy, small_model
from stoker import StokerError, kernels
from stoker.checkpoint.run_folder import RunFolder
from stoker.cost_model import memory, step_time
from stoker.cost_model.workload import Workload
from stoker.hardware.cards import CARDS
from stoker.interop import open_model
from stoker.model import AdapterSettings, ForwardContext, ModelSpec, build, initial_weights, parameter_count
from stoker.model.spec import EXTRAS
from stoker.optim import OptimizerSettings
from stoker.parallel import ParallelSettings
from support import DEVICE, GPU, assert_near, exhaustive, outcome, random_weights, small_spec

ALL = {"value_embeddings": True, "head_gates": True, "conv_taps": 3, "embedding_skips": True, "ngram_rows": 53}
QUICK = {"train.batch_size": 8, "eval.samples": 0, "data.val_max_bytes": 400, "report.tensorboard": False}
SMALL = {"layers": 2, "width": 32, "context": 16}


def by_the_formulas(weights, ids, layers):
    """The hidden states of one document, for 4 heads of 8 that share 2 of keys and values, and no positions."""

    def norm(x, name):
        return F.rms_norm(x, (32,), weights[f"{name}.weight"], 1e-5)

    before, base, prime = [-1, -1, *ids], 1_327_217_885, 2**31 - 1
    x = weights["embedding.weight"][ids]
    for at, token in enumerate(ids):
        bigram = (token * base + before[at + 1]) % prime
        trigram = (bigram * base + before[at]) % prime
        x[at] += weights["embedding_ngrams.weight"][[bigram % 53, 53 + trigram % 53]].sum(0)
    embedding = x
    for layer in range(layers):
        own = {name.split(".", 2)[2]: w for name, w in weights.items() if name.startswith(f"blocks.{layer}.")}
        normed = norm(x, f"blocks.{layer}.mixer_norm")
        gates = 2 * (normed @ own["mixer.gates"].T).sigmoid()[..., None]
        mixed = normed + F.conv1d(F.pad(normed.T, (2, 0)), own["mixer.conv"].T[:, None], groups=32).T
        q, k, v = (mixed @ own["mixer.qkv.weight"].T).view(-1, 8, 8).split([4, 2, 2], 1)
        if (layers - layer) % 2:
            v = v + gates[:, 4:] * own["mixer.value_table"][ids].view(-1, 2, 8)
        heads = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, k, v)), is_causal=True, enable_gqa=True)
        x = x + (gates[:, :4] * heads.transpose(0, 1)).flatten(1) @ own["mixer.out.weight"].T
        x = x + own["embedding_share"] * embedding
    return norm(x, "norm")


@pytest.mark.parametrize("layers", [2, 3])
def test_packed_documents_follow_the_formulas(layers):
    plain = {"layers": layers, "kv_heads": 2, "positions": "none", "feed_forwards": "none"}
    spec = small_spec("llama", **plain, **ALL, ngram_order=3)
    weights, tokens = {name: w.double() for name, w in random_weights(spec).items()}, torch.randint(67, (1, 17))
    opens = torch.isin(torch.arange(17), torch.tensor([6, 7, 9]))[None]
    expected = [by_the_formulas(weights, part.tolist(), layers) for part in tokens[0].split([6, 1, 2, 8])]
    assert_near(build(spec, weights)(tokens, ForwardContext(opens_document=opens))[0], torch.cat(expected), 1e-12)


def test_all_but_the_value_embeddings_start_by_changing_nothing():
    specs = [small_spec("llama", init="gpt2", **changes) for changes in ({}, ALL | {"value_embeddings": False})]
    models = [build(spec, dict(initial_weights(spec, 0, torch.device("cpu")))) for spec in specs]
    tokens = torch.randint(67, (2, 9))
    assert_near(models[1](tokens), models[0](tokens), 1e-6)


def test_a_model_without_them_stores_none_of_their_settings():
    assert not ModelSpec().model_dump().keys() & {*EXTRAS, "ngram_order"}
    spec = small_spec("ngrams", head_gates=True)
    assert ModelSpec.parse(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"layers": 1, "value_embeddings": True}, [0]),
        ({"layers": 4, "value_embeddings": True}, [1, 3]),
        ({"layers": 5, "value_embeddings": True}, [0, 2, 4]),
        ({"layers": 5, "value_embeddings": [0, 0, 1]}, [2]),
        ({"layers": 4, "value_embeddings": [True], "mixers": "attention,s4"}, [0, 2]),
    ],
)
def test_which_layers_have_value_embeddings_also_when_some_are_dropped(settings, expected):
    spec = small_spec("llama", **settings, head_gates=True)
    assert [layer.layer_idx for layer in spec.layer_specs if layer.value_rows] == expected
    for kept in ([0], [spec.layers - 1], range(max(1, spec.layers - 1))):
        fewer = ModelSpec.parse(spec.with_layers(kept).model_dump())
        assert fewer.layer_specs == [spec.layer(layer_idx) for layer_idx in kept]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model.conv_taps": 1}, "reads no other token"),
        ({"model.ngram_order": 3}, "Set model.ngram_rows"),
        ({"model.mixers": "s4", "model.head_gates": True}, "head_gates is for layers whose mixer is attention"),
        ({"model.layers": 2, "model.mixers": "attention,s4", "model.value_embeddings": True}, "reaches none"),
        ({"model.layers": 2, "model.value_embeddings": [0, 0, 1]}, "names 3 layers"),
        ({"model.embedding_skips": True, "parallel.pipeline": 2, "parallel.devices": 2}, "model.embedding_skips"),
    ],
)
def test_settings_that_do_not_go_together(story, tmp_path, settings, said):
    with pytest.raises(StokerError, match=said):
        stoker.train(story, tmp_path / "run", preset="tiny", settings=settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["conv_taps", "embedding_skips"])
def test_a_prefix_is_refused_by_name(key):
    with pytest.raises(ValueError, match=f"model.{key}"):
        small_spec("llama", **{key: ALL[key]}).adapted(AdapterSettings(kind="prefix"))


@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_without_the_convolution_the_prefix_cache_and_drafts_work(draft):
    model, prompt = small_model("ngrams", head_gates=True), [3, 4, 5] * 5
    draft = small_model("ngrams", noise=0.05, head_gates=True) if draft == "model" else draft
    engine = engine_of(model, draft, step_tokens=7)
    for ids in (prompt, [*prompt[:12], 9]):
        assert engine.generate([ids], temperature=0, max_tokens=12)[0].tokens == greedy(model, ids, 12)
    assert engine.stats().cached_tokens == 12


def test_the_convolution_is_named_as_the_reason_against_them():
    model = small_model("extras")
    assert not engine_of(model).settings.prefix_cache
    for draft, settings in (("lookup", {}), (None, {"prefix_cache": True})):
        with pytest.raises(StokerError, match=r"model\.conv_taps"):
            engine_of(model, draft, **settings)


@pytest.mark.parametrize(
    ("key", "value", "added"),
    [
        ("value_embeddings", True, 2 * (32768 + 3) * 384),
        ("head_gates", True, 4 * 3 * 384),
        ("conv_taps", 4, 4 * 4 * 384),
        ("embedding_skips", True, 4 * 384),
        ("ngram_rows", 1000, 1000 * 384),
    ],
)
def test_the_planner_counts_their_parameters_bytes_and_time(key, value, added):
    sizes = {"vocab_size": 32768, "layers": 4, "width": 384, "head_size": 128}
    plain, extra = (
        Workload(ModelSpec.parse(sizes | changes), OptimizerSettings(), ParallelSettings(), 24, 24)
        for changes in ({}, {key: value})
    )
    assert parameter_count(extra.spec) - parameter_count(plain.spec) == added
    assert round(sum(memory.peak(extra)) - sum(memory.peak(plain))) >= 18 * added
    h100 = CARDS["h100"]
    for card in (h100, replace(h100, bandwidth=0)):  # the second is known by its arithmetic alone, as a CPU is
        assert 1 < sum(step_time.step_time(extra, card)) / sum(step_time.step_time(plain, card)) < 1.1


@pytest.fixture(scope="module")
def trained(story, tmp_path_factory):
    """All but the embedding skips, which cannot be quantised."""
    model = SMALL | ALL | {"embedding_skips": False}
    out = tmp_path_factory.mktemp("extras")
    return stoker.train(story, out, preset="tiny", steps=20, tokenizer="char", settings=QUICK | {"model": model}).path


@pytest.mark.parametrize("recompute", ["full", "none" if GPU else exhaustive("none")])
def test_it_learns_resumes_exactly_and_says_first_that_it_will_not_export(story, tmp_path, caplog, recompute):
    settings = QUICK | {"model": SMALL | ALL | {"dropout": 0.1}, "train.mask_documents": True}
    settings |= {"checkpoint.keep_every": 10, "train.recompute": recompute, "train.micro_batch_size": 4}

    def train():
        return stoker.train(story, tmp_path, preset="tiny", steps=20, tokenizer="char", settings=settings)

    assert train().val_loss < math.log(34) - 0.5  # below an even guess among its characters
    for target in ("transformers", "GGUF"):
        assert all(re.search(f"will not export to {target}.*model.{key}", caplog.text) for key in EXTRAS)
    first = outcome(tmp_path)
    RunFolder(tmp_path).discard_after(10)
    train()
    assert outcome(tmp_path) == first and stoker.load(tmp_path).generate("The", max_tokens=5)
    with pytest.raises(StokerError, match=r"model\.embedding_skips"):
        stoker.quantize(tmp_path, tmp_path.with_name("quantised"), method="rtn")


@pytest.mark.parametrize("out", ["folder", "file.gguf"])
def test_exports_refuse_it_by_name(trained, tmp_path, out):
    with pytest.raises(StokerError, match=r"model\.value_embeddings=true or model\.head_gates=true"):
        stoker.export(trained, tmp_path / out)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["awq", exhaustive("gptq"), exhaustive("smoothquant")])
def test_it_is_quantised(trained, story, tmp_path, method):
    stoker.quantize(trained, tmp_path / "out", method=method, bits=8, calibration=story, calibration_tokens=512)
    quantised, plain = (stoker.load(path, precision="fp32") for path in (tmp_path / "out", trained))
    assert_near(quantised.logits([1, 2, 3, 4, 5]), plain.logits([1, 2, 3, 4, 5]), 0.03)
    assert len(quantised.generate("The", max_tokens=3)) == 3


@pytest.mark.parametrize("kind", ["lora", exhaustive("qlora"), exhaustive("bottleneck")])
def test_an_adapter_trains_on_it(trained, story, tmp_path, kind):
    run = stoker.train(story, tmp_path, steps=6, settings=QUICK | {"base.model": trained, "adapter.kind": kind})
    (change,) = run.changes.values()
    assert change["after"] < change["before"]
    table = "blocks.1.mixer.value_table"
    assert torch.equal(open_model(run).weights[table].float(), open_model(trained).weights[table].float())


@pytest.mark.parametrize("change", [{"model.embedding_skips": True}, {"model.conv_taps": 0}, {"model.ngram_order": 3}])
def test_a_continued_run_cannot_change_them(trained, story, tmp_path, change):
    with pytest.raises(StokerError, match=f"its own {next(iter(change))}"):
        stoker.train(story, tmp_path / "run", steps=2, settings=QUICK | {"base.model": trained} | change)


def test_new_tokens_get_rows_in_the_value_tables(trained, tmp_path):
    (tmp_path / "new.txt").write_text("The cat é. The dog ü. " * 200, encoding="utf-8")
    settings = QUICK | {"base.model": trained, "base.compare": False}
    grown = open_model(stoker.train(tmp_path / "new.txt", tmp_path / "run", steps=2, settings=settings))
    assert len(grown.weights["blocks.1.mixer.value_table"]) == grown.spec.vocab_size
    assert grown.spec.vocab_size > open_model(trained).spec.vocab_size


@pytest.mark.triton
@pytest.mark.parametrize("adapter", ["none", exhaustive("lora")])
def test_the_kernel_adds_values_straight_to_the_projections_output(adapter):
    """Without rotary positions, nothing copies it first."""
    spec = small_spec("gpt2", layers=1, value_embeddings=True).adapted(AdapterSettings(kind=adapter))
    weights, tokens = random_weights(spec), torch.randint(67, (1, 16), device=DEVICE)
    gradients = []
    for backend in ("own", "reference"):
        model = build(spec, {name: w.to(DEVICE) for name, w in weights.items()})
        with kernels.use(backend):
            loss = model.summed_loss(tokens, tokens.roll(1))
            trained = [w for w in model.parameters() if w.requires_grad]
            gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained)]))
    assert_near(*gradients, 2e-4)


@pytest.mark.triton
def test_the_engine_runs_their_kernels():
    own, reference = (small_model("extras", kernels=backend, layers=1, **ALL) for backend in ("own", "reference"))
    written = engine_of(own, step_tokens=3).generate([[5, 6, 7, 8]], temperature=0, max_tokens=3)
    assert written[0].tokens == greedy(reference, [5, 6, 7, 8], 3)
