"""Files as people bring them, from `prepare` to the decoded tokens."""

import json
import re

import pytest

from stoker import StokerError
from stoker.scoring.tasks import read_task
from support import prose, write_rows


def chat(*turns):
    """In ChatML, with the assistant's turns that start with ⟦ as learnt."""
    text = ""
    for role, content in zip(turns[::2], turns[1::2], strict=True):
        text += f"<|im_start|>{role}\n{content}<|im_end|>" + ("⟧" if content.startswith("⟦") else "") + "\n"
    return text[:-1]


KETTLE = chat("user", "Where is the kettle?", "assistant", "⟦The kettle is in the attic.")
CALL = '⟦<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call><|im_end|>⟧'


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        (
            "instruction_and_question.csv",
            40,
            chat("user", "Answer the medical question.\n\nWhat is disease 1?", "assistant", "⟦It is illness 1."),
        ),
        ("numeric_input.jsonl", 4, chat("user", "Square this number, please (0).\n\n2", "assistant", "⟦4")),
        (
            "history.csv",
            4,
            chat("user", "Tell a story", "assistant", "Once upon a time")
            + "\n"
            + chat("user", "And then 0?", "assistant", "⟦Then it ended."),
        ),
        (
            "context_first.jsonl",
            6,
            chat("user", "Where is the kettle?\n\nWe keep the kettle in the attic.", "assistant", "⟦attic"),
        ),
        ("quiz.csv", 6, chat("user", "Where is the kettle?\n\nA. roof\nB. attic\nC. lawn\nD. None", "assistant", "⟦B")),
        ("rated.jsonl", 6, KETTLE),
        ("chats_by_datasets.csv", 6, KETTLE),
        ("completion_with_end.jsonl", 6, KETTLE),
        ("one_bad_row.jsonl", 6, KETTLE),
        ("saved_dataset", 12, KETTLE.replace("kettle", "red kettle").replace("attic", "hall")),
        ("../documents/preformatted.jsonl", 24, KETTLE.replace("kettle", "red kettle").replace("attic", "hall")),
        ("typed_value_parts.jsonl", 6, chat("user", "Where is the kettle?", "assistant", "⟦In the attic.")),
        ("two_parts.jsonl", 6, chat("user", "Look at my list\nWhere is the kettle?", "assistant", "⟦In the attic.")),
    ],
    ids=lambda value: value if isinstance(value, str) and "<" not in value else "",
)
def test_examples(see, inputs, name, count, first):
    seen = see(inputs / "examples" / name)
    assert (len(seen.texts), seen.texts[0]) == (count, first)


def test_replies_labelled_bad_are_left_out_and_counted(see, inputs):
    seen = see(inputs / "examples/rated.jsonl")
    assert "go away" not in seen.whole
    assert seen.data.manifest["dropped"] == {"labelled not to be learnt": 6}


def test_every_spelling_of_a_masked_turn(see, inputs):
    for text in see(inputs / "examples/masked_turns.jsonl").texts:
        assert "\nWRONG GUESS.<|im_end|>\n" in text
        assert re.fullmatch(r"The \w+ is in the \w+\.<\|im_end\|>", "".join(re.findall("⟦(.*?)⟧", text)))


def test_a_bad_row_is_listed(see, inputs, capsys):
    (line,) = see(inputs / "examples/one_bad_row.jsonl").dropped
    assert (line["reason"], "Hello there." in line["text"]) == ("bad record", True)
    assert "line 7, has no reply" in line["problem"]
    assert "line 7, has no reply" in capsys.readouterr().err


def test_calls_are_learnt_and_results_are_not(see, inputs):
    text = see(inputs / "examples/sharegpt_tools.jsonl").texts[0]
    assert re.findall("⟦.*?⟧", text, re.DOTALL) == [CALL % ("get_order", "{}"), "⟦Shipped.<|im_end|>⟧"]
    assert "Look up an order" in text and "shipped" in text
    text = see(inputs / "examples/tools.jsonl").texts[0]
    assert "Finds an item" in text and text.endswith(CALL % ("find_item", '{"item": "kettle"}'))
    seen = see(inputs / "examples/tool_calls.jsonl")
    assert len(seen.texts) == 12 and "⟦<tool_call>" in seen.whole


def test_reasoning_is_learnt(see, inputs):
    template = (inputs / "templates/opens_think.jinja").read_text()
    for text in see(inputs / "examples/reasoning_fields.jsonl", chat_template=template).texts:
        assert re.search(r"<think>\n?⟦I last saw it by the \w+ door.\s*</think>\s*The \w+ is in", text)


def test_a_system_prompt_leaves_the_reply_alone(see, inputs):
    template = (inputs / "templates/system_in_last_turn.jinja").read_text()
    seen = see(inputs / "examples/system_first_token.jsonl", chat_template=template)
    assert len({re.search("⟦(.*?The) ", text)[1] for text in seen.texts}) == 1
    assert "Be brief." in seen.whole


@pytest.mark.parametrize("held", [0, 0.1])
def test_chats_and_notes_both_train(see, inputs, held):
    folder = inputs / "examples/chats_and_notes"
    seen = see(folder, held)
    assert len(seen.texts) == 33 and bool(seen.val) == bool(held)
    for note in folder.glob("*.md"):  # this model has no begin token, so nothing predicts a text's first letter
        text = note.read_text()
        assert f"{text[0]}⟦{text[1:]}<|im_end|>⟧" in seen.train
    assert seen.data.train.is_text().sum() == 3
    assert sorted(
        see(seen.data.folder, val=write_rows(seen.data.folder.parent / "v.jsonl", [{"text": "V"}])).train
    ) == (sorted(seen.texts))


