import math

import pytest
import torch
import torch.nn.functional as F

import stoker
from stoker import LanguageModel, StokerError
from stoker.tokenizer import train_bpe
from support import prose, random_model, small_spec, write_jsonl


@pytest.mark.parametrize("begin_token", [True, False])
def test_scores_equal_one_window_at_a_time(begin_token, tmp_path):
    texts = [prose(seed, sentences) + "é" for seed, sentences in enumerate([1, 9, 2, 30])]
    tokenizer = train_bpe(texts, 300, begin_token)
    model = LanguageModel(random_model(small_spec("gpt2", vocab_size=300)), tokenizer)
    nats, tokens, size = 0, 0, 0
    for text in texts[:3]:
        ids = tokenizer.encode(text)
        size += len((text if begin_token else tokenizer.decode(ids[1:])).encode())
        for at in range(0 if begin_token else 1, len(ids), 10):
            window = [tokenizer.begin_id if begin_token else ids[at - 1], *ids[at : at + 10]]
            logits = model.logits(window[:-1]).double()
            nats += F.cross_entropy(logits, torch.tensor(window[1:]), reduction="sum").item()
            tokens += len(window) - 1
    score = stoker.evaluate(model, write_jsonl(tmp_path / "a.jsonl", texts), context=10, limit=3)
    assert (score.tokens, score.bytes) == (tokens, size)
    assert score.loss == pytest.approx(nats / tokens, rel=1e-6)
    assert score.perplexity == pytest.approx(math.exp(nats / tokens), rel=1e-5)
    assert score.bits_per_byte == pytest.approx(nats / size / math.log(2), rel=1e-6)
    with pytest.raises(StokerError, match="past the 24 positions"):
        stoker.evaluate(model, tmp_path / "a.jsonl", context=25)


def test_the_reported_validation_loss_is_that_of_the_tail(trained, story, tmp_path):
    text = story.read_bytes()
    (tmp_path / "tail.txt").write_bytes(text[int(0.9 * len(text)) :])
    score = stoker.evaluate(stoker.load(trained, device="cpu"), tmp_path / "tail.txt")
    assert (score.loss, score.bits_per_byte) == pytest.approx((trained.val_loss, trained.val_bits_per_byte), rel=1e-5)


@pytest.mark.parametrize("documents", [1, 25])
def test_the_standard_error_is_the_jackknifes(documents, tmp_path):
    """Over documents, or with few of those over windows."""
    texts = [prose(seed, 2 + seed % 3 if documents > 1 else 40) for seed in range(documents)]
    tokenizer = train_bpe(texts, 300, True)
    model, units = LanguageModel(random_model(small_spec("gpt2", vocab_size=300)), tokenizer), {}
    for number, ids in enumerate(map(tokenizer.encode, texts)):
        for at in range(0, len(ids), 10):
            window = ids[at : at + 10]
            nats = F.cross_entropy(
                model.logits([tokenizer.begin_id, *window[:-1]]), torch.tensor(window), reduction="sum"
            )
            sums = torch.tensor(
                [nats, len(window), sum(len(tokenizer.token_bytes(token)) for token in window)]
            ).double()
            unit = number if documents > 1 else at
            units[unit] = units.get(unit, 0) + sums
    table = torch.stack(list(units.values()))
    without = table.sum(0) - table
    errors = (without[:, :1] / without[:, 1:]).std(0, correction=0) * math.sqrt(len(table) - 1)
    score = stoker.evaluate(model, write_jsonl(tmp_path / "a.jsonl", texts), context=10)
    assert [score.loss_stderr, score.bits_per_byte_stderr * math.log(2)] == pytest.approx(errors.tolist(), rel=0.03)


def test_a_model_in_training_mode_is_scored_without_dropout_and_left_as_it_was(tmp_path):
    texts = [prose(seed, 9) for seed in range(3)]
    model = LanguageModel(random_model(small_spec("gpt2", vocab_size=300, dropout=0.5)), train_bpe(texts, 300, True))
    expected = stoker.evaluate(model, write_jsonl(tmp_path / "a.jsonl", texts))
    modes = []
    model.transformer.blocks[0].register_forward_pre_hook(lambda block, _: modes.append(block.training))
    model.network.train()
    assert stoker.evaluate(model, tmp_path / "a.jsonl") == expected
    assert set(modes) == {False}
    assert model.network.training
