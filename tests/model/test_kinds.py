"""The other mixers: against transformers' models and the papers' formulas, and in training."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import stoker
from engine.small import engine_of, greedy, logprobs_of, small_model
from stoker import StokerError, config, kernels
from stoker.checkpoint.run_folder import RunFolder
from stoker.engine.kv_cache import cache_bytes_per_token, state_bytes_per_sequence
from stoker.model import CausalLM, ForwardContext, LayerContext, ModelSpec, build, parameter_count, parameter_table
from stoker.model.checks import check_layers
from stoker.model.view import FullSequenceView
from support import DEVICE, GPU, KINDS, assert_near, exhaustive, outcome, random_model, random_weights, small_spec

EVERY_MIXER = "attention,latent,linear,s4,mamba,mamba2,rwkv"
COMMON = {"vocab_size": 67, "hidden_size": 32, "num_hidden_layers": 2, "tie_word_embeddings": False}
MAMBA = {
    "embedding.": "embeddings.", "^norm": "norm_f", "blocks": "layers", "mixer_norm": "norm", "input": "in_proj",
    r"out\.": "out_proj.", "conv$": "conv1d.weight", "conv_bias": "conv1d.bias", "select": "x_proj",
    r"step\.": "dt_proj.", "step_bias": "dt_bias", "log_rate": "A_log", "skip": "D",
    r"mixer\.norm": "mixer.norm.weight",
}  # fmt: skip
RWKV = {
    r"embedding\.": "embeddings.", "embedding_norm": "blocks.0.pre_ln", "^norm": "ln_out", "mixer_norm": "ln1",
    "feed_forward_norm": "ln2", "mixer": "attention", "log_decay": "time_decay", "bonus": "time_first",
    "gate": "receptance", r"\.out\.": ".output.", r"\.up": ".key", "down": "value",
}  # fmt: skip
DEEPSEEK = {
    "embedding": "embed_tokens", "blocks": "layers", "mixer_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm", "mixer": "self_attn", "feed_forward": "mlp", "down": "down_proj",
    r"\.out\.": ".o_proj.", "(q|kv)_norm": r"\1_a_layernorm.weight", r"\.(q|kv)\.": r".\1_b_proj.",
}  # fmt: skip
EXPERTS = {
    "router": "gate", "balance": "gate.e_score_correction_bias", "shared": "shared_experts",
    r"mlp\.up": "mlp.experts.gate_up_proj", r"mlp\.down": "mlp.experts.down",
}  # fmt: skip


def renamed(weights, names):
    theirs = {}
    for name, weight in weights.items():
        for old, new in names.items():
            name = re.sub(old, new, name)
        theirs[name] = weight
    return theirs


def as_theirs(name, spec, weights):
    """A config's keys, and the weights of its model without the head."""
    if name == "mamba":
        return "mamba", {"state_size": 4}, renamed(weights, MAMBA)
    if name == "mamba2":
        sizes = {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": spec.ssm.groups, "chunk_size": 8}
        return "mamba2", sizes, renamed(weights, MAMBA)
    theirs = renamed(weights, {"rwkv": RWKV, "latent": DEEPSEEK, "deepseek": DEEPSEEK | EXPERTS}[name])
    for key in list(theirs):
        stem, parts = key.removesuffix(".weight").rsplit(".", 1)[0], {}
        if key.endswith("mixes"):
            uses = ["key", "value", "receptance"] if "attention" in key else ["key", "receptance"]
            parts = {f"time_mix_{use}": mix for use, mix in zip(uses, theirs.pop(key), strict=True)}
        elif ".input." in key:
            parts = {"q_a_proj.weight": theirs[key][:12], "kv_a_proj_with_mqa.weight": theirs.pop(key)[12:]}
        elif ".experts." in key:
            theirs[key.removesuffix(".weight")] = theirs.pop(key)
        elif ".up." in key:
            parts = dict(zip(["gate_proj.weight", "up_proj.weight"], theirs.pop(key).chunk(2), strict=True))
        elif "kv_b_proj" in key:
            theirs[key] = theirs[key].view(2, 4, 8, 10).transpose(0, 1).reshape(-1, 10)
        theirs |= {f"{stem}.{part}": value for part, value in parts.items()}
    if name == "rwkv":
        return "rwkv", {"rescale_every": 0}, theirs
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 10}
    sizes |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "intermediate_size": 128}
    if name == "deepseek":
        sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "n_shared_experts": 2}
        sizes |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    return "deepseek_v3", sizes | {"rope_interleave": False, "rms_norm_eps": 1e-5}, theirs


