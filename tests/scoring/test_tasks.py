import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from stoker import StokerError
from stoker.corpus import find_files, read_items
from stoker.records import Reading
from stoker.scoring.fewshot import TaskDataset, read_task_datasets
from stoker.scoring.settings import TaskSettings
from stoker.scoring.tasks import read_task
from stoker.tokenizer import train_char
from support import write_rows

ASKED = [("Who feeds it?", ["Zoë", "a valve", "wet, black coal"], 0), ('What is "wet"?', ["fire", "air", "coal"], 2)]
ABC = "ABC"
SPELLINGS = {
    "foundry": lambda q, c, g: {"query": q, "choices": c, "gold": g},
    "hellaswag": lambda q, c, g: {"ind": 4, "ctx": q, "endings": c, "label": str(g)},
    "arc": lambda q, c, g: {"question": q, "choices": {"text": c, "label": list(ABC)}, "answerKey": ABC[g]},
    "arc-numbered": lambda q, c, g: {"question": q, "choices": {"text": c, "label": list("123")}, "answerKey": g + 1},
    "mmlu": lambda q, c, g: {"question": q, "subject": "x", "choices": c, "answer": g},
    "letters": lambda q, c, g: {"Question": q, **dict(zip(ABC, c, strict=True)), "Answer": ABC[g].lower()},
    "small-letters": lambda q, c, g: {"question": q, **dict(zip("abc", c, strict=True)), "answer": ABC[g]},
    "medqa": lambda q, c, g: {"question": q, "options": dict(zip(ABC, c, strict=True)), "answer_idx": ABC[g]},
    "from-one": lambda q, c, g: {"goal": q, **{f"Option {i}": t for i, t in enumerate(c, 1)}, "label": g + 1},
    "by-text": lambda q, c, g: {"prompt": q, "options": c, "correct answer": c[g]},
}


def as_csv(rows, delimiter=",", lists=json.dumps):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows({k: lists(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows)
    return text.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FORMATS = {
    "jsonl.gz": lambda rows: gzip.compress("\r\n".join(map(json.dumps, rows)).encode()),
    "json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1).encode("utf-16"),
    "csv": lambda rows: as_csv(rows, ";", repr).encode("utf-8-sig"),
    "tsv": lambda rows: as_csv(rows, "\t").encode(),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_in_every_format_is_the_same_task(spelling, tmp_path):
    for ending, write in FORMATS.items():
        (file := tmp_path / f"quiz.v2.{ending}").write_bytes(write([SPELLINGS[spelling](*row) for row in ASKED]))
        task = read_task(file)
        assert (task.name, task.kind) == ("quiz.v2", "multiple-choice")
        assert [(each.message, list(each.answers), each.gold) for each in task.questions] == ASKED


@pytest.mark.parametrize(
    ("row", "template", "kind", "prompt", "answers"),
    [
        ({"context": "It is", "continuation": "wet"}, None, "last-word", "It is", ["wet"]),
        ({"text": "It is\nso wet"}, None, "last-word", "It is\nso", ["wet"]),
        ({"text": "Good film", "label": "yes"}, None, "generated", "Good film", ["yes"]),
        ({"question": "{2}+2?", "answer": 0}, None, "generated", "Question: {2}+2?\nAnswer:", ["0"]),
        ({"prompt": "2+2=", "completion": "4"}, None, "generated", "2+2=", ["4"]),
        ({"a": 1, "b": 2, "answer": 3}, r"{a}+{b} in \boxed{}", "generated", r"1+2 in \boxed{}", ["3"]),
        ({"instruction": "Add", "input": "", "output": "3"}, None, "generated", "Question: Add\nAnswer:", ["3"]),
        (
            {"context": "Ann ran.", "question": "Who?", "answers": {"text": ["Ann", "she"], "answer_start": [0, 0]}},
            *(None, "generated", "Ann ran.\nQuestion: Who?\nAnswer:", ["Ann", "she"]),
        ),
        (
            {
                "question": {"stem": "Who?", "choices": [{"text": t, "label": t.upper()} for t in "ab"]},
                "answerKey": "A",
            },
            *(None, "multiple-choice", "Question: Who?\nAnswer:", ["a", "b"]),
        ),
        (
            {"query": "Who?", "choices": "['a' 'it\\'s \"b\" \"c\"'\n 'd']", "gold": 0},  # as NumPy prints a list
            *(None, "multiple-choice", "Who?", ["a", 'it\'s "b" "c"', "d"]),
        ),
    ],
)
def test_the_fields_decide_the_kind(row, template, kind, prompt, answers, tmp_path):
    task = read_task(write_rows(tmp_path / "a.jsonl", [row]), template)
    assert (task.kind, task.questions[0].prompt, list(task.questions[0].answers)) == (kind, prompt, answers)


def test_each_row_keeps_its_passage(tmp_path):
    rows = [{"query": "Who?", "context": passage, "answer": "Ann"} for passage in (None, "Ann ran.", "Who?")]
    task = read_task(write_rows(tmp_path / "a.jsonl", rows))
    assert [each.prompt for each in task.questions] == ["Who?", "Ann ran.\nWho?", "Who?"]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "Be brief", "instruction": "Translate", "input": "cat", "output": "chat"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"prompt": [{"role": "user", "content": "Hi"}], "completion": [{"role": "assistant", "content": "Hello"}]},
    ],
)
def test_a_chat_is_asked_as_fine_tuning_shows_it(row, tmp_path):
    (question,) = read_task(write_rows(tmp_path / "a.jsonl", [row])).questions
    turns = [{"role": "user", "content": question.message}, {"role": "assistant", "content": question.answers[0]}]
    (example,) = read_items(find_files([tmp_path / "a.jsonl"]), Reading())
    assert [*question.history, *turns] == example.messages


