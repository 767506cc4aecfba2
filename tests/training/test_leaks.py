"""What a run is scored on stays out of what it trains on. Random words mark each text, and are sought in the tokens."""

import json
import random
import shutil

import numpy as np
import pytest

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset, show
from stoker.data.packing import Examples
from stoker.interop.huggingface import write_folder
from stoker.tokenizer import train_bpe
from stoker.training.data_source import replay_data
from stoker.training.leaks import ScoredFiles
from stoker.training.resolve import _Resolver
from stoker.training.settings import RunSettings
from support import outcome, prose, random_weights, small_spec, snapshot, write_jsonl, write_rows

QUICK = {"train.device": "cpu", "train.batch_size": 2, "eval.samples": 0, "report.tensorboard": False}
QUICK |= {"report.vitals_every": 1000, "tasks.max_tokens": 1}
SYSTEM = {"role": "system", "content": "The stoker feeds the boiler. A fireman counts every valve. Nobody hears it."}
OPENING = "The engine watches a gauge. Her brother polishes the night train at dawn. Old Zoë forgets wet coal. "


def words(seed, count):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("abcdefghiklmnoprstuvw", k=8)) for _ in range(count))


def chat(seed):
    question, reply = words(seed, 2), OPENING + words(1000 + seed, 2)
    return {"messages": [SYSTEM, {"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = train_bpe([prose(0, 200), "System:\nUser:\nAssistant:\n" * 9], 380, True)
    spec = small_spec("llama", vocab_size=tokenizer.vocab_size, context=192, layers=1)
    write_folder(Bundle(spec, random_weights(spec), tokenizer), path := tmp_path_factory.mktemp("leaks") / "model")
    return path


def train(sources, out, model, steps=1, **options):
    return stoker.train(sources, out, base=model, steps=steps, settings=QUICK, **options)


def text_of(data, side):
    return "\n".join(data.tokenizer.decode(ids.tolist()) for ids in getattr(data, side).documents())


def trained_on(run):
    """The run's own training text, and that of its replay."""
    run = RunFolder(run)
    replay = replay_data(RunSettings.parse(run.read()["settings"]), run)
    return text_of(Dataset(run.data), "train"), replay and text_of(replay, "train")


def found(texts, haystack):
    """How many of the texts are there, by their words but for the two at the ends."""
    return sum(any(word in haystack for word in text.split()[1:-1]) for text in texts)


@pytest.mark.parametrize("prepared", [False, True])
def test_validation_text_stays_out_of_the_replay(model, tmp_path, capsys, prepared):
    own, other, held = ([words(first + n, 30) for n in range(12)] for first in (0, 100, 200))
    held.append(words(300, 3))
    book = "\n".join([words(400, 40), held[0], words(401, 40)])
    source = write_jsonl(tmp_path / "all.jsonl", [*own, *other, *held[1:], book])
    if prepared:
        more = write_jsonl(tmp_path / "more.jsonl", [words(500, 50)])
        source = tmp_path / stoker.prepare([f"{source}@3", f"{more}@1"], tmp_path / "data", tokenizer=str(model)).path
        before = snapshot(source)
    val, run = write_jsonl(tmp_path / "val.jsonl", held), tmp_path / "run"
    result = train(write_jsonl(tmp_path / "own.jsonl", own), run, model, val=val, replay=source)
    assert "out of --replay: they repeat the validation text" in capsys.readouterr().err
    replay = Dataset(run / "data" / "replay")
    assert found(held, trained_on(run)[1]) == 0
    assert (
        found([*own, *other, words(400, 40), words(401, 40)], text_of(replay, "train") + text_of(replay, "val")) == 26
    )
    if prepared:
        assert snapshot(source) == before
        assert sum(each.tokens for each in replay.mixture) == len(replay.train)
    else:
        listed = map(json.loads, b"".join(show(replay.folder)).splitlines())
        assert found(held, " ".join(line["text"] for line in listed if line["split"] == "train")) == 0
    shutil.rmtree(run / "data")
    assert train(tmp_path / "own.jsonl", run, model, val=val, replay=source) == result
    assert Dataset(run / "data" / "replay").identity == replay.identity


def test_held_out_chats_stay_out_of_a_replay_that_shares_their_wording(model, tmp_path):
    own = write_rows(tmp_path / "own.jsonl", [chat(seed) for seed in range(20)])
    train(own, tmp_path / "run", model, replay=write_rows(tmp_path / "all.jsonl", [chat(n) for n in range(90)]))
    held_out, replay = text_of(Dataset(tmp_path / "run" / "data"), "val"), Dataset(tmp_path / "run/data/replay")
    held = {seed for seed in range(20) if words(seed, 2) in held_out}
    kept = {seed for seed in range(90) if words(seed, 2) in text_of(replay, "train")}
    assert held and not held & kept
    assert kept | held | {seed for seed in range(90) if words(seed, 2) in text_of(replay, "val")} == set(range(90))
    for ids, targets in Examples(replay.train, 192):
        assert replay.tokenizer.decode(targets[targets >= 0].tolist()).strip().startswith(OPENING)
        assert (ids[1:] == targets[:-1])[targets[:-1] >= 0].all() and np.any(targets < 0)


@pytest.fixture
def project(tmp_path):
    """A folder with notes, a task, and a text to measure forgetting on: each of those as itself, and as a copy."""
    (folder := tmp_path / "project").mkdir()
    general, questions = "\n".join(words(50 + n, 20) for n in range(3)), [words(60 + n, 6) for n in range(4)]
    write_jsonl(folder / "notes.jsonl", [words(n, 30) for n in range(15)] + [f"{words(70, 30)}\n{general}"])
    (folder / "general.txt").write_text(general)
    task = write_rows(folder / "task.jsonl", [{"context": each, "continuation": "e"} for each in questions])
    (folder / "copy.jsonl").write_bytes(b"\xef\xbb\xbf" + task.read_bytes().replace(b"\n", b"\r\n"))
    return folder, [*general.split("\n"), *questions]


def test_a_task_and_general_text_among_the_sources_stay_out(model, project, tmp_path, capsys):
    folder, scored = project
    val = write_jsonl(tmp_path / "val.jsonl", [words(80, 40)])
    options = {"task": folder / "task.jsonl", "general": folder / "general.txt", "replay": folder, "val": val}
    result = train(folder, tmp_path / "run", model, **options)
    said = capsys.readouterr().err
    for subject in ("the training data", "--replay"):
        assert f"copy.jsonl and 1 other file out of {subject}: the run is scored on it, as --task" in said
        assert f"general.txt out of {subject}: the run is scored on it, as --general" in said
    own, replay = trained_on(tmp_path / "run")
    assert found(scored, own + replay) == 0
    assert found([words(n, 30) for n in (*range(15), 70)], own) == 16
    assert train(folder, tmp_path / "run", model, **options) == result
    with pytest.raises(StokerError, match=r"task\.jsonl is scored as --task, so it cannot be trained on"):
        train(options["task"], tmp_path / "refused", model, task=options["task"])
    assert not (tmp_path / "refused").exists()


def test_a_run_that_began_with_scored_text_in_its_data_continues_with_it(model, project, tmp_path, monkeypatch, capsys):
    """Earlier versions left nothing out, and their records do not speak of it."""
    sources, general = [project[0] / "notes.jsonl", project[0] / "general.txt"], project[0] / "general.txt"
    with monkeypatch.context() as patch:
        patch.setattr(ScoredFiles, "leave_out", lambda self: None)
        patch.setattr(_Resolver, "_without", lambda self, data, *_: data)
        train(sources, tmp_path / "run", model, steps=2, general=general)
    run, expected = RunFolder(tmp_path / "run"), outcome(tmp_path / "run")
    run.write({key: value for key, value in run.read().items() if key not in ("left_out", "removed_passages")})
    run.discard_after(1)
    shutil.rmtree(run.data)
    train(sources, run.path, model, steps=2, general=general)
    assert outcome(run.path) == expected
    assert "general.txt in the training data, so its score as --general is too good" in capsys.readouterr().err


def test_documents_among_chats_lose_only_the_passage(model, tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    held, around = words(2000, 30), [words(2001, 30), words(2002, 30)]
    write_rows(folder / "chats.jsonl", [chat(seed) for seed in range(6)])
    write_jsonl(folder / "notes.jsonl", [held, "\n".join([around[0], held, around[1]]), words(2003, 30)])
    (tmp_path / "general.txt").write_text(held)
    val = write_rows(tmp_path / "val.jsonl", [chat(50)])
    train(folder, tmp_path / "run", model, val=val, general=tmp_path / "general.txt")
    data = Dataset(tmp_path / "run" / "data")
    assert sorted(data.train.is_text()) == [False] * 6 + [True] * 2
    learnt = "".join(data.tokenizer.decode(ids[ids >= 0].tolist()) for _, ids in Examples(data.train, 192))
    assert found([held], learnt) == 0
    assert all(text[9:-9] in learnt for text in [*around, words(2003, 30)])
    assert learnt.count(OPENING) == 6 and SYSTEM["content"] not in learnt


def test_the_field_flags_reach_the_replay_and_the_general_text(model, tmp_path):
    def rows(name, first):
        records = [{"left": words(first + n, 20), "right": words(first + 50 + n, 20)} for n in range(9)]
        return write_rows(tmp_path / name, records)

    data = (
        tmp_path
        / stoker.prepare(write_jsonl(tmp_path / "a.jsonl", [words(0, 200)]), tmp_path / "d", tokenizer=str(model)).path
    )
    others = {"replay": rows("replay.jsonl", 100), "general": rows("general.jsonl", 200)}
    result = train(data, tmp_path / "run", model, field={"text": "left"}, ignore_field=["right"], **others)
    replay = Dataset(tmp_path / "run" / "data" / "replay")
    texts = text_of(replay, "train") + text_of(replay, "val")
    assert [found([words(first + n, 20) for n in range(9)], texts) for first in (100, 150)] == [9, 0]
    assert "general" in result.changes


def test_a_task_among_the_prompts_stays_out(model, tmp_path):
    (folder := tmp_path / "prompts").mkdir()
    for name, seeds in (("train", range(8)), ("test", range(8, 11))):
        write_rows(folder / f"{name}.jsonl", [{"question": words(seed, 3), "answer": "4"} for seed in seeds])
    settings = QUICK | {"reinforce.group": 2, "reinforce.max_tokens": 2}
    stoker.train(
        folder, tmp_path / "run", base=model, steps=1, reward="answer", task=folder / "test.jsonl", settings=settings
    )
    data = Dataset(tmp_path / "run" / "data")
    prompts = text_of(data, "train") + text_of(data, "val")
    assert [found([words(seed, 3)], prompts) for seed in range(11)] == [1] * 8 + [0] * 3
