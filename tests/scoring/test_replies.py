"""The loss on held-out chats is that of training's validation, and that of the replies' own logits."""

import json
import math
from pathlib import Path

import pytest

import stoker
from stoker.scoring.fewshot import TaskDataset
from stoker.scoring.settings import TaskSettings
from support import prose, run_cli, write_jsonl, write_rows

SETTINGS = {"model": {"layers": 1, "width": 32, "heads": 2, "context": 96}, "eval.samples": 0, "train.device": "cpu"}
SETTINGS |= {"report.tensorboard": False, "train.batch_size": 4}


def chat(seed):
    turns = [{"role": role, "content": prose(4 * seed + at, 1)} for at, role in enumerate(["user", "assistant"] * 2)]
    return {"messages": turns[: 2 + 2 * (seed % 2)]}


def write_side(folder, seeds):
    folder.mkdir()
    write_rows(folder / "chats.jsonl", map(chat, seeds))
    write_rows(folder / "pairs.jsonl", [{"prompt": f"Word {seed}:", "completion": prose(seed, 1)} for seed in seeds])
    write_jsonl(folder / "notes.jsonl", [prose(1000 + seed, 12) for seed in seeds[:3]])
    return folder


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replies")
    return write_side(folder / "train", range(20)), write_side(folder / "val", range(50, 56))


@pytest.fixture(scope="module")
def tuned(sides):
    train, val = sides
    return stoker.train(train, train.parent / "run", val=val, preset="tiny", steps=3, vocab_size=300, settings=SETTINGS)


def test_a_folder_of_both_kinds_scores_as_it_did_in_validation(tuned, sides):
    score = stoker.evaluate(tuned, sides[1], device="cpu")
    assert score.scope == "replies and text"
    assert (score.loss, score.bits_per_byte) == pytest.approx((tuned.val_loss, tuned.val_bits_per_byte), rel=1e-5)


def test_only_the_reply_and_its_end_are_scored(tuned):
    model, (asked, reply) = stoker.load(tuned, device="cpu"), chat(50)["messages"]
    prompt = model.tokenizer.encode_chat([asked])
    ids = [*prompt, *model.tokenizer.encode(reply["content"]), model.tokenizer.end_id]
    logprobs = model.logits(ids[:-1]).double().log_softmax(-1)
    nats = -sum(logprobs[at - 1, ids[at]].item() for at in range(len(prompt), len(ids)))
    written = model.tokenizer.decode(ids) + "\n\n"
    renamed = {
        "ask": asked["content"],
        "said": reply["content"],
        "gloss": "A remark of many words that is no part of it.",
    }
    for record, options in [
        (chat(50), {}),
        ({"text": written}, {}),
        (renamed, {"field": {"prompt": "ask", "response": "said"}, "ignore_field": ["gloss"]}),
    ]:
        score = stoker.evaluate(model, [record], **options)
        assert (score.scope, score.tokens) == ("replies", len(ids) - len(prompt))
        assert score.bits_per_byte == pytest.approx(nats / math.log(2) / len(reply["content"].encode()), rel=1e-5)
    assert stoker.evaluate(model, [chat(50)], format="text").scope == "text"


def test_models_side_by_side_score_the_same_bytes(tuned, sides, tmp_path):
    """The first has neither a chat template nor an end token."""
    (tmp_path / "text.txt").write_text(prose(0, 80), encoding="utf-8")
    options = {"preset": "tiny", "steps": 1, "vocab_size": 270, "settings": SETTINGS}
    base = stoker.train(tmp_path / "text.txt", tmp_path / "base", **options)
    chats = write_rows(tmp_path / "chats.jsonl", map(chat, (50, 52)))
    done = run_cli("eval", Path(base), Path(tuned), "--text", chats, "--json")
    assert done.returncode == 0, done.stderr
    size = sum(len(chat(seed)["messages"][1]["content"].encode()) for seed in (50, 52))
    assert [each["bytes"] for each in json.loads(done.stdout)["models"]] == [size, size]
    assert "⟦" + chat(50)["messages"][1]["content"].strip() in done.stderr


def test_a_prompt_that_fills_the_context_is_refused(tuned):
    with pytest.raises(stoker.StokerError, match="prompt alone fills"):
        stoker.evaluate(tuned, [chat(50)], context=4)


def test_a_task_takes_field_flags_and_shows_its_first_row(tuned, tmp_path):
    row = {"ask": "Who feeds it?", "gloss": "A remark of many words that is no part of it.", "answer": "The stoker"}
    task = write_rows(tmp_path / "task.jsonl", [row])
    with pytest.raises(stoker.StokerError, match="gloss"):
        stoker.evaluate(tuned, task=task, field={"question": "ask"})
    flags = ["--task", task, "--field", "question=ask", "--ignore-field", "gloss", "--max-tokens", "2"]
    done = run_cli("eval", Path(tuned), *flags)
    assert done.returncode == 0 and "Question: Who feeds it?" in done.stderr and "answer: stoker" in done.stderr


def test_a_rows_system_message_and_earlier_turns_reach_the_model(tuned, tmp_path):
    tokenizer, row = stoker.load(tuned).tokenizer, {"question": "Who feeds it?", "answer": "The stoker"}
    for more in ({"system": "Be brief."}, {"history": [["Hello.", "Be brief."]]}):
        dataset = TaskDataset(write_rows(tmp_path / "task.jsonl", [row | more]), TaskSettings(max_tokens=2))
        assert "Be brief." in tokenizer.decode(dataset.prompts(tokenizer, 96)[0])