@pytest.mark.parametrize("name", ["mamba", "mamba2", "rwkv", "latent", "deepseek"])
@torch.no_grad()
def test_logits_are_those_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    changes = {"rwkv": {"activation": "relu2", "tied_head": False}}
    if not hasattr(transformers.models.mamba2.modeling_mamba2, "Mamba2RMSNormGated"):  # it normalises groups as one
        changes["mamba2"] = {"ssm": {"modes": 4}}
    spec = small_spec(name, **changes.get(name, {}))
    weights, tokens = random_weights(spec), torch.randint(67, (2, 21))
    family, sizes, body = as_theirs(name, spec, {key: w for key, w in weights.items() if key != "head.weight"})
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **COMMON, **sizes))
    shapes = {key: w.shape for key, w in theirs.base_model.state_dict().items()}
    theirs.base_model.load_state_dict({key: w.view(shapes[key]) for key, w in body.items()})
    theirs.get_output_embeddings().weight.copy_(weights["head.weight"])
    assert_near(CausalLM(build(spec, weights)).eval()(tokens), theirs.eval()(tokens, use_cache=False).logits, 2e-5)


@pytest.mark.parametrize(
    ("preset", "vocabulary", "published"),
    [("mamba", 50280, 129_135_360), ("mamba2", 50288, 128_989_632), ("rwkv", 50277, 169_342_464)],
)
def test_presets_have_the_published_sizes(preset, vocabulary, published):
    assert parameter_count(ModelSpec.parse(config.preset(preset)["model"] | {"vocab_size": vocabulary})) == published


def mixer_in_float64(name, **changes):
    mixer = random_model(small_spec(name, **changes), dtype=torch.float64).blocks[0].mixer
    x = torch.randn(1, 20, 32, dtype=torch.float64)
    return mixer, x, mixer(x, LayerContext(FullSequenceView(None)))


def test_linear_attention_is_the_papers_average_once_normalised():
    mixer, x, ours = mixer_in_float64("linear", norm_eps=1e-30)
    q, k, v = mixer.input(x).view(20, 3, 4, 8).permute(1, 2, 0, 3)
    weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
    average = weights / weights.sum(2, keepdim=True) @ v
    assert_near(ours[0], mixer.out(F.rms_norm(average, (8,), mixer.norm, 0).transpose(0, 1).flatten(1)), 1e-12)


def test_s4_is_its_system_held_at_each_step():
    mixer, x, ours = mixer_in_float64("s4")
    (u, gate), (damping, turning) = mixer.input(x[0]).chunk(2, 1), mixer.poles.view(32, 4, 2).unbind(2)
    a = -0.5 * damping.exp() + 1j * (math.pi * torch.arange(4) + turning)
    step = (torch.logspace(-3, -1, 32) * mixer.step.exp())[:, None]
    c, h, ys = torch.view_as_complex(mixer.readout.view(32, 4, 2)), 0, []
    for each in u:
        h = (step * a).exp() * h + ((step * a).exp() - 1) / a * each[:, None]
        ys.append(2 * (c * h).sum(1).real + mixer.skip * each)
    assert_near(ours[0], mixer.out(torch.stack(ys) * F.silu(gate)), 1e-5)


@pytest.mark.triton
@pytest.mark.parametrize("name", [name if DEVICE.type == "cuda" else exhaustive(name) for name in KINDS])
def test_the_kernels_give_the_references_gradients(name):
    tokens, results = torch.randint(67, (2, 24), device=DEVICE), []
    for backend, dtype in (("own", torch.float32), ("reference", torch.float64)):
        model = random_model(small_spec(name), DEVICE, dtype)
        with kernels.use(backend):
            loss = model.loss(model(tokens, ForwardContext(opens_document=tokens < 6)), tokens.roll(1))
            results.append(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))
    for key, *pair in zip(parameter_table(model.spec), *results, strict=True):
        assert_near(*pair, 2e-4, key)


@pytest.mark.parametrize("name", ["hybrid", *(exhaustive(name) for name in KINDS if name != "hybrid")])
def test_requests_that_share_slots_and_are_preempted_get_their_own_state(name):
    model, prompts = small_model(name), [list(range(first, 3 * first)) for first in (1, 7, 4, 9, 2)]
    engine = engine_of(model, max_sequences=3, step_tokens=5, cache_tokens=48)
    written = engine.generate(prompts, temperature=0, max_tokens=14, n=2)
    assert [each.tokens for each in written[1::2]] == [greedy(model, ids, 14) for ids in prompts]
    assert engine.stats().preemptions and (engine.stats().cached_tokens == 0 or not model.network.spec.recurrent)


