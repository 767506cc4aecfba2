"""A model is prompted as it was trained."""

import pytest
from transformers import AutoTokenizer

import stoker
from support import exhaustive, prose, write_jsonl


@pytest.mark.parametrize("begins", [True, exhaustive(False)])
def test_prompts_have_the_begin_token_if_every_sequence_had(begins, tmp_path):
    source = write_jsonl(tmp_path / "texts.jsonl", [prose(seed, 8) for seed in range(30)])
    settings = {"train.begin_sequences": begins, "train.batch_size": 2, "eval.samples": 0, "report.tensorboard": False}
    run = stoker.train(source, tmp_path / "run", preset="tiny", steps=1, tokenizer="char", settings=settings)
    tokenizer = stoker.load(run.path).tokenizer
    expected = [tokenizer.begin_id] * begins + tokenizer.encode("The")
    assert tokenizer.encode_prompt("The") == expected
    assert AutoTokenizer.from_pretrained(stoker.export(run.path, tmp_path / "out"))("The").input_ids == expected
