"""Content is used, metadata is passed over, and what could be read in two ways stops the command by name."""

import csv
import json
import random
import string

import pyarrow
import pyarrow.parquet
import pytest

from stoker import StokerError
from stoker.corpus import find_files, read_items
from stoker.data import DataSettings
from stoker.records import Example, Reading
from stoker.records.values import strings
from stoker.scoring.tasks import read_task
from stoker.tokenizer import train_char
from stoker.training.data_source import SourcePaths
from stoker.training.prompts import PromptFiles
from support import prose, write_rows

USER, REPLY = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Zoë"}
SYSTEM = {"role": "system", "content": "Be brief."}
SENTENCE = "The stoker feeds the boiler all night long."
CALL = {"type": "function", "function": {"name": "find", "arguments": {"who": "stoker"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "Zoë"}
THINKING = REPLY | {"reasoning_content": "It is night."}


@pytest.fixture
def read(tmp_path):
    def items(rows, for_model=True, **flags):
        files = find_files([write_rows(tmp_path / "a.jsonl", rows if isinstance(rows, list) else [rows])])
        found = read_items(files, Reading.of(for_model=for_model, **flags))
        return [item if isinstance(item, Example) else "".join(item) for item in found]

    return items


def asked(text):
    return USER | {"content": text}


def said(text):
    return REPLY | {"content": text}


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]


SHAPES = [
    ({"messages": [USER, REPLY, USER]}, [USER, REPLY, USER], [1]),
    ({"messages": [REPLY, USER, REPLY]}, [REPLY, USER, REPLY], [2]),
    ({"messages": [USER, REPLY | {"weight": 0}, USER, REPLY | {"tool_calls": None}]}, [USER, REPLY] * 2, [3]),
    ({"messages": [USER, REPLY] * 2, "loss_mask": [0, 0, 0, 1]}, [USER, REPLY] * 2, [3]),
    ({"messages": [USER, REPLY | {"label": False}, USER, REPLY | {"rating": 0}]}, [USER, REPLY] * 2, [3]),
    ({"prompt": "Who?", "messages": str([USER, REPLY])}, [USER, REPLY], [1]),
    ({"system": "Be brief.", "conversations": share_gpt("human", "Who?", "gpt", "Zoë")}, [SYSTEM, USER, REPLY], [2]),
    ({"log": [USER, REPLY]}, [USER, REPLY], [1]),
    ({"custom_id": "a", "body": {"model": "m", "messages": [USER, REPLY]}}, [USER, REPLY], [1]),
    ({"messages": [USER], "response": "Zoë"}, [USER, REPLY], [1]),
    ({"conversation": [{"system": "Be brief.", "input": "Who?", "output": "Zoë"}]}, [SYSTEM, USER, REPLY], [2]),
    (
        {"contents": [{"role": "user", "parts": [{"text": "Who?"}]}, {"role": "model", "parts": [{"text": "Zoë"}]}]},
        [USER, REPLY],
        [1],
    ),
    ({"prompt": [USER, REPLY, USER], "completion": [REPLY]}, [USER, REPLY] * 2, [3]),
    ({"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])}, [USER, REPLY], [1]),
    ({"instruction": "Who?", "input": "", "output": "Zoë", "text": "## Who?\n## Zoë"}, [USER, REPLY], [1]),
    ({"instruction": "Who?", "output": "Zoë", "history": [["Who?", "Zoë"]]}, [USER, REPLY] * 2, [3]),
    ({"instruction": "A", "context": "B", "response": "Zoë", "category": "open qa"}, [asked("A\n\nB"), REPLY], [1]),
    ({"instruction": "Sum up", "text": SENTENCE, "output": "Zoë"}, [asked(f"Sum up\n\n{SENTENCE}"), REPLY], [1]),
    ({"instruction": "Add", "input": [1, 2], "output": {"sum": 3}}, [asked("Add\n\n[1, 2]"), said('{"sum": 3}')], [1]),
    ({"system": float("nan"), "instruction": "", "input": "Who?", "output": "Zoë"}, [USER, REPLY], [1]),
    ({" Question": "Who?", "ANSWER": 0}, [USER, said("0")], [1]),
    ({"user_question": "Who?", "model_answer": "Zoë"}, [USER, REPLY], [1]),
    ({"source": "Who?", "target": "Zoë"}, [USER, REPLY], [1]),
    ({"task": "Name the one who stokes", "response": "Zoë"}, [asked("Name the one who stokes"), REPLY], [1]),
    ({"instruction": "Run", "input": "a.py", "output": "Zoë"}, [asked("Run\n\na.py"), REPLY], [1]),
    ({"input": "2024-01-11", "output": "Zoë"}, [asked("2024-01-11"), REPLY], [1]),
    (
        {"prompt": "Who?", "output": [{"text": "Zoë", "type": "PER"}]},
        [USER, said('[{"text": "Zoë", "type": "PER"}]')],
        [1],
    ),
    ({"prompt": "Who?", "target": ["Zoë", "Bo"]}, [USER, said("Zoë\nBo")], [1]),
    ({"problem": "Who?", "solution": "Halve 12.", "answer": 2}, [USER, said("Halve 12.\n\n2")], [1]),
    ({"ctx": "Who?", "answers": ["Bo", "Zoë"], "correct": "B"}, [asked("Who?\n\nA. Bo\nB. Zoë"), said("B")], [1]),
    ({"conversations": ["Who?", "Zoë"], "source": "wiki"}, [USER, REPLY], [1]),
    ({"request": {"messages": [USER]}, "response": {"choices": [{"message": REPLY}]}}, [USER, REPLY], [1]),
    ({"messages": [USER, REPLY], "reasoning": "off", "posted": "January 11, 2024 at 10:00 AM"}, [USER, REPLY], [1]),
    ({"messages": [USER | {"sent": "Tue, 11 Jan 2024 10:00:00 GMT"}, REPLY | {"thinking": False}]}, [USER, REPLY], [1]),
    (
        {"messages": [USER, REPLY], "chat_template_kwargs": {"custom_instructions": "Be brief."}},
        [SYSTEM, USER, REPLY],
        [2],
    ),
    (
        {"prompt": "Who?", "response": "Zoë", "source": "Zoë Stoker, The Boiler and its Fire, Ely Press"},
        [USER, REPLY],
        [1],
    ),
    (
        {"sentence": "Who?", "option1": "Bo", "option2": "Zoë", "answer": "2"},
        [asked("Who?\n\n1. Bo\n2. Zoë"), said("2")],
        [1],
    ),
    (
        {"context": "Zoë", "messages": [USER, REPLY], "title": "New chat", "image": False},
        [asked("Who?\n\nZoë"), REPLY],
        [1],
    ),
    ({"messages": [USER | {"context": "Night", "device": "mobile app"}, REPLY]}, [asked("Who?\n\nNight"), REPLY], [1]),
    (
        {
            "prompt": "Who?",
            "response": "Zoë",
            "options": {"top_p": 0.9},
            "context": [7, 8],
            "reasoning": {"effort": "low"},
        },
        [USER, REPLY],
        [1],
    ),
    (
        {"messages": [USER, REPLY], "stats": {"judge": "gpt4o", "bucket": "b1"}, "code": 200, "notes": "a.txt"},
        [USER, REPLY],
        [1],
    ),
    (
        {"problem": "Who?", "generated_solution": "It is Zoë.", "expected_answer": "Zoë"},
        [USER, said("It is Zoë.")],
        [1],
    ),
    ({"q": "Who?", "a": "Zoë"}, [USER, REPLY], [1]),
    ({"user": "Who?", "assistant": "Zoë"}, [USER, REPLY], [1]),
    ({"question": "Who?", "answers": {"text": ["Zoë", "she"], "answer_start": [0, 4]}}, [USER, REPLY], [1]),
    ({"problem": "Who?", "solution": "It is Zoë.", "answer": "Zoë"}, [USER, said("It is Zoë.")], [1]),
    ({"question": "Who?", "explanation": "By the rota.", "answer": "Zoë"}, [USER, said("By the rota.\n\nZoë")], [1]),
    ({"question": "Who?", "choices": ["Bo", "Zoë"], "gold": 1}, [asked("Who?\n\n0. Bo\n1. Zoë"), said("1")], [1]),
    ({"Question": "Who?", "Complex_CoT": "It is night.", "Response": "Zoë"}, [USER, THINKING], [1]),
    ({"messages": [USER, REPLY | {"reasoning": "It is night."}]}, [USER, THINKING], [1]),
    ({"messages": [USER, said("It is night.") | {"channel": "analysis"}, REPLY]}, [USER, THINKING], [1]),
    (
        {"messages": [USER, said([{"type": "thinking", "thinking": "It is night."}, {"type": "text", "text": "Zoë"}])]},
        [USER, THINKING],
        [1],
    ),
    (
        {
            "messages": [
                USER,
                {"role": "assistant", "function_call": {"name": "find", "arguments": '{"who": "stoker"}'}},
            ]
        },
        [USER, CALLING],
        [1],
    ),
    (
        {
            "conversations": share_gpt(
                "human", "Who?", "function_call", json.dumps(CALL["function"]), "observation", "Zoë"
            )
        },
        [USER, CALLING, RESULT],
        [1],
    ),
    (
        {
            "messages": [
                USER,
                said([{"type": "tool_use", "name": "find", "input": {"who": "stoker"}}]),
                asked([{"type": "tool_result", "content": [{"type": "text", "text": "Zoë"}]}]),
                REPLY,
            ]
        },
        [USER, CALLING, RESULT, REPLY],
        [1, 3],
    ),
]


@pytest.mark.parametrize(("record", "messages", "replies"), SHAPES)
def test_shapes_of_chats(read, record, messages, replies):
    (example,) = read(record)
    assert (example.messages, example.replies, example.plain) == (messages, replies, False)
    assert read(example.record()) == [example]


def test_only_a_completion_has_no_template_unless_the_format_says_so(read):
    pair, answer = {"prompt": "Who?", "completion": "Zoë"}, {"question": "Who?", "answer": "Zoë"}
    assert read(pair)[0].record() == pair == read(answer, format="completion")[0].record()
    assert read(pair, format="chat")[0].record() == {"messages": [USER, REPLY]}
    assert read(answer, format="text") == ["Who?\n\nZoë"]


def test_a_columnar_file_does_not_mix_the_tools_of_its_rows(tmp_path):
    def row(name):
        tool = {"name": name, "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
        call = {"type": "function", "function": {"name": name, "arguments": {name: "x"}}}
        return {"messages": [USER, CALLING | {"tool_calls": [call]}], "tools": [{"type": "function", "function": tool}]}

    rows = [row("find"), row("feed")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [example.record() for example in read_items(find_files([tmp_path]), Reading())] == rows


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": [SYSTEM, USER]}, "has no reply"),
        ({"messages": []}, "has no reply"),
        ({"messages": [USER, {"role": "robot", "content": "Hi"}]}, "message 2, has the unknown role 'robot'"),
        ({"messages": [USER, {"role": "assistant", "tool_calls": [{"id": 1}]}]}, "call that names no function"),
        ({"messages": [asked([{"type": "image_url"}]), REPLY]}, "message 1, has a part of the type 'image_url'"),
        ({"messages": [USER, {"role": "assistant"}]}, "message 2, has no content"),
        ({"messages": [USER, REPLY] * 5001}, "10,002 messages, over the limit"),
        ({"question": "Who?"}, "is no chat.*Its fields are: question"),
        (7, "holds a JSON int"),
    ],
    ids=range(9),
)
def test_a_bad_record_goes_if_it_is_rare_and_stops_the_file_if_not(read, record, problem, capsys):
    good = {"messages": [USER, REPLY]}
    assert len(read([good, record, good])) == 2
    assert "Passed over 1 bad record" in capsys.readouterr().err
    with pytest.raises(StokerError, match=f"line 2, .*{problem}"):
        read([good, record, record])


def test_invalid_json_is_a_bad_row_unless_the_file_is_cut_off(see, tmp_path):
    lines = [json.dumps({"question": f"{n}?", "answer": "Zoë"}) for n in range(3)]
    (file := tmp_path / "a.jsonl").write_text("\n".join([lines[0], '{"question": oops}', *lines[1:]]))
    assert [line["text"] for line in see(file).dropped] == ['{"question": oops}']
    file.write_text("\n".join(lines)[:-4])
    with pytest.raises(StokerError, match="line 3, is not valid JSON"):
        see(file)


def published(n):
    """Records in the shapes of well-known data sets, each with what a model should read."""
    text, url = prose(n, 6), f"https://site.invalid/page/{n}"
    return {
        "fineweb": {
            "text": text,
            "id": f"<urn:uuid:{n:032x}>",
            "dump": "CC-MAIN-2024-10",
            "url": url,
            "date": "2024-02-20T21:11:13Z",
            "file_path": f"s3://commoncrawl/crawl-data/CC-MAIN-2024-10/segments/{n}/warc/a.warc.gz",
            "language": "en",
            "language_score": 0.9 + n / 1000,
            "token_count": 300 + n,
        },
        "dolma": {
            "id": f"{n:040x}",
            "text": text,
            "source": "common crawl",
            "added": "2023-04-07T22:53:56.233Z",
            "created": "2020-01-01T00:00:00Z",
            "metadata": {"title": prose(n + 50, 1), "url": url, "provenance": f"cc_en_head-{n}.json.gz:7"},
            "attributes": {"gopher": [[0, 5, 0.3]]},
            "version": "v1.7",
        },
        "pile": {"text": text, "meta": {"pile_set_name": ["Pile-CC", "PubMed Central", "Enron Emails"][n % 3]}},
        "stack": {
            "hexsha": f"{n + 10**30:040x}",
            "max_stars_repo_name": f"zoe/boiler-{n}",
            "max_stars_repo_licenses": ["MIT", "Apache-2.0"],
            "content": text,
            "avg_line_length": 30.5,
            "adult_content": False,
            "pages": n,
        },
        "orca": {"id": f"flan.{n}", "system_prompt": "Be brief.", "question": text, "response": "Zoë"},
        "hermes": {
            "conversations": [turn | {"weight": None} for turn in share_gpt("human", text, "gpt", "Zoë")],
            "source": "airoboros 2.2",
            "category": "general knowledge",
            "model_name": "GPT-4",
            "skip_prompt_formatting": False,
            "views": None,
            "created_by": f"Zoë Stoker {n}",
        },
    }


@pytest.mark.parametrize("for_model", [False, True])
@pytest.mark.parametrize("name", published(0))
def test_published_shapes_need_no_flag(read, name, for_model):
    for n, item in enumerate(read([published(n)[name] for n in range(12)], for_model)):
        if name in ("orca", "hermes"):
            assert [message["content"] for message in item.messages[-2:]] == [prose(n, 6), "Zoë"]
        else:
            assert item == prose(n, 6)


def test_the_parts_of_a_document(read):
    assert read({"id": 1, "text": SENTENCE, "title": "Night", "stars": 4}) == [f"Night\n\n{SENTENCE}"]
    assert read({"title": "The stoker", "text": SENTENCE, "summary": SENTENCE[4:30]}) == [SENTENCE]
    assert read({"text": SENTENCE, "html": f"<nav>Home</nav><p>{SENTENCE}</p>"}) == [SENTENCE]
    assert read({"text": SENTENCE, "title": "Night"}, text_field="text") == [SENTENCE]
    assert read([{"text": SENTENCE, "keep": False}, {"text": "Coal", "keep": True, "label": 0}]) == ["Coal"]
    both = {"english": SENTENCE, "german": "Der Heizer füttert die ganze Nacht den Kessel."}
    with pytest.raises(StokerError, match="--field text=english --field text=german, or --field prompt=english"):
        read(both)
    assert read(both, roles={"text": ["german", "english"]}) == [f"{both['german']}\n\n{SENTENCE}"]
    assert read(both, roles=["prompt=english", "response=german"])[0].texts() == list(both.values())


def test_text_beside_a_question(read):
    record = {"text": SENTENCE, "question": "Who?", "answer": "Zoë"}
    assert read(record, for_model=False) == [f"{SENTENCE}\n\nWho?\n\nZoë"]
    with pytest.raises(StokerError, match="--field context=text or --field text=text"):
        read(record)
    assert read(record, roles="context=text")[0].texts() == [f"Who?\n\n{SENTENCE}", "Zoë"]
    written_out = {"instruction": "Who?", "output": "Zoë", "text": "### Who?\n### Zoë"}
    assert read(written_out, for_model=False) == [written_out["text"]]


def test_a_short_field_is_content_if_only_it_tells_the_prompts_apart(read):
    words = {"cat": "chat", "dog": "chien", "coal": "charbon", "fire": "feu"}
    rows = [{"instruction": "Translate", "term": word, "output": french} for word, french in words.items()]
    with pytest.raises(StokerError, match="--field context=term"):
        read(rows)
    with pytest.raises(StokerError, match="--field context=country"):
        read([{"instruction": "Name its capital.", "country": name, "output": name[::-1]} for name in words])
    assert read(rows, roles={"context": "term"})[0].texts() == ["Translate\n\ncat", "chat"]


def test_a_label_of_numbers(read):
    def rows(prompt, reply):
        return [{"prompt": prompt(n), "response": reply(n), "label": n % 2} for n in range(8)]

    assert [each.texts()[1] for each in read(rows(lambda n: f"{n // 2}?", str))] == ["1", "3", "5", "7"]
    assert len(read(rows(str, lambda n: ["dull", "fine"][n % 2]))) == 8
    with pytest.raises(StokerError, match=r"'label' could say which replies to learn.*--field keep=label"):
        read(rows(str, str))
    assert len(read(rows(str, str), roles={"keep": "label"})) == 4
    assert len(read(rows(str, str), ignored=["label"])) == 8


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("should_train", True, False),
        ("train_on_turn", "yes", "no"),
        ("no_loss", False, True),
        ("is_masked", 0, 1),
        ("step_loss_mask", 1, 0),
        ("is_desirable", "True", "False"),
        ("feedback", "neutral", "bad"),
        ("thumbs", "up", "down"),
        ("label", 1, -1),
        ("weight", 0.5, 0),
    ],
)
def test_labels_by_any_name(read, name, good, bad):
    rows = [{"prompt": "Who?", "response": reply, name: label} for reply, label in (("Zoë", good), ("Bo", bad))]
    assert [example.texts()[1] for example in read(rows)] == ["Zoë"]
    assert read({"messages": [USER, REPLY | {name: bad}, USER, REPLY | {name: good}]})[0].replies == [3]


def test_a_class_or_a_score_is_no_verdict(read):
    assert (
        len(read([{"question": f"{n}?", "answer": "yes" if n % 2 else "no", "label": bool(n % 2)} for n in range(8)]))
        == 8
    )
    assert len(read([{"question": f"{n}?", "answer": n, "label": n % 3, "rating": n % 2} for n in range(8)])) == 8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("evidence", SENTENCE),
        ("topic", "who feeds the boiler at night"),
        ("constraint", "Answer in French"),
        ("source_text", "Q17"),
        ("config", "server { listen on port 80; }"),
        ("picks", ["Rome", "Paris"]),
    ],
)
@pytest.mark.parametrize("role", ["context", "reasoning", "explanation"])
def test_each_flag_that_a_refusal_names_settles_it(read, name, value, role):
    record = {"question": "Who?", "context": "Night", "answer": "Zoë", name: value}
    with pytest.raises(StokerError, match=f"--field {role}={name}.*--ignore-field {name}"):
        read(record)
    text = "".join(read(record, roles={role: name})[0].texts())
    assert all(part in text for part in strings(record))
    assert read(record, ignored=name)[0].texts() == ["Who?\n\nNight", "Zoë"]


