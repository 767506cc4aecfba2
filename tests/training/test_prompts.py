"""Files of prompts, the reward's view of them, and a teacher's answers to them."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker.data import DataSettings
from stoker.engine import Engine
from stoker.interop import open_model
from stoker.training.data_source import SourcePaths
from stoker.training.methods.distill import answers
from stoker.training.methods.grpo.rewards import Reward, hold_out
from stoker.training.prompts import Prompt, PromptFiles, PromptRecord
from support import prose, read_jsonl

USER = [{"role": "user", "content": "1+1?"}]
PROMPT = Prompt("a.jsonl, line 2", USER, False, {"prompt": "1+1?", "Final Answer": 2, "answer": "Add.\n#### 1,000"})
ANSWERS = {"distill.answers": 2, "distill.answer_tokens": 12, "distill.answer_stop": "e", "train.device": "cpu"}
ANSWERS |= {"eval.samples": 0, "report.tensorboard": False}


@pytest.fixture
def read(trained, tmp_path):
    def read(name, content, template=None, **settings):
        tokenizer = open_model(trained).tokenizer
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        tokenizer = tokenizer.with_chat_template(template) if template else tokenizer
        return PromptFiles(SourcePaths(tmp_path / name), tmp_path / "out", DataSettings(**settings)).read(tokenizer)[0]

    return read


@pytest.mark.parametrize(
    ("name", "content", "is_chat"),
    [
        ("a.jsonl", {"prompt": "1+1?", "answer": "2"}, False),
        ("a.json", [{"Question": "1+1?", "answer": "2"}], False),
        ("a.csv", "\ufeffproblem;answer\r\n1+1?;2\r\n", False),
        ("a.jsonl", {"prompt": USER, "answer": "2"}, True),
        ("a.jsonl", {"messages": [*USER, {"role": "assistant", "content": "2"}]}, True),
        ("a.jsonl", {"conversations": [{"from": "human", "value": "1+1?"}], "answer": "2"}, True),
    ],
)
def test_the_usual_shapes(read, name, content, is_chat):
    (prompt,) = read(name, content)
    assert (prompt.messages, prompt.is_chat, prompt.fields["answer"]) == (USER, is_chat, "2")


def test_lines_of_text_a_named_field_and_a_chat_template(read):
    assert [each.text for each in read("a.txt", "one\r\n\r\ntwo \r\n")] == ["one", "two "]
    assert read("a.jsonl", {"sum": "1+1?", "prompt": "no"}, text_field="sum")[0].messages == USER
    template = "{% for m in messages %}{{ m['content'] }}{% endfor %}"
    assert read("a.txt", "one", template)[0].is_chat
    assert not read("a.txt", "one", template, format="completion")[0].is_chat


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"sum": "1+1", "unit": "kg"}, "line 1, has no prompt. Its fields are: sum"),
        ({"prompt": " "}, "line 1, has an empty prompt"),
        ({"messages": [{"role": "wizard", "content": "1+1"}]}, "unknown role 'wizard'"),
        ({"messages": [{"role": "system", "content": "Be brief."}]}, "line 1, has no message from the user"),
    ],
)
def test_bad_prompts(read, record, message):
    with pytest.raises(stoker.StokerError, match=message):
        read("a.jsonl", record)


def test_no_prompt_is_on_both_sides():
    problems = [PromptRecord(PROMPT, [number % 50]) for number in range(150)]
    train, val = hold_out(problems, [], 0.1)
    assert (len(train), len(val)) == (135, 5)
    assert not {ids[0] for _, ids in train} & {ids[0] for _, ids in val}
    assert hold_out(problems, val, 0.1) == (train, val)
    with pytest.raises(stoker.StokerError, match="No prompt is left"):
        hold_out(problems[:1], [], 0.1)


def test_a_reward_gets_the_fields_that_it_names():
    assert Reward("f", lambda p, c, final_answer, other=5: final_answer + other)(PROMPT, "") == 7
    assert Reward("f", lambda prompt, completion, **fields: len(fields))(PROMPT, "") == 2
    assert [Reward("answer")(PROMPT, text) for text in ("So it is 1000.", "So it is 100.")] == [1, 0]
    for number in (True, np.float32(1), torch.tensor(1.0)):
        assert Reward("f", lambda *_, number=number: number)(PROMPT, "") == 1


@pytest.mark.parametrize("nonsense", [None, "1", math.nan, -math.inf, [1.0], 1j, 10**400, torch.ones(2)], ids=type)
def test_a_reward_that_is_no_number(nonsense):
    with pytest.raises(stoker.StokerError, match=r"(?s)one finite number.*a.jsonl, line 2, and the completion 'two'"):
        Reward("f", lambda *_: nonsense)(PROMPT, "two")


@pytest.fixture
def questions(tmp_path):
    lines = dict.fromkeys(prose(seed, 1)[: 5 + seed % 9] for seed in range(40))
    (tmp_path / "prompts.txt").write_text("\n".join(lines), encoding="utf-8")
    return tmp_path / "prompts.txt"


def test_a_teacher_answers_once_even_if_interrupted(questions, trained, tmp_path, monkeypatch):
    def train(name, **more):
        return stoker.train(
            questions, tmp_path / name, preset="tiny", teacher=trained, steps=2, settings=ANSWERS | more
        )

    asked, generate, interrupt_at = [], Engine.generate, 2

    def counted(engine, prompts, samplings):
        if len(asked) == interrupt_at:
            asked.append([])
            raise KeyboardInterrupt
        asked.append(prompts)
        return generate(engine, prompts, samplings)

    monkeypatch.setitem(answers.PART_ANSWERS, "other", 16)
    monkeypatch.setattr(Engine, "generate", counted)
    with pytest.raises(KeyboardInterrupt):
        train("broken")
    with pytest.raises(stoker.StokerError, match=r"more than model\.vocab_size"):  # after the answers are written
        train("broken", **{"model.vocab_size": 8})
    train("broken")
    assert sum(map(len, asked)) == len(questions.read_text(encoding="utf-8").split("\n"))
    train("whole")
    for name in ("answers/train.jsonl", "latest/model.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_student_of_another_vocabulary_learns_the_teachers_own_words(questions, trained, tmp_path):
    options = {"preset": "tiny", "teacher": trained, "vocab_size": 270, "settings": ANSWERS | {"distill.answers": 1}}
    run = stoker.train(questions, tmp_path / "run", steps=2, **options)
    teacher, examples = stoker.load(trained), read_jsonl(Path(run, "answers/train.jsonl"))
    assert len(examples) > 5
    for each in examples:
        assert each["completion"] == teacher.generate(each["prompt"], temperature=0, max_tokens=12, stop="e")
    assert open_model(run).tokenizer.kind == "bpe"

    copy = {"base": run, "teacher": run, "steps": 1, "settings": {"distill.soft": 1, "base.compare": False}}
    stoker.train(Path(run, "answers/train.jsonl"), tmp_path / "copy", **copy)  # soft targets on packed examples
    assert abs(read_jsonl(tmp_path / "copy/metrics.jsonl")[0]["loss"]) < 1e-3

    shutil.rmtree(Path(run, "answers"))  # the prepared data is all that the run needs now
    assert stoker.train(questions, run, steps=3, **options).steps == 3


def test_a_teacher_that_never_stops(questions, trained, tmp_path):
    settings = ANSWERS | {"distill.answer_stop": "never", "distill.answer_tokens": 2}
    with pytest.raises(stoker.StokerError, match="did not end within 2 tokens"):
        stoker.train(questions, tmp_path / "run", preset="tiny", teacher=trained, steps=2, settings=settings)
    assert not (tmp_path / "run").exists()
