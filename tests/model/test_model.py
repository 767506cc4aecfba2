import pytest
import torch
import torch.nn.functional as F

from stoker import config, kernels
from stoker.engine.kv_cache import KVCache
from stoker.model import (
    CausalLM,
    ForwardContext,
    ModelSpec,
    RopeScaling,
    Transformer,
    build,
    initial_weights,
    parameter_count,
    parameter_table,
)
from stoker.model.layers.ngrams import earlier_tokens
from stoker.model.layers.rope import rope_cos_sin
from support import DEVICE, KINDS, SPECS, assert_near, random_model, small_spec

every_spec = pytest.mark.parametrize("name", SPECS | KINDS)


@pytest.mark.parametrize(
    ("preset", "published"),
    [("shakespeare", 10_770_816), ("gpt2-124m", 124_439_808), ("llama-1b", 1_235_814_400), ("llama-8b", 8_030_261_248)],
)
def test_presets_have_the_published_sizes(preset, published):
    assert parameter_count(ModelSpec.parse({"vocab_size": 65} | config.preset(preset)["model"])) == published


@every_spec
def test_the_table_describes_the_modules(name):
    spec = small_spec(name)
    shapes = {key: tuple(weight.shape) for key, weight in Transformer(spec).named_parameters()}
    assert shapes == {key: info.shape for key, info in parameter_table(spec).items()}


@every_spec
@pytest.mark.parametrize("chunks", [[24], [7, 1, 11, 5], [1] * 24], ids=["prefill", "chunked", "token by token"])
@torch.no_grad()
def test_every_view_gives_the_logits_of_the_whole_sequence(name, chunks):
    model, tokens = random_model(small_spec(name), DEVICE), torch.randint(67, (1, 24), device=DEVICE)
    table, logits = torch.randperm(6, device=DEVICE).int()[None], []
    memory = KVCache(model, num_positions=24, slots=1)
    for piece, at in zip(tokens.split(chunks, 1), torch.arange(24, device=DEVICE).int().split(chunks), strict=True):
        pages = kernels.Pages(table, torch.zeros_like(at), at, 4, (len(at),))
        earlier = earlier_tokens(model.spec.ngram_order - 1, tokens[..., None], None)[:, at]
        logits.append(CausalLM(model)(piece, ForwardContext(at, views=memory.views(pages), earlier_tokens=earlier)))
    cached = torch.cat(logits, dim=1)
    assert_near(cached, CausalLM(model)(tokens), 1e-5)


@every_spec
def test_the_loss_is_the_cross_entropy_of_the_logits(name):
    model, (tokens, targets) = random_model(small_spec(name)), torch.randint(67, (2, 3, 24))
    targets[0, 5:] = -100
    expected = F.cross_entropy(CausalLM(model)(tokens).double().transpose(1, 2), targets, reduction="sum")
    assert_near(model.summed_loss(tokens, targets), expected, 1e-6)


@pytest.mark.parametrize("init", ["fan_in", "gpt2"])
@every_spec
def test_a_new_model_guesses_evenly(name, init):
    spec = small_spec(name, init=init)
    model = build(spec, dict(initial_weights(spec, 0, torch.device("cpu"))))
    assert model.summed_loss(*torch.randint(67, (2, 8, 24))).item() / (8 * 24) == pytest.approx(4.205, abs=0.05)


def test_dropout_acts_only_in_training():
    tokens, model = torch.randint(67, (2, 24)), random_model(small_spec("gpt2", dropout=0.5))
    plain = random_model(small_spec("gpt2"))(tokens)
    assert torch.equal(model(tokens), plain)
    assert not torch.allclose(model.train()(tokens), plain, atol=0.1)


@every_spec
def test_editing_a_packed_document_leaves_its_neighbour_alone(name):
    model, tokens = random_model(small_spec(name)), torch.randint(67, (2, 24))
    tokens[1, 9:] = tokens[0, 9:]
    masked = model(tokens, ForwardContext(opens_document=(torch.arange(24) == 9).expand(2, 24)))
    torch.testing.assert_close(masked[0, 9:], masked[1, 9:])
    assert not torch.allclose(*model(tokens)[:, 9:], atol=0.01)


def test_a_row_drops_the_same_elements_in_any_batch():
    model, tokens = random_model(small_spec("gpt2", dropout=0.5)).train(), torch.randint(67, (3, 24))
    seeds = torch.tensor([7, -(2**31), 2**31 - 1], dtype=torch.int32)
    whole = model(tokens, ForwardContext(dropout_seeds=seeds))
    assert_near(model(tokens[1:], ForwardContext(dropout_seeds=seeds[1:])), whole[1:], 1e-5)


def test_rotary_angles_stay_exact_far_into_a_sequence():
    cos, _ = rope_cos_sin(torch.tensor([8191]), 8, 10_000.0, RopeScaling())
    assert cos.dtype == torch.float32
    assert_near(cos, (8191 * 10_000.0 ** -torch.tensor([[0, 0.25, 0.5, 0.75]]).double()).cos(), 1e-4)
