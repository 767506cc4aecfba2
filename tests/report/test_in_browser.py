"""What a reader sees of real runs, in headless Chromium.

STOKER_SCREENSHOTS may name a folder for pictures of the pages.
"""

import base64
import itertools
import os
import random
import re
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

import chromium
import stoker
from stoker.messages import count
from stoker.report import write_report
from stoker.training.objective import CausalLMLoss
from support import events, read_jsonl, write_rows

SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.context": 32,
    "train.batch_size": 8,
    "train.device": "cpu",
    "eval.samples": 0,
    "report.tensorboard": False,
}
STEPS = 120
GREEN = "rgb(23, 130, 90)"


class Reader(chromium.Browser):
    def show(self, page, width=1280):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=1500, deviceScaleFactor=1, mobile=False)
        self.open(Path(page).as_uri())
        if folder := os.environ.get("STOKER_SCREENSHOTS"):
            test = re.search(r"::(\w+)", os.environ["PYTEST_CURRENT_TEST"])[1]
            picture = self.call("Page.captureScreenshot", captureBeyondViewport=True)["data"]
            Path(folder, f"{test}-{self._calls}.png").write_bytes(base64.b64decode(picture))
        return self

    def report(self, *runs):
        return self.show(write_report([Path(run) for run in runs]))

    def each(self, selector, expression="each.innerText"):
        return self.run(f"[...document.querySelectorAll('{selector}')].map(each => {expression})")

    def text(self, selector):
        return "\n".join(self.each(selector))

    def fact(self, name):
        return dict(self.each(".facts .card", "[each.firstChild.innerText, each.innerText]"))[name].split("\n")[1:]

    def tables(self, section):
        """For each table, its rows by the names of the columns."""
        cells = "[...each.rows].map(row => [...row.cells].map(cell => cell.innerText.trim()))"
        tables = self.each(f"#{section} table", cells)
        return [[dict(zip(header, row, strict=True)) for row in rows] for header, *rows in tables]

    @property
    def is_green(self):
        return self.each(".status", "getComputedStyle(each).color") == [GREEN]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with chromium.started(tmp_path_factory.mktemp("browser"), Reader) as browser:
        browser.new_tab()
        yield browser
        assert not browser.complaints


def prepare(out, seed, **options):
    """A few hundred random words, which a model can only memorise."""
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 7))) for _ in range(200))
    (source := out.with_name(f"words-{seed}.txt")).write_text(" ".join(words))
    stoker.prepare(source, out, clean="none", workers=1, **{"tokenizer": "char"} | options)
    return out


def train(data, out, steps, changes=None):
    return stoker.train(data, out, preset="tiny", steps=steps, settings=SETTINGS | (changes or {}))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("words") / "data", seed=0)


@pytest.fixture(scope="module")
def overfitted(data):
    return train(data, data.with_name("overfitted"), STEPS, {"eval.every_steps": 10, "eval.samples": 1})


@pytest.fixture(scope="module")
def brief(data):
    """The same text as `data`, with another tokenizer."""
    return train(prepare(data.with_name("pieces"), seed=0, tokenizer="bpe", vocab_size=280), data.with_name("brief"), 4)


@pytest.fixture(scope="module")
def adapted(brief, tmp_path_factory):
    """LoRA on examples of many lengths, with nothing held out."""
    root = tmp_path_factory.mktemp("adapted")
    rows = [
        {"prompt": "ab " * (1 + number % 7) + letter, "completion": letter} for number, letter in enumerate("cdefghij")
    ]
    settings = {"adapter.kind": "lora", "data.val_fraction": 0, "train.batch_size": 2, "train.device": "cpu"}
    settings |= {"eval.samples": 0, "report.tensorboard": False}
    source = write_rows(root / "pairs.jsonl", rows)
    return stoker.train(source, root / "adapted", base=brief, epochs=3, workers=1, settings=settings)


def without(run, copy, *fields):
    """A copy of a run, as it would be had its events never had these fields."""
    shutil.copytree(run, copy, symlinks=True)
    lines = read_jsonl(copy / "events.jsonl")
    write_rows(copy / "events.jsonl", [{key: line[key] for key in line if key not in fields} for line in lines])
    return copy


def test_a_run_that_overfitted_says_so_and_shows_its_best_step(reader, overfitted, brief):
    reader.show(Path(overfitted, "report.html"))
    assert overfitted.best_step < STEPS and reader.text(".status") == "finished, overfitted" and not reader.is_green
    assert f"best at step {overfitted.best_step} ({overfitted.val_loss:.4f})" in reader.text(".notice")
    assert reader.text("#best h3") == f"Step {overfitted.best_step}"
    assert reader.text("#samples h3") == f"Step {STEPS}, past the best"
    reader.report(brief)
    assert reader.text(".status") == "finished" and reader.is_green and not reader.each(".notice, #best")


def test_the_sample_of_the_best_step_is_what_that_step_would_have_written(reader, overfitted, data, tmp_path):
    with patch("stoker.training.plan.Plan.spread", return_value={overfitted.best_step}):
        train(data, tmp_path, STEPS, {"eval.every_steps": 10})
    (sample,) = events(tmp_path, "sample")
    assert reader.report(overfitted).each("#best pre", "each.textContent") == [sample["text"]]


