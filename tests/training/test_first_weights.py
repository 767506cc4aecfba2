import numpy as np
import pytest
import torch

import stoker
from stoker.model import CausalLM, build, parameter_table
from stoker.training.first_weights import FirstWeights, bigram_factors
from stoker.training.settings import RunSettings
from support import DEVICE

VOCAB = 512


class Chain:
    """Rows in which each token is nearly always followed by one of two others."""

    def __init__(self):
        self.successors = np.random.default_rng(0).integers(VOCAB, size=(VOCAB, 2))

    def rows(self, first, count):
        rng = np.random.default_rng(first)
        ids = rng.integers(VOCAB, size=(count, 129))
        for at in range(1, 129):
            follows = self.successors[ids[:, at - 1], rng.integers(2, size=count)]
            ids[:, at] = np.where(rng.random(count) < 0.9, follows, ids[:, at])
        return ids[:, :-1], ids[:, 1:], np.zeros(count, np.int32)


def settings_of(model=None, **train):
    sizes = {"vocab_size": VOCAB, "context": 128, "layers": 2, "width": 256, "qk_norm": True, "rope_base": 1e5}
    return RunSettings.parse({"model": sizes | (model or {}), "train": train})


def model_of(settings, seed=0):
    weights = dict(FirstWeights(settings, Chain(), DEVICE)(parameter_table(settings.model), seed))
    return CausalLM(build(settings.model, weights).eval())


@pytest.mark.parametrize("model", [{}, {"tied_head": True}, {"head_size": 128, "width": 384}, {"kv_heads": 2}], ids=str)
def test_an_untrained_model_with_induction_heads_continues_a_repeated_sequence(model):
    once = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))[:60]
    tokens = once.repeat(2)[None].to(DEVICE)

    def share_in_top_two(induction_heads):  # the current token is the other one
        with torch.no_grad():
            top = model_of(settings_of(model, induction_heads=induction_heads))(tokens)[0, 61:-1].topk(2).indices
        return (top == tokens[0, 62:, None]).any(1).float().mean()

    assert share_in_top_two(True) > 0.5
    assert share_in_top_two(False) < 0.1


def test_tables_from_counts_predict_the_next_token_before_any_training():
    tokens, targets, _ = (torch.from_numpy(each).to(DEVICE) for each in Chain().rows(999, 4))
    with torch.no_grad():
        logits = model_of(settings_of(bigram_tokens=50_000))(tokens)
    assert (logits.topk(2).indices == targets[..., None]).any(2).float().mean() > 0.8


def test_the_factors_of_a_text_with_few_tokens_are_finite_and_unseen_rows_are_zero():
    first = torch.tensor([1, 2, 1, 2, 3], device=DEVICE, dtype=torch.int32)
    left, right = bigram_factors(first[:-1], first[1:], vocab_size=6, width=32)
    assert left.isfinite().all() and right.isfinite().all()
    assert not left[[0, 3, 4, 5]].any() and (left[1] @ right.T).argmax() == 2


def test_a_weight_is_the_same_whichever_others_are_asked_for():
    settings = settings_of(induction_heads=True, bigram_tokens=5000)
    names = list(parameter_table(settings.model))
    together = dict(FirstWeights(settings, Chain(), DEVICE)(names, 3))
    for name in ("head.weight", "blocks.1.mixer.qkv.weight"):
        ((_, alone),) = FirstWeights(settings, Chain(), DEVICE)([name], 3)
        assert torch.equal(alone, together[name])


@pytest.mark.parametrize("model", [{"layers": 1}, {"qk_norm": False}, {"head_size": 16}, {"mixers": "mamba2"}], ids=str)
def test_induction_heads_are_refused_where_they_cannot_be_built(model):
    with pytest.raises(stoker.StokerError, match=r"train\.induction_heads needs"):
        settings_of(model, induction_heads=True)