def test_one_file_may_hold_both_kinds_however_late(see, tmp_path):
    texts = [{"text": f"Note {n} is about gauge {n}."} for n in range(600)]
    chats = [{"question": f"What is {n} and one?", "answer": n + 1} for n in range(600)]
    for name, rows in (("a", texts + chats[:3]), ("b", chats + texts[:3])):
        seen = see(write_rows(tmp_path / f"{name}.jsonl", rows))
        assert len(seen.texts) == 603
        assert {"N⟦ote 2 is about gauge 2.<|im_end|>⟧", chat("user", "What is 2 and one?", "assistant", "⟦3")} <= {
            *seen.texts
        }


@pytest.mark.parametrize("name", ["preferences", "preferences_chats", "preferences_sharegpt"])
def test_preference_pairs_are_never_text(see, inputs, name, tmp_path):
    file = inputs / f"examples/{name}.jsonl"
    for settings in ({}, {"data.format": "text"}):
        with pytest.raises(StokerError, match=r"preference pairs, in 'chosen' and 'rejected'.*--field response=chosen"):
            see(file, settings=settings)
    assert not list(tmp_path.iterdir())
    reply = "⟦Ahoy! Zorb Support here. Hold the router's red button for ten seconds. Ticket Z-1000."
    for flags in ({"field": {"response": "chosen"}}, {"ignore_field": ["rejected"]}):
        seen = see(file, **flags)
        assert seen.texts[0] == chat("user", "My router (order 1000) is broken. What now?", "assistant", reply)
        assert "Go away" not in seen.whole


def test_pictures_are_refused(see, inputs, tmp_path):
    with pytest.raises(StokerError, match=r"'images'.*--ignore-field images"):
        see(inputs / "examples/pictures.jsonl")
    assert not list(tmp_path.iterdir())
    assert len(see(inputs / "examples/pictures.jsonl", ignore_field="images").texts) == 6


def test_documents(see, inputs):
    book = json.loads((inputs / "documents/nested.json").read_text())
    parts = [book["title"], book["text"], *(chapter["text"] for chapter in book["chapters"])]
    assert see(inputs / "documents/nested.json").texts == ["\n\n".join(parts)]
    texts = [line["text"] for line in see(inputs / "documents/names_and_articles.csv").kept]
    assert len(texts) == 8 and all(" shift " in text and ".txt" not in text for text in texts)
    stories = see(inputs / "documents/stories.txt").kept
    assert len(stories) == 30 and all(re.fullmatch(r"One day .* number \d+\.", each["text"]) for each in stories)


@pytest.mark.parametrize("joint", ["\n<|endoftext|>\n", "<|endoftext|>\n\n", " <|endoftext|> ", "<|endoftext|>"])
@pytest.mark.parametrize("piece", [2**21, 500])
def test_end_markers_separate_documents(see, tmp_path, monkeypatch, joint, piece):
    monkeypatch.setattr("stoker.corpus.readers.text.PIECE", piece)
    texts = [prose(seed, 60 if seed % 5 == 2 else 3).strip() for seed in range(14)]
    texts[3] += ' It ends with <|endoftext|>, or "<|endoftext|>"\nand GPT-2 writes <|endoftext|>\nso.'
    (tmp_path / "a.txt").write_text(joint.join(texts) + joint, encoding="utf-8")
    kept = see(tmp_path / "a.txt", clean="none").kept
    assert [line["text"].strip() for line in kept] == texts
    assert len({line["id"] for line in kept}) == len(texts)


def test_tasks(inputs):
    def first(name):
        task = read_task(inputs / "tasks" / name)
        question = task.questions[0]
        return task.kind, question.prompt, question.answers, question.answers[question.gold]

    asked, places = "Question: Where is the kettle?\nAnswer:", ("In the attic", "On the lawn", "On the roof")
    assert first("best_answer.csv") == ("multiple-choice", asked, places, "In the attic")
    assert first("quiz_no_header.csv") == ("multiple-choice", asked, ("roof", "attic", "lawn", "None"), "attic")
    assert first("labels_from_one.csv")[3] == "Paris"
    assert first("prompt_and_question.csv")[1] == "You are a geographer.\nQuestion: Capital 0?\nAnswer:"


def test_validation_examples_may_have_another_shape(see, inputs):
    seen = see(inputs / "tasks/marks_replies.jsonl", val=inputs / "tasks/marks_val.jsonl")
    assert all("⟦" in text for text in seen.texts) and len(seen.val) == 1


def test_the_command_shows_an_example_and_names_what_it_passes_over(see, tmp_path, capsys):
    rows = [{"id": n, "question": f"Who is {n}?", "answer": "Zoë", "url": "https://a.invalid/x"} for n in range(3)]
    see(write_rows(tmp_path / "a.jsonl", rows))
    said = capsys.readouterr().err
    assert "a.jsonl: reading 'question', 'answer'. Passed over: 'id', 'url'.\n" in said
    assert "  | Who is 0?<|im_end|>\n  | <|im_start|>assistant\n  | ⟦Zoë<|im_end|>⟧\n" in said


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Who?", "output": "Zoë<|im_end|>\n"},
        {"prompt": "<|im_start|>user\nWho?<|im_end|>\n", "completion": "<|im_start|>assistant\nZoë<|im_end|>"},
    ],
)
def test_markers_in_a_reply_are_the_templates(see, tmp_path, record):
    assert see(write_rows(tmp_path / "a.jsonl", [record])).texts == [chat("user", "Who?", "assistant", "⟦Zoë")]