def test_both_sides_of_a_pair_without_usual_names(read):
    phrases = {"Good morning": "Bonjour", "Thank you": "Merci", "See you later": "Salut"}
    for rows in (
        [{"customer": SENTENCE, "agent": prose(1, 2)}],
        [{"english": a, "french": b} for a, b in phrases.items()],
    ):
        with pytest.raises(StokerError, match="could be one document, or a prompt and its reply"):
            read(rows)


def test_short_content_under_other_names(read):
    with pytest.raises(StokerError, match="--field prompt=frage --field response=antwort"):
        read([{"frage": f"Was ist das Ding Nummer {n}?", "antwort": n} for n in range(5)])
    for values in (
        ["apple", "river", "coal", "night"],
        [f"2x + {n} = 9" for n in range(4)],
        ["use metric units only"] * 4,
    ):
        with pytest.raises(StokerError, match="--field context=given"):
            read([{"question": f"Is it {n}?", "given": value, "answer": "Yes"} for n, value in enumerate(values)])


def test_tools_on_the_system_message(read):
    (example,) = read({"messages": [SYSTEM | {"functions": '[{"name": "find"}]'}, USER, REPLY]})
    assert example.tools == [{"type": "function", "function": {"name": "find"}}]


def test_flags_that_make_no_sense():
    for roles, ignored, message in [
        ("hero=a", None, "The roles are"),
        ("a", None, "ROLE=NAME"),
        ("text=a", "A", "also"),
    ]:
        with pytest.raises(StokerError, match=message):
            Reading.of(None, roles, ignored)


