"""No command replaces a file that Stoker did not write."""

import io
import os
from pathlib import Path

import pytest

import stoker
from stoker.errors import StokerError
from stoker.outputs import ChartFile, RecordsFile, is_report, require_replaceable
from support import read_jsonl, run_cli, snapshot, write_rows

RECORD = {"model": "m", "task": "t", "row": 0, "correct": True}


def figure():
    return pytest.importorskip("matplotlib.figure").Figure(figsize=(1, 1))


@pytest.mark.parametrize("name", ["a.svg", "a.PNG"])
def test_a_chart_replaces_only_a_chart_of_stokers(tmp_path, name):
    path, theirs = tmp_path / name, io.BytesIO()
    for _ in range(2):
        ChartFile(path).save(figure())
    figure().savefig(theirs, format=name[2:].lower())
    pending = ChartFile(path)
    path.write_bytes(theirs.getvalue())
    for attempt in (lambda: ChartFile(path), lambda: pending.save(figure())):
        with pytest.raises(StokerError, match=r"--chart .* would overwrite"):
            attempt()
    assert path.read_bytes() == theirs.getvalue()


@pytest.mark.parametrize(
    "content",
    [b"notes\n", b"\xff\x00", b'{"model": "mine"}\n', b'{"model": "m", "task": "t", "row": 0, "correct": 1}\nnotes\n'],
)
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_records_replace_no_other_file(tmp_path, content, link):
    (name := tmp_path / "mine").write_bytes(content)
    if link:
        link(name, name := tmp_path / "link.jsonl")
    with pytest.raises(StokerError, match=r"--records .* would overwrite"):
        RecordsFile(name)


def test_records_replace_an_empty_file_and_earlier_records_unless_they_are_an_input(tmp_path):
    (path := tmp_path / "rows.jsonl").touch()
    RecordsFile(path).save([RECORD, RECORD])
    RecordsFile(path).save([{"reply": "x"} | RECORD])
    RecordsFile(path)
    assert read_jsonl(path) == [RECORD | {"reply": "x"}]
    with pytest.raises(StokerError, match="being scored"):
        RecordsFile(path, [path])
    (tmp_path / "lost").symlink_to(tmp_path / "none" / "rows.jsonl")
    with pytest.raises(StokerError, match="no folder"):
        RecordsFile(tmp_path / "lost")


def test_a_report_is_told_from_other_pages(trained, tmp_path):
    require_replaceable(Path(trained.path) / "report.html", "--out", is_report)
    (tmp_path / "index.html").write_text("<title>My notes · Stoker</title>", encoding="utf-8")
    with pytest.raises(StokerError, match="would overwrite"):
        require_replaceable(tmp_path / "index.html", "--out", is_report)


def test_commands_refuse_before_they_work(trained, story, tmp_path):
    task = write_rows(tmp_path / "task.jsonl", [{"prompt": "The", "answer": "stoker"}])
    (mine := tmp_path / "mine").mkdir()
    for name in ("a.jsonl", "a.svg", "a.gguf", "runs.csv"):
        (mine / name).write_text("mine")
    before = snapshot(tmp_path)
    for arguments in (
        ["eval", trained.path, "--task", task, "--records", mine / "a.jsonl"],
        ["eval", trained.path, "--task", task, "--vote", "2", "--chart", mine / "a.svg"],
        ["fit", mine / "runs.csv", "--chart", mine / "a.svg"],
        ["trends", mine / "runs.csv", "--chart", mine / "a.svg"],
        ["export", trained.path, "--out", mine / "a.gguf"],
        ["export", trained.path, "--out", mine],
        ["quantize", trained.path, "--method", "rtn", "--out", mine],
        ["prepare", story, "--out", mine],
        ["train", story, "--out", mine, "--steps", "1"],
    ):
        done = run_cli(*arguments)
        assert done.returncode == 2 and "Nothing was changed" in done.stderr, (arguments, done.stderr)
    assert snapshot(tmp_path) == before


def test_the_same_evaluation_runs_again(trained, tmp_path):
    task = write_rows(tmp_path / "task.jsonl", [{"prompt": "The", "answer": "stoker"}])
    for _ in range(2):
        stoker.evaluate(trained.path, task=task, records=tmp_path / "rows.jsonl", max_tokens=2)
    assert len(read_jsonl(tmp_path / "rows.jsonl")) == 1
