import itertools
import random

import pytest

import stoker
from stoker import config
from stoker.hardware.cards import CARDS, Card
from stoker.model import parameter_table
from stoker.training.recipe import SHAPES, Recipe
from support import ROOT

H100, LAPTOP = CARDS["h100"], Card(7e10, 2**34)
CORPUS, SHAKESPEARE = 26_000_000, 548_000  # tokens


def chosen(text_tokens=10**10, card=H100, model=None, longest=0, **train):
    return Recipe({"train": train, "model": model or {}}).choose(card, 4096, text_tokens, None, longest)


def weights(settings):
    return sum(info.size for info in parameter_table(settings.model).values() if info.role == "matrix")


def test_each_shape_is_larger_than_the_last_and_less_than_twice_it():
    sizes = [layers * width**2 for layers, width in SHAPES]
    assert all(1 < after / before < 2 for before, after in itertools.pairwise(sizes))


@pytest.mark.parametrize("card", [H100, LAPTOP], ids=["h100", "laptop"])
def test_the_model_and_the_batch_grow_with_the_budget_in_small_steps(card):
    runs = [chosen(card=card, time=2.0**power) for power in range(1, 12)]
    for before, after in itertools.pairwise(runs):
        assert 1 <= weights(after) / weights(before) < 2.5
        assert 0.8 < after.step_tokens / before.step_tokens < 2.5
    assert weights(runs[-1]) > 10 * weights(runs[0])


def test_a_small_text_gets_dropout_a_tied_head_and_a_model_that_it_can_fill():
    large, small = chosen(time=3), chosen(SHAKESPEARE, time=3)
    assert (large.model.dropout, large.model.tied_head) == (0, False)
    assert small.model.dropout > 0 and small.model.tied_head
    assert weights(chosen(SHAKESPEARE, time=3600)) <= 8 * SHAKESPEARE


def test_a_model_too_small_to_memorise_its_text_keeps_its_own_head():
    settings = chosen(SHAKESPEARE, LAPTOP, model={"layers": 2, "width": 64}, epochs=5)
    assert (settings.model.dropout, settings.model.tied_head) == (0, False)


def test_passes_are_a_budget_like_tokens():
    assert chosen(10**7, epochs=0.5).model == chosen(10**7, tokens=5 * 10**6).model
    assert chosen(10**7, epochs=0.5).model.width < chosen(10**7, epochs=20).model.width


def test_the_users_sizes_are_kept_and_the_others_suit_them():
    assert chosen(time=60, model={"heads": 5}).model.width % 5 == 0
    assert chosen(steps=5, model={"heads": 5}).model.layers == 2
    assert chosen(time=3600, model={"layers": 2, "width": 64}).step_tokens < 2**15
    assert chosen(time=60, context=4096).context == 4096
    assert chosen(time=60, first_batch_size=6, ramp_steps=9).train.batch_size % 6 == 0


def test_the_context_holds_the_longest_example():
    def context(longest, **model):
        return chosen(10**4, model=model, longest=longest, epochs=1).context

    assert [context(longest) for longest in (0, 65, 66, 300, 10**5)] == [64, 64, 128, 512, 2048]
    assert context(300, context=32) == 32


def test_a_mixture_is_sized_by_what_a_token_uses_and_by_what_the_text_can_fill():
    def width(model, text_tokens=10**9):
        return chosen(text_tokens, model=model, tokens=10**8).model.width

    sparse = {"experts": {"count": 32, "active": 1}}
    assert width(sparse) == width({})
    assert width(sparse, 10**6) < width({}, 10**6)


def test_a_long_pattern_makes_a_small_model_deeper_and_no_wider():
    model = chosen(card=LAPTOP, model={"mixers": "mamba*7,attention"}, time=60).model
    assert (model.layers, model.width) == (8, 64)


@pytest.mark.parametrize("seed", range(8))
def test_any_request_gives_settings_that_are_valid_and_keep_what_was_asked(seed):
    rng = random.Random(seed)
    models = [{}, {"kv_heads": 2}, {"layers": 1}, {"width": 48}, {"positions": "learned"}, {"mixers": "mamba2"}]
    layouts = [{}, {"devices": 3}, {"devices": 4, "pipeline": 2}, {"devices": 2, "zero": 3}]
    budgets = [{"time": 10 ** rng.uniform(0, 4)}, {"steps": rng.randrange(1, 9000)}, {"epochs": rng.uniform(0.1, 50)}]
    request = {"model": rng.choice(models), "train": rng.choice(budgets), "parallel": rng.choice(layouts)}
    if request["model"] == {"layers": 1}:
        request["parallel"] = {}
    settings = Recipe(request).choose(rng.choice([H100, LAPTOP]), 2048, int(10 ** rng.uniform(3, 10)))
    for key, value in request["model"].items():
        assert getattr(settings.model, key) in (value, (value,))
    assert settings.train.batch_size % settings.parallel.data == 0


def test_a_run_of_a_preset_that_has_since_changed_continues_as_it_began(story, tmp_path, monkeypatch):
    small = {"model.layers": 1, "model.width": 12, "model.context": 16, "train.device": "cpu", "eval.samples": 0}
    earlier = config.read_toml(ROOT / "src/stoker/config/earlier_presets/shakespeare.toml")
    with monkeypatch.context() as patch:
        patch.setattr(config, "preset", lambda name: earlier)
        stoker.train(story, tmp_path, preset="shakespeare", steps=2, settings=small)
    result = stoker.train(story, tmp_path, preset="shakespeare", steps=3, settings=small)
    assert result.tokens == 3 * earlier["train"]["batch_size"] * 16
    with pytest.raises(stoker.StokerError, match="holds a run with"):
        stoker.train(story, tmp_path, preset="shakespeare", steps=3, settings=small | {"optimizer.lr": 0.5})


def test_spare_time_goes_to_teachers_unless_the_user_says_otherwise():
    assert chosen(SHAKESPEARE, time=2).ensemble.teachers is None
    assert 2 == chosen(SHAKESPEARE, time=5).ensemble.teachers < chosen(SHAKESPEARE, time=20).ensemble.teachers
    assert chosen(SHAKESPEARE, time=20, method="pretrain").ensemble.teachers is None
    asked = chosen(SHAKESPEARE, time=20, model={"dropout": 0.2}, input_noise=0).ensemble
    assert (asked.student_dropout, asked.student_noise) == (0.2, 0)


@pytest.mark.parametrize("card", [H100, LAPTOP], ids=["h100", "laptop"])
def test_a_run_can_continue_on_eight_ranks(card):
    for text_tokens, seconds in [(10**4, 1), (3 * 10**5, 300), (CORPUS, 7), (CORPUS, 40), (10**9, 900)]:
        assert chosen(text_tokens, card, time=seconds).train.batch_size % 8 == 0