@pytest.mark.parametrize("step_tokens", [300 if GPU else exhaustive(300), 7])
def test_nothing_is_read_that_a_request_did_not_write(step_tokens):
    """Every kind of layer, on memory full of NaN. On a GPU the steps are padded graphs: tiled, and row by row."""
    layers = {"layers": 7, "mixers": EVERY_MIXER, "feed_forwards": "rwkv,none,experts", "ssm": {"modes": 4}}
    model, pick = small_model(context=4 * step_tokens, **layers), random.Random(0)
    engine = engine_of(model, max_sequences=3, step_tokens=step_tokens, overlap=True)
    memory = engine._executor._runners[0].kv_cache
    with torch.inference_mode():
        for held in (*memory.caches, *(state for layer in memory.states for state in layer.values())):
            held.fill_(math.nan)
    prompts = [pick.choices(range(60), k=k) for k in (2, 3 * step_tokens, 1, step_tokens + 1, step_tokens - 2)]
    abandoned = engine.stream(prompts[3], max_tokens=6)
    next(abandoned)
    abandoned.close()  # with a step in flight
    for ids, written in zip(prompts, engine.generate(prompts, max_tokens=5, logprobs=0, seed=0), strict=True):
        expected = logprobs_of(model, ids + written.tokens)[-6:-1][range(5), written.tokens]
        assert [each.logprob for each in written.logprobs] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("latent", {"latent": {"kv_rank": 1024}}, r"kv_rank \+ model.latent.rope_size is 1,028"),
        ("latent", {"head_size": 192}, r"head_size \+ model.latent.rope_size is 288"),
        ("linear", {"head_size": 258}, "for linear take at most 256"),
    ],
)
def test_a_size_that_the_kernels_do_not_take_is_refused_up_front(name, changes, said):
    model = small_model(name, kernels="own", layers=1, **changes)
    with pytest.raises(StokerError, match=said):
        engine_of(model)
    check_layers(model.network.spec, "reference", DEVICE)


def test_what_a_state_cannot_do_is_refused_or_switched_off():
    model, plain = small_model("mamba"), small_model()
    for target, draft in ((model, "lookup"), (model, plain), (plain, model)):
        with pytest.raises(StokerError, match="cannot take back a wrong guess"):
            engine_of(target, draft)
    with pytest.raises(StokerError, match="no earlier prefix"):
        engine_of(model, prefix_cache=True)
    engine = engine_of(model, context=500)  # past the model's own
    assert not engine.settings.prefix_cache and engine.context == 500
    assert (cache_bytes_per_token(model.network), state_bytes_per_sequence(model.network.spec)) == (0, 2 * 7 * 64 * 4)
    assert cache_bytes_per_token(small_model("latent").network) == 2 * (10 + 4) * 4


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model.mixers": "mamba3"}, "no mixer 'mamba3'.* choose from: attention"),
        ({"model.mixers": "mamba*0"}, "must count from 1"),
        ({"model.mixers": "mamba * 7, attention"}, "names 8 layers"),
        ({"model.mixers": "Mamba-2", "model.ssm.groups": 3}, "do not divide"),
        ({"model.mixers": "s4", "model.window": 8}, "limits attention"),
        ({"model.mixers": "s4", "train.precision": "fp8"}, "model.mixers=s4"),
        ({"model.feed_forwards": None, "parallel.tensor": 2, "parallel.devices": 2}, "model.feed_forwards=none"),
    ],
)
def test_settings_that_do_not_go_together(story, tmp_path, settings, said):
    with pytest.raises(StokerError, match=said):
        stoker.train(story, tmp_path / "run", preset="tiny", settings=settings)
    assert not (tmp_path / "run").exists()


def test_every_kind_trains_in_one_model_and_resumes(story, tmp_path):
    model = {"layers": 7, "width": 32, "mixers": EVERY_MIXER, "context": 16}
    model |= {"feed_forwards": "rwkv,none,dense", "embedding_norm": True, "dropout": 0.1, "ssm": {"modes": 4}}
    settings = {"model": model, "train.mask_documents": True, "train.batch_size": 8, "eval.samples": 0}
    settings |= {"data.val_max_bytes": 400, "checkpoint.keep_every": 10, "report.tensorboard": False}

    def train():
        return stoker.train(story, tmp_path, preset="tiny", steps=20, tokenizer="char", settings=settings)

    assert train().val_loss < math.log(34) - 0.5  # below an even guess among its characters
    first = outcome(tmp_path)
    RunFolder(tmp_path).discard_after(10)
    train()
    assert outcome(tmp_path) == first and stoker.load(tmp_path).generate("The", max_tokens=5)


def test_a_recurrent_model_is_continued_at_a_longer_context_with_a_bottleneck(story, tmp_path):
    quick = {"train.batch_size": 2, "eval.samples": 0, "data.val_max_bytes": 400, "report.tensorboard": False}
    model = {"model": KINDS["mamba"] | {"width": 32, "context": 16}}
    base = stoker.train(story, tmp_path / "a", preset="tiny", steps=2, tokenizer="char", settings=quick | model).path
    more = {"base.model": base, "adapter.kind": "bottleneck", "model.context": 32, "model.mixers": "mamba"}
    run = stoker.train(story, tmp_path / "b", steps=2, settings=quick | more | {"base.compare": False})
    assert stoker.load(run.path).network.spec.context == 32
    with pytest.raises(StokerError, match=r"has model\.ssm\.modes=4"):
        stoker.train(story, tmp_path / "c", steps=2, settings=more | {"model.ssm.modes": 8})