CORES = {
    "documents": [["text"], ["content", "title"], ["story"]],
    "examples": [["messages"], ["instruction", "output"], ["question", "answer"], ["prompt", "completion"]],
    "tasks": [["question", "answer"], ["query", "target"]],
    "prompts": [["prompt"], ["question"], ["messages"]],
}
OTHERS = [
    "context",
    "input",
    "passage",
    "system",
    "hint",
    "notes",
    "summary",
    "details",
    "background",
    "body",
    "source",
]
OTHERS += ["task", "reason", "header", "agent"]


def generated(draw, use):
    """Records with random fields of content, some of which begin late; and each marker's field."""
    markers = {}

    def sentence(name):
        markers[marker := "".join(draw.choices(string.ascii_lowercase, k=12))] = name
        return f"The stoker feeds the {marker} boiler and then cleans the grate."

    def value(name):
        if name == "messages":
            return [asked(sentence(name)), *([said(sentence(name))] if use == "examples" else [])]
        text = sentence(name)
        return [text] if name == made_up[0] else {"part": text} if name == made_up[1] else text

    made_up = ["".join(draw.choices(string.ascii_lowercase, k=7)) for _ in range(3)]
    more = draw.sample(
        OTHERS + made_up + (["explanation", "reasoning"] if use == "examples" else []), draw.randint(0, 3)
    )
    fields = [(name, 0) for name in draw.choice(CORES[use])]
    fields += [(name, draw.choice([0] * 6 + [505]) if name not in ("source", "task", "reason") else 0) for name in more]
    draw.shuffle(fields)
    rows = []
    for n in range(510 if any(start for _, start in fields) else 4):
        rows.append({"id": n, "url": f"https://a.invalid/{n}", "score": draw.random(), "date": "2024-05-06"})
        rows[-1] |= {name: value(name) for name, start in fields if n >= start}
    return rows, markers


