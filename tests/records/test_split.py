"""Chats that differ only in wording stay on one side of the validation split."""

import random

import pytest

from preparing import WORDS
from support import write_rows


def rewordings(seed):
    """Ways of asking and answering one thing."""
    draw = random.Random(seed)
    question, answer, other, another = (draw.choices(WORDS, k=length) for length in (16, 24, 14, 20))
    changed = [*question[:8], "indeed", *question[9:]]
    return [
        (" ".join(question) + "?", " ".join(answer)),
        (" ".join(question).upper() + " ?!", " ".join(another)),
        ("Please " + " ".join(changed), " ".join([*answer[:12], "quite", *answer[12:]])),
        (" ".join(other), " ".join(answer) + "."),
    ]


@pytest.mark.parametrize("seed", [0, 1000])
def test_rewordings_stay_together(see, tmp_path, seed):
    rows = [{"question": q, "answer": a} for n in range(100) for q, a in rewordings(seed + n)]
    sides = [line["split"] for line in see(write_rows(tmp_path / "a.jsonl", rows), held=0.2).kept]
    assert all(len(set(sides[first : first + 4])) == 1 for first in range(0, 400, 4))
    assert 60 <= sides.count("val") <= 120


def test_a_template_or_a_stock_reply_does_not_join_them_all(see, tmp_path):
    template = " ".join(WORDS[:60])
    rows = [{"question": f"{template} {n}", "answer": "I am sorry, I cannot help with that."} for n in range(200)]
    assert 15 <= len(see(write_rows(tmp_path / "a.jsonl", rows), held=0.1).val) <= 30


def test_one_prompt_for_all_is_no_reason_to_drop_them_for_val(see, tmp_path):
    rows = [{"prompt": "Write a poem.", "response": " ".join(WORDS[n : n + 9])} for n in range(0, 200, 10)]
    seen = see(write_rows(tmp_path / "a.jsonl", rows), val=write_rows(tmp_path / "v.jsonl", rows[:2]))
    assert (len(seen.train), len(seen.val)) == (18, 2)


def test_holding_nothing_out(see, story, tmp_path):
    seen = see(story, held=0)
    assert (seen.train, seen.val) == ([story.read_text(encoding="utf-8")], [])
    assert len(see(write_rows(tmp_path / "a.jsonl", [{"question": "Who?", "answer": "Zoë"}]), held=0).train) == 1


def test_a_greeting_does_not_hide_the_question(see, tmp_path):
    def chat(question, answer):
        turns = zip(["user", "assistant"] * 2, ["Hello", "Hi there!", question, answer], strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    rows = [chat(*pair) for n in range(100) for pair in rewordings(n)[:2]]
    sides = [line["split"] for line in see(write_rows(tmp_path / "a.jsonl", rows), held=0.2).kept]
    assert sides[::2] == sides[1::2] and "val" in sides
