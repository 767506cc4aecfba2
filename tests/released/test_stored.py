"""What version 0.1.0 stored opens whole, and its commands carry on from it."""

import csv
import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import stoker
from released import cases
from released.comparing import assert_same_training
from support import assert_near, run_cli, snapshot


def output_of(*arguments):
    done = run_cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_behaves_as(path, expected):
    actual = cases.behaviour(path)
    assert actual["ids"] == expected["ids"]
    assert actual["chat_ids"] == expected["chat_ids"]
    assert_near(torch.tensor(actual["logits"]), torch.tensor(expected["logits"]), 1e-5, path)


def assert_holds(actual, expected):
    """Later versions may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value)
    elif isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_holds(one, other)
    else:
        assert actual == expected


def records(lines):
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize("name", ["text", "chats"])
def test_prepared_data_shows_its_documents_and_its_card(stored, name):
    expected = stored["data"][name]
    assert_holds(records(output_of("show", name)), records(expected["kept"]))
    assert_holds(records(output_of("show", name, "--dropped")), records(expected["dropped"]))
    assert output_of("show", name, "--card") == expected["card"]


@pytest.mark.parametrize("name", cases.DATA)
def test_preparing_again_finds_the_same_tokens(stored, name):
    before = snapshot(Path(name))
    result = stoker.prepare(out=name, **cases.DATA[name])
    assert_holds(asdict(result), stored["data"][name]["result"])
    assert snapshot(Path(name)) == before


@pytest.mark.parametrize("path", cases.MODELS)
def test_a_model_has_the_same_tokens_and_logits(stored, path):
    assert_behaves_as(path, stored["models"][path])


@pytest.mark.parametrize("path", ["finished", "chat-model", "adapter", "sharded/latest", *cases.QUANTIZED])
def test_a_model_is_the_same_after_export(stored, path):
    stoker.export(path, "exported", format="stoker")
    assert_behaves_as("exported", stored["models"][path])


def test_an_adapter_opens_without_the_model_that_it_came_from(stored):
    Path("finished").rename("elsewhere")
    assert_behaves_as("adapter", stored["models"]["adapter"])


@pytest.mark.parametrize("runs", [["finished"], ["adapter"], ["interrupted-lora"], ["sharded", "finished"]], ids=str)
def test_the_report_is_written(stored, runs):
    output_of("report", *runs, "--out", "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<svg" in page
    assert all(run in page for run in runs)


@pytest.mark.parametrize("name", ["finished", "chat-model", "adapter"])
def test_the_command_of_a_finished_run_trains_no_further(stored, name):
    before = snapshot(Path(name, "checkpoints"))
    assert cases.train(name, cases.RUNS[name]) == stored["runs"][name]
    assert snapshot(Path(name, "checkpoints")) == before


@pytest.mark.parametrize("name", cases.INTERRUPTED)
def test_the_same_command_continues_an_interrupted_run(stored, name):
    events = Path(name, "events.jsonl")
    earlier = len(records(events.read_text()))
    assert_same_training(cases.train(name, cases.RUNS[name]), stored["continued"][name])
    starts = [event["step"] for event in records(events.read_text())[earlier:] if event["event"] == "start"]
    assert starts == [cases.INTERRUPTED_AT]


def test_a_sharded_run_continues_on_one_rank(stored):
    alone = cases.train("sharded", cases.RUNS["sharded"], devices=1, settings=cases.NEW)
    assert_same_training(alone, stored["continued"]["sharded"])


@pytest.mark.parametrize(("name", "steps"), cases.EXTENDED_STEPS.items())
def test_a_finished_run_is_extended(stored, name, steps):
    assert_same_training(cases.train(name, cases.RUNS[name], steps=steps), stored["extended"][name])
    assert_behaves_as(f"{name}/finished-{cases.RUNS[name]['steps']:07d}", stored["models"][name])


def test_a_sweep_is_continued_and_planned_with(stored):
    def table(text):
        return {row.pop("name"): list(map(float, row.values())) for row in csv.DictReader(text.splitlines())}

    before, expected = table(Path("sweep/runs.csv").read_text()), table(stored["sweep"])
    assert len(before) == len(expected) - cases.SWEEP_RUNS_LEFT
    output_of(*cases.SWEEP)
    after = table(Path("sweep/runs.csv").read_text())
    assert list(after) == list(expected)
    for name, (*sizes, loss) in expected.items():
        # Rounding grows over the hundreds of steps of the run that was left.
        assert after[name] == before.get(name, [*sizes, pytest.approx(loss, rel=0.01)])
    losses = [row[-1] for row in expected.values()]
    assert 0 < stoker.plan(fit="sweep", flops=1e10).predicted_loss < max(losses)


def test_a_run_whose_data_is_gone_prepares_the_same_tokens(stored, monkeypatch):
    shutil.rmtree("interrupted/data")
    monkeypatch.setattr("stoker.data.vocabulary.train_bpe", None)  # this version may learn other tokens
    assert_same_training(cases.train("interrupted", cases.RUNS["interrupted"]), stored["continued"]["interrupted"])
