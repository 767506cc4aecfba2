"""Input noise, and dropout on the attention weights alone."""

import numpy as np
import pytest
import torch

import stoker
from stoker import StokerError
from stoker.data.sampler import dropout_seeds
from stoker.model import ForwardContext, Transformer
from stoker.training.objective import with_input_noise
from stoker.training.settings import RunSettings
from support import prose, random_model, small_spec, write_jsonl

ROWS, LENGTH = 64, 256
TOKENS = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)  # so a token tells where it came from
SEEDS = torch.from_numpy(dropout_seeds(0, 0, ROWS))
NONE_SPECIAL = np.zeros(ROWS * LENGTH, bool)


def test_a_share_of_the_tokens_is_replaced_from_all_over_the_row():
    noisy = with_input_noise(TOKENS, SEEDS, 0.25, NONE_SPECIAL)
    replaced = noisy != TOKENS
    assert replaced.float().mean().item() == pytest.approx(0.25, abs=0.012)
    assert (noisy // LENGTH).equal(TOKENS // LENGTH)
    distances = ((noisy - TOKENS) % LENGTH)[replaced]
    assert (distances // 32).bincount().sub(512).abs().max() < 90
    assert len(replaced.unique(dim=0)) == ROWS


def test_a_row_has_the_same_noise_in_any_batch():
    whole = with_input_noise(TOKENS, SEEDS, 0.25, NONE_SPECIAL)
    assert with_input_noise(TOKENS[5:7], SEEDS[5:7], 0.25, NONE_SPECIAL).equal(whole[5:7])


def test_special_tokens_neither_go_nor_come():
    is_special = torch.arange(ROWS * LENGTH) % 5 == 0
    noisy = with_input_noise(TOKENS, SEEDS, 0.9, is_special.numpy())
    assert is_special[noisy].equal(is_special[TOKENS])
    assert noisy[is_special[TOKENS]].equal(TOKENS[is_special[TOKENS]])


def test_a_teacher_sees_its_students_noise_and_documents_stay_apart(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [f"{index} {prose(index, 1)}" for index in range(200)])
    settings = {"model.layers": 1, "eval.samples": 0, "train.cuda_graph": False, "train.mask_documents": True}
    options = {"preset": "tiny", "steps": 1}
    seen, forward = [], Transformer.forward

    def noted(self, tokens, context=None, residual=None):
        if context is not None and context.dropout_seeds is not None:
            seen.append((tokens.clone(), context.opens_document.clone()))
        return forward(self, tokens, context, residual)

    monkeypatch.setattr(Transformer, "forward", noted)
    teacher = stoker.train(source, tmp_path / "teacher", tokenizer="char", settings=settings, **options)
    clean, boundaries = seen[-1]
    settings |= {"train.input_noise": 0.5, "distill.teacher": str(teacher.path)}
    stoker.train(source, tmp_path / "student", settings=settings, **options)
    (student, student_boundaries), (taught, _) = seen[-2:]
    assert student.equal(taught)
    assert 0.35 < (student != clean).float().mean() < 0.5  # a token may be replaced by its like
    assert boundaries.any() and student_boundaries.equal(boundaries)


def test_noise_is_refused_where_the_model_writes_its_own_text():
    with pytest.raises(StokerError, match="input_noise is for learning a text"):
        RunSettings.parse({"base": {"model": "gpt2"}, "reinforce": {"reward": "exact"}, "train": {"input_noise": 0.1}})


@pytest.mark.parametrize("name", ["llama", "latent"])
def test_attention_dropout_follows_dropout_unless_it_is_set(name):
    def hidden(**rates):
        model = random_model(small_spec(name, **rates)).train()
        return model(TOKENS[:2, :24] % 67, ForwardContext(dropout_seeds=SEEDS[:2]))

    assert hidden(dropout=0.2).equal(hidden(dropout=0.2, attention_dropout=0.2))
    assert not hidden(dropout=0.2).equal(hidden(dropout=0.2, attention_dropout=0))
    assert not hidden().equal(hidden(attention_dropout=0.2))
    assert hidden(attention_dropout=0.2).equal(hidden(attention_dropout=0.2))
    assert "attention_dropout" not in small_spec(name, dropout=0.2).model_dump()


def test_attention_dropout_hinders_neither_export_nor_continuing(story, tmp_path):
    settings = {"model.layers": 1, "eval.samples": 0, "model.dropout": 0.1, "model.attention_dropout": 0.0}
    run = stoker.train(story, tmp_path / "run", preset="tiny", steps=1, tokenizer="char", settings=settings)
    stoker.export(run.path, tmp_path / "exported")
    settings = {"eval.samples": 0, "model.attention_dropout": 0.2, "base.model": str(run.path), "base.compare": False}
    more = stoker.train(story, tmp_path / "more", steps=1, settings=settings)
    assert stoker.load(more.path).network.spec.layer(0).attention_dropout == 0.2
