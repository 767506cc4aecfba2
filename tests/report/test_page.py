import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import stoker
from report.conftest import HOSTILE
from stoker import StokerError
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset
from stoker.report import plot, write_report
from stoker.report.history import History


def points(path):
    return [(float(x), float(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path.get("d"))]


def value_at(chart, height):
    """Reads a height off a linear chart by its labels, as a person would."""
    ticks = [(float(text.get("y")[:-1]) * 10, float(text.text)) for text in chart.xpath(".//text[@class='y']")]
    return np.polyval(np.polyfit(*zip(*ticks, strict=True), 1), height)


def test_a_real_run(trained, tmp_path, page):
    shown = page(shutil.copytree(trained.path, tmp_path / "run", symlinks=True))
    assert shown.path == tmp_path / "run" / "report.html"
    assert shown.status == "finished"
    assert shown.fact("Validation loss")[0] == f"{trained.val_loss:.4f}"
    assert shown.fact("Steps") == ["60", "of 60"]
    assert shown.fact("Energy")[0] == "not measured"
    assert shown.rows("data")[1][0].endswith("story.txt")
    assert shown.texts("//*[@id='samples']//h3")[-1] == "Step 60"
    assert shown.texts("//*[@id='settings']//dt[.='tokenizer']/../dd") == ["char"]


def test_users_text_stays_text(hostile_run, make_run, page):
    alone, compared = page(hostile_run), page(hostile_run, make_run())
    for shown in (alone, compared):
        assert not shown.root.xpath("//script | //img | //link | //*[@src or @href or @style]")
        assert shown.root.xpath("//meta[@http-equiv]/@content")[0].startswith("default-src 'none'")
        assert HOSTILE in shown.texts("//p[contains(@class, 'notice')]")[0]
    assert alone.texts("//h1")[0].startswith("<b>run")
    assert [text.strip() for text in alone.texts("//pre")] == [HOSTILE + "x" * 300] * 2
    assert alone.texts("//summary") == ["The batch: samples 76 to 79"]


def test_invisible_and_unencodable_characters_are_spelled_out(make_run, page):
    run = make_run(events=[(0, "start", 0), (1, "sample", 5, {"text": "a\x00\x1b\udc80é"})])
    assert page(run).texts("//pre")[0].strip() == "a\\x00\\x1b\\udc80é"


def test_the_card_of_prepared_data_is_found_from_another_directory(make_run, story, tmp_path, page):
    source = tmp_path / "docs.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in [story.read_text(), HOSTILE, HOSTILE]))
    stoker.prepare(source, tmp_path / "prepared", tokenizer="char")
    run = make_run("runs/one", sources={"train": ["prepared"]}, data=Dataset(tmp_path / "prepared").identity)
    shown = page(run)
    assert ["exact duplicate", "1", "33.33%"] in shown.rows("data")
    assert any("<img src=x> | `a`" in row[-1] for row in shown.rows("data"))
    assert not shown.root.xpath("//img | //script")
    shutil.rmtree(tmp_path / "prepared")
    assert "not found" in page(run).texts("//*[@id='data']//p")[0]


@pytest.mark.parametrize(
    ("later", "status", "message"),
    [
        ([(1, "finish", 100), (2, "novelty", 100, {"size": 3})], "finished", []),
        ([(1, "stop", 100, {"reason": "SIGTERM"})], "stopped", ["SIGTERM"]),
        ([(1, "failure", 100, {"message": "The disk is full."})], "failed", ["The disk is full."]),
    ],
)
def test_an_ending_is_the_status_even_while_its_job_holds_the_lock(make_run, page, later, status, message):
    run = make_run(events=[(0, "start", 0), *later])
    with RunFolder(run).claim():
        held = page(run)
    for shown in (held, page(run)):
        assert (shown.status, shown.texts("//p[contains(@class, 'notice')]")) == (status, message)


@pytest.mark.parametrize(
    "later", [[], [(1, "failure", 100), (2, "start", 50)], [(1, "finish", 100), (2, "extend", 80, {"steps": 200})]]
)
def test_without_an_ending_the_lock_gives_the_status(make_run, page, later):
    run = make_run(events=[(0, "start", 0), *later])
    assert page(run).status == "killed"
    with RunFolder(run).claim():
        assert page(run).status == "running"
        for file in run.iterdir():
            os.utime(file, (1e9, 1e9))
        assert page(run).status == "silent"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_run_that_has_barely_begun(make_run, page, steps):
    run = make_run(steps=steps, events=(), settings={})
    shown = page(run)
    assert shown.fact("Steps")[0] == str(steps)
    assert bool(shown.chart("Loss").xpath(".//path")) == bool(steps)
    assert len(page(run, make_run("other")).rows("summary")) == 3


@pytest.mark.filterwarnings("error")
def test_missing_and_extreme_values(make_run, page):
    changes = {40: {"loss": None, "grad_norm": None, "skipped": True}, 41: {"loss": float("nan")}}
    changes |= {60: {"loss": float("inf"), "grad_norm": 1e300}, 61: {"grad_norm": 0}}
    vitals = [{"step": 10, "time": 1, "update": [0, None, 1e-3], "memory_gib": None}]
    shown = page(
        make_run(changes=changes, vitals=vitals, events=[(0, "start", 0), (1, "validation", 5, {"loss": None})])
    )
    assert shown.chart("Loss").xpath(".//path")[0].get("d").count("M") == 3
    assert shown.chart("Loss").xpath(".//g/title/text()") == ["Skipped update at step 40"]
    assert not re.search(r"\b(nan|inf|None(?!\.))\b", shown.path.read_text(encoding="utf-8"))


def test_half_written_lines_are_silent_and_damaged_ones_are_counted(make_run, page):
    run = make_run(events=[(0, "start", 0), (2, "finish", 100)], vitals=[{"step": 1, "time": 1}])
    for log in run.glob("*.jsonl"):
        log.write_bytes(log.read_bytes() + b'{"step": 101, "text": "\xc3')
    shown = page(run)
    assert shown.fact("Steps")[0] == "100" and not shown.texts("//p[contains(@class, 'notice')]")
    (run / "metrics.jsonl").write_bytes(b"\0\0\0\n[]\n" + (run / "metrics.jsonl").read_bytes())
    shown = page(run)
    assert shown.fact("Steps")[0] == "100"
    assert shown.texts("//p[contains(@class, 'notice')]") == ["run/metrics.jsonl: 2 damaged lines are left out."]


def test_a_spike_is_drawn_at_its_step_and_height(make_run, page):
    run = make_run(steps=5000, changes={n: {"loss": 9.0 if n == 1234 else 3.0} for n in range(5001)})
    chart = page(run).chart("Loss")
    x, y = min(drawn := points(chart.xpath(".//path")[0]), key=lambda point: point[1])
    assert len(drawn) < 1010
    assert x * 5 == pytest.approx(1234, abs=1) and value_at(chart, y) == pytest.approx(9, abs=0.01)


def test_thinning_a_million_values_keeps_every_lone_extreme():
    values = np.random.default_rng(0).normal(size=1_000_003)
    extremes = np.arange(7, len(values), 10_000)
    values[extremes], values[extremes + 1], values[extremes + 2] = 50, -50, np.nan
    kept = plot.thin(values, 500)
    assert len(kept) <= 1002 and {*extremes, *(extremes + 1), 0, len(values) - 1} <= set(kept)


def test_a_flood_of_events_is_cut_and_says_so(make_run, page):
    flood = [(n, kind, n, {"text": "x"}) for n in range(1, 501) for kind in ("spike", "sample")]
    shown = page(make_run(events=[(0, "start", 0), *flood, (600, "failure", 500, {"message": "Gave up."})]))
    incidents, samples = shown.texts("//*[@id='incidents']//li"), shown.texts("//*[@id='samples']//h3")
    assert len(incidents) == 200 and "Gave up." in incidents[-1] and "of 501" in shown.texts("//*[@id='incidents']")[0]
    assert (len(samples), samples[0], samples[-1]) == (24, "Step 1", "Step 500")


def test_each_layer_has_a_line(make_run, page):
    vitals = [{"step": n, "time": n, "attention_logit": [10, 20, 40]} for n in (50, 100)]
    chart = page(make_run(vitals=vitals)).chart("Attention logit")
    heights = [value_at(chart, points(path)[-1][1]) for path in chart.xpath(".//path")]
    assert heights == pytest.approx([10, 20, 40], abs=0.05)


def test_comparison(make_run, page):
    first = make_run("a/run", settings={"optimizer": {"lr": 0.02, "kind": "muon"}})
    second = make_run("b/run", steps=50, settings={"optimizer": {"lr": 0.5, "kind": "muon"}, "kernels": "own"})
    shown = page(first, second, first)
    assert shown.path == first / "comparison.html"
    assert shown.rows("settings") == [
        ["Setting", "a/run", "b/run"],
        ["optimizer.lr", "0.02", "0.5"],
        ["kernels", "–", "own"],
    ]
    assert [(row[0], row[4]) for row in shown.rows("summary")] == [("Run", "Steps"), ("a/run", "100"), ("b/run", "50")]
    assert [points(path)[-1][0] for path in shown.chart("Learning rate").xpath(".//path")] == [1000, 500]


def test_tokens_follow_a_batch_ramp(make_run):
    run = make_run(steps=3, changes={1: {"tokens": 8}, 2: {"tokens": 24}, 3: {"tokens": 56}})
    assert History(run, "run").tokens_at([0, 1, 2, 3, 5]).tolist() == [0, 8, 24, 56, 120]


def test_refusals_name_the_path(make_run, tmp_path):
    run = make_run()
    for other in (tmp_path, tmp_path / "absent", run / "run.json"):
        with pytest.raises(StokerError, match=re.escape(f"{other} is not a run")):
            write_report([run, other])
    (run / "folder.html").mkdir()
    before = {path: path.stat().st_size for path in run.iterdir()}
    for out in (run / "metrics.jsonl", run / "folder.html", run / "run.json" / "page.html"):
        with pytest.raises(StokerError, match=re.escape(str(out))):
            write_report([run], out)
    assert {path: path.stat().st_size for path in run.iterdir()} == before


def test_a_url_is_not_taken_for_a_folder(make_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StokerError, match="is a URL"):
        write_report([make_run()], "s3://bucket/page.html")
    assert not (tmp_path / "s3:").exists()


def test_only_an_earlier_report_is_replaced(make_run, tmp_path):
    run, own = make_run(), tmp_path / "index.html"
    own.write_text("<h1>My site</h1>")
    with pytest.raises(StokerError, match="would overwrite"):
        write_report([run], own)
    assert own.read_text() == "<h1>My site</h1>"
    assert write_report([run], tmp_path / "page.html") == write_report([run], tmp_path / "page.html")


def test_a_reader_of_the_old_page_is_not_disturbed(make_run, tmp_path):
    out = write_report([make_run("first")], tmp_path / "new" / "page.html")
    with out.open("rb") as reader:
        write_report([make_run("second")], out)
        assert b"<title>first" in reader.read() and b"<title>second" in out.read_bytes()


def test_it_needs_no_pytorch(make_run):
    code = "import sys; sys.modules['torch'] = None; import stoker.report.trackers, stoker.data.card\n"
    code += "stoker.report.write_report(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, make_run()], check=True, timeout=60)


def test_reading_the_metrics_needs_no_pandas(tmp_path):
    lines = ['{"step": 1, "loss": 2.5, "skipped": true}\n', '{"step": 2, "loss": null}\n', '{"step": 3, "loss": 1}']
    (tmp_path / "metrics.jsonl").write_text("".join(lines))
    code = """if True:
        import pathlib, sys
        from stoker.report.logs import read_metrics
        columns, damaged = read_metrics(pathlib.Path(sys.argv[1]))
        print(columns["loss"].tolist(), columns["skipped"].tolist(), damaged, "pandas" in sys.modules)
    """
    said = subprocess.check_output([sys.executable, "-c", code, tmp_path / "metrics.jsonl"], text=True, timeout=60)
    assert said == "[2.5, nan, 1.0] [1.0, 0.0, 0.0] 0 False\n"