def saved(rows, path, draw):
    names = list(dict.fromkeys(name for row in rows for name in row))
    if (ending := draw.choice(["jsonl", "json", "csv", "parquet"])) == "jsonl":
        return write_rows(path.with_suffix(".jsonl"), rows)
    path = path.with_suffix(f".{ending}")
    if ending == "json":
        path.write_text(json.dumps(rows))
    elif ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({name: [row.get(name) for row in rows] for name in names}), path)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("use", CORES)
def test_every_marker_reaches_the_model_or_its_field_is_named(use, see, tmp_path):
    draw, tokenizer, refusals = random.Random(use), train_char([string.printable], False), 0
    for case in range(30):
        rows, markers = generated(draw, use)
        file = saved(rows, tmp_path / f"case{case}", draw)
        try:
            if use == "tasks":
                questions = read_task(file).questions
                text = repr([(each.history, each.prompt, each.answers) for each in questions])
            elif use == "prompts":
                prompts = PromptFiles(SourcePaths(file), tmp_path / "out", DataSettings()).read(tokenizer)[0]
                text = "\n".join(strings([prompt.messages for prompt in prompts]))
            else:
                text = see(file, clean="none").whole.replace("⟦", "")
        except StokerError as error:
            refusals += 1
            assert any(f"'{name}'" in str(error) and f"={name}" in str(error) for name in markers.values()), error
        else:
            assert not {name for marker, name in markers.items() if marker not in text}, rows[-1]
            assert "a.invalid" not in text and "2024-05-06" not in text
    assert refusals < 24