@pytest.mark.parametrize(
    ("row", "template", "stops"),
    [
        ({"context": "Ann ran.", "question": "Who?"}, None, ("\nQuestion:",)),
        ({"context": "Ann ran.", "question": "Who?"}, "{context}\nQ: {question}\nA:", ("\nQ:",)),
        ({"prompt": "Q: Who?\nAnswer:"}, None, ("\nQ:",)),
        ({"a": 1, "b": 2}, "{a}+{b}=", ()),
    ],
)
def test_a_reply_stops_at_another_question(row, template, stops, tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [row | {"answer": "Ann"}])
    assert TaskDataset(file, TaskSettings(template=template)).stops(None) == stops


def test_an_answer_names_a_numbered_column(tmp_path):
    row = {"question": "Who?", "option1": "Ann", "option2": "Bo", "option3": "Cy", "answer": 2}
    assert read_task(write_rows(tmp_path / "a.jsonl", [row])).questions[0].gold == 1


GOOD = {"query": "Who?", "choices": ["a", "b"], "gold": 0}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no records"),
        (["text"], "line 1, is not an object"),
        ([{"who": "a", "what": "b"}], "line 1, is not a task.*who, what"),
        ([GOOD, GOOD, GOOD | {"gold": 2}], "line 3, gives 2 as the right one of 2"),
        ([GOOD, GOOD | {"gold": -1}], "line 2, gives -1"),
        ([GOOD, GOOD | {"gold": None}], "line 2, has no value for 'gold'"),
        ([GOOD, GOOD | {"choices": ["a"]}], "line 2, needs a list of two or more"),
        ([GOOD, GOOD | {"choices": ["a", " "]}], "line 2, has an empty 'choices'"),
        ([GOOD | {"scene": "Ann ran into the hall."}], "'scene' may be part of the question.*--field context=scene"),
        ([{"question": "Who?", "choices": ["a", "b", "c"], "answer": n} for n in (1, 2)], "from 0 .* or from 1"),
        ([GOOD | {"story": "Both a and b came in."}], "'story' may be part of the question"),
        ([GOOD | {"image": "hall.png"}], "picture or a sound in 'image'"),
        ([{"question": "1+0?", "choices": ["1", "0"], "answer": "1"}], "index or its text"),
        ([{"question": " ", "answer": "a"}], "has an empty 'question'"),
        ([{"question": "Why?", "answer": ""}], "has an empty 'answer'"),
        ([{"messages": [{"role": "user", "content": "Hi"}]}], "line 1, has no reply"),
        ([{"messages": [{"role": r, "content": "Hi"} for r in ("user", "assistant", "user")]}], "must end with"),
        ([{"messages": [{"role": "cook", "content": "Hi"}]}], "line 1.*role 'cook'"),
    ],
)
def test_a_bad_row_is_named(rows, message, tmp_path):
    with pytest.raises(StokerError, match=message):
        read_task(write_rows(tmp_path / "a.jsonl", rows))


def test_the_public_tasks(shared_data):
    sizes = {"lambada_openai": 5153, "piqa": 1838, "arc_easy": 2376}
    for name, size in sizes.items():
        task = read_task(shared_data / "eval" / f"{name}.jsonl.xz")
        assert (task.kind, len(task.questions)) == ("last-word" if size == 5153 else "multiple-choice", size)


def test_examples_never_show_the_row_itself(tmp_path):
    rows = [{"question": f"{n}?", "answer": f"is {n}"} for n in (1, 2, 3, 3)]
    dataset = TaskDataset(file := write_rows(tmp_path / "a.jsonl", rows), TaskSettings(shots=2))
    for question, number in zip(dataset.questions, (1, 2, 3, 3), strict=True):
        *shown, last = dataset.prompt(question).split("\n\n")
        assert sorted(shown) == [f"Question: {n}?\nAnswer: is {n}" for n in (1, 2, 3) if n != number]
        assert last == f"Question: {number}?\nAnswer:"
    assert dataset.stops(None) == ("\n", "\nQuestion:")
    with pytest.raises(StokerError, match="--shots 3 is too many"):
        TaskDataset(file, TaskSettings(shots=3, examples=str(file)))


def test_a_chat_shows_examples_as_turns(tmp_path):
    turns = [("system", "Be brief"), ("user", "Two?"), ("assistant", "2")]
    chats = write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    examples = write_rows(tmp_path / "b.jsonl", [{"question": "One?", "answer": "1"}])
    dataset, tokenizer = (
        TaskDataset(chats, TaskSettings(shots=1, examples=str(examples))),
        train_char([bytes(range(128)).decode()], False),
    )
    (ids,) = dataset.prompts(tokenizer, 400)
    assert tokenizer.decode(ids) == "System: Be brief\n\nUser: One?\n\nAssistant: 1\n\nUser: Two?\n\nAssistant:"


def test_tasks_with_one_file_name_are_told_apart(tmp_path):
    for name in ("piqa", "arc"):
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "test.jsonl", [GOOD])
    datasets = read_task_datasets(
        [tmp_path / "piqa/test.jsonl", tmp_path / "arc/test.jsonl", tmp_path / "arc"], TaskSettings()
    )
    assert [dataset.name for dataset in datasets] == ["piqa/test", "arc/test", "arc"]
    assert read_task(tmp_path / "piqa/*.jsonl").name == "piqa"