def test_epochs_are_those_of_the_run(reader, overfitted, adapted, tmp_path):
    passes = ["passes", "pass_tokens", "source_passes"]
    for run in (overfitted, without(overfitted, tmp_path / "text", *passes)):
        (source,) = reader.report(run).tables("data")[0]
        expected = f"{STEPS * 8 * 32 / int(source['Training tokens'].replace(',', '')):.3g}"
        assert [value for name, value in source.items() if "Epochs" in name] == [expected]
        assert reader.fact("Tokens")[-1] == f"{expected} epochs"
    assert reader.report(adapted).tables("data")[0][0]["Epochs in this run"] == "3"
    assert "epochs" not in reader.report(without(adapted, tmp_path / "examples", *passes)).text("header, #data").lower()


def test_an_adapter_without_validation(reader, adapted, brief):
    reader.report(adapted)
    sizes = f"{count(adapted.trained_parameters)} trained (lora) of {count(adapted.parameters)} parameters"
    assert adapted.trained_parameters < adapted.parameters and sizes in reader.text("header p")
    assert reader.is_green and reader.fact("Validation loss")[-1] == "nothing was held out"
    assert "Validation" not in reader.text(".legend")
    assert reader.report(adapted, brief).tables("summary")[0][0]["Validation loss"] == "–"


def test_other_data_at_the_same_path_is_not_shown(reader, tmp_path):
    run = train(prepare(tmp_path / "data", seed=1), tmp_path / "run", 2)
    assert "words-1.txt" in reader.report(run).text("#data") and "tokenizer\nchar" in reader.text("#settings")
    shutil.rmtree(tmp_path / "data")
    prepare(tmp_path / "data", seed=2)
    assert "now holds other data" in reader.report(run).text("#data") and not reader.tables("data")
    assert "tokenizer" not in reader.text("#settings")


def test_only_runs_with_one_validation_text_share_a_table_and_a_chart(reader, overfitted, brief, adapted, tmp_path):
    other = train(prepare(tmp_path / "different", seed=1), tmp_path / "other", 2)
    assert len(reader.report(overfitted, brief).tables("summary")) == 1
    assert "same validation text" not in reader.text("header")
    tables = reader.report(overfitted, other, adapted, brief).tables("summary")
    assert [[row["Run"] for row in rows] for rows in tables] == [["overfitted", "brief"], ["other"], ["adapted"]]
    assert "not all scored on the same validation text" in reader.text(".notice")
    names = "[each.querySelector('b').innerText, [...each.querySelectorAll('path')].map(line => line.textContent)]"
    charts = dict(reader.each("figure", names))
    assert charts["Validation text 1: loss"] == ["overfitted", "brief"]
    assert charts["Validation text 2: loss"] == ["other"] and "Validation loss" not in charts


def test_a_continued_run_has_a_new_page_and_a_killed_one_is_not_running(reader, data, tmp_path):
    run, calls, objective = tmp_path / "run", itertools.count(1), CausalLMLoss.loss

    def eventful(*arguments):
        call = next(calls)
        if call == 3:
            signal.raise_signal(signal.SIGINT)
        if call == 6:  # nobody holds the lock of the copy, which is all that a kill would leave
            shutil.copytree(run, tmp_path / "killed", symlinks=True)
        return objective(*arguments)

    with patch.object(CausalLMLoss, "loss", eventful):
        with pytest.raises(KeyboardInterrupt):
            train(data, run, 8)
        assert reader.show(run / "report.html").text(".status") == "stopped"
        train(data, run, 8)
    assert reader.show(tmp_path / "killed" / "report.html").text(".status") == "running"
    assert re.match(r"As of [\d-]+ [\d:]+ UTC the run had reached step 3\.", reader.text(".notice"))
    assert reader.report(tmp_path / "killed").text(".status") == "killed"
    assert "was killed at step 5 of 8" in reader.text(".notice")
    assert reader.show(run / "report.html").text(".status") == "finished"


def test_rollbacks_and_their_factors_are_those_of_the_command(reader, data, tmp_path, caplog):
    changes = {"optimizer.lr": 1e30, "guard.retries": 3, "checkpoint.every_steps": 1}
    with pytest.raises(stoker.StokerError, match="3 rollbacks did not help"):
        train(data, tmp_path / "run", 20, changes)
    cuts = ["multiplied by 0.25.", "multiplied by 0.25, to 0.0625 times the planned rate."]
    # A job that completes a rollback after a kill logs it once more, and so does one that gives up with checkpoints.
    lines = read_jsonl(tmp_path / "run" / "events.jsonl")
    lines.insert(-1, events(tmp_path / "run", "rollback")[-1] | {"skipped": []})
    again = without(tmp_path / "run", tmp_path / "again")
    write_rows(again / "events.jsonl", [line for line in lines for _ in range(1 + (line["event"] == "rollback"))])
    for run in (tmp_path / "run", again):
        reader.report(run)
        assert reader.fact("Time lost")[-1].endswith("3 rollbacks")
        assert reader.text("#incidents").count("Rollback to step") == 3
        for told in (reader.text("#incidents"), caplog.text):
            assert re.findall(r"multiplied by .*?\.(?!\d)", told) == cuts


@pytest.mark.parametrize(("width", "chart_height"), [(340, 260), (800, 340), (1400, 340)])
def test_the_style_applies_and_nothing_overflows(reader, hostile_run, width, chart_height):
    reader.show(write_report([hostile_run]), width)
    assert not any(reader.each("html, .scroll, pre", "each.scrollWidth > each.clientWidth"))
    assert reader.each(".frame", "each.clientHeight")[0] == chart_height
    assert reader.each("pre")[0].startswith("</pre><script>")
