import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker import StokerError
from stoker.checkpoint.atomic import DamageError
from stoker.checkpoint.bundle import load_bundle, open_checkpoint
from stoker.interop import open_model
from support import read_jsonl, snapshot


def flip(path, at=-2):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def links(run):
    return [int((run.path / name).resolve().name[5:]) for name in ("best", "latest")]


def test_retention(job):
    for step, loss in enumerate([5, 1, 4, 3, None, 2, None, None], 1):
        job.save(step, loss=loss, pinned=step == 4)
    job.run.prune(pinned={1})
    assert job.steps() == [1, 2, 4, 7, 8] and links(job.run) == [2, 8]
    job.run.prune(keep=1)
    assert job.steps() == [2, 4, 8]
    job.run.discard_after(4)
    assert job.steps() == [2, 4] and links(job.run) == [2, 4]
    job.run.discard_after(0)
    assert job.names() == [] and not (job.run.path / "best").is_symlink() and job.run.latest_intact() is None


def spoiled(data, rng):
    for at in {0, 7, 8, len(data) - 1, *rng.sample(range(len(data)), 25)}:
        yield data[:at]
        yield data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    yield data + b"\n"


@pytest.mark.parametrize("ranks", [1, 2])
def test_damage_to_any_file_is_caught(ranks, job):
    checkpoint = job.save(1, ranks, loss=1e-5)
    for file in sorted(checkpoint.iterdir()):
        data = file.read_bytes()
        for bad in [*spoiled(data, random.Random(0)), None]:
            file.unlink() if bad is None else file.write_bytes(bad)
            with pytest.raises(StokerError, match=f"Every checkpoint .*{file.name}"):
                job.run.latest_intact()
            with pytest.raises(DamageError, match=file.name):
                dict(load_bundle(checkpoint).weights), dict(open_checkpoint(checkpoint)[1])
        file.write_bytes(data)
    assert job.run.latest_intact() == checkpoint


def test_every_bit_of_a_manifest_counts(job, monkeypatch):
    data = (job.save(1, loss=1e-5, note="é") / "manifest.json").read_bytes()
    version = data.index(b'"version": 1') + 11
    variants = [data.replace(*pair, 1) for pair in [(b"  ", b" \t"), (b"\n", b"\r"), (b"e-05", b"E-05")]]
    for at in range(len(data)):
        for bit in range(8) if at == version else [at % 8]:
            variants.append(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
    for bad in [*variants, data]:
        monkeypatch.setattr("stoker.checkpoint.atomic._read", lambda path, bad=bad: bad)
        assert job.steps() == ([1] if bad is data else [])


def test_a_newer_version_is_not_damage(job, monkeypatch):
    job.save(1)
    with monkeypatch.context() as patch:
        patch.setattr("stoker.checkpoint.atomic.VERSIONS", {"stoker-model": 3})
        job.save(2)
    for call in (job.run.checkpoints, job.run.latest_intact):
        with pytest.raises(StokerError, match="Upgrade Stoker"):
            call()


def test_damaged_checkpoints_are_set_aside(job, capsys):
    first, second, third, _ = (job.save(step, ranks=2) for step in (1, 2, 3, 4))
    flip(second / "optimizer-00001.safetensors")
    flip(third / "manifest.json")
    assert job.steps() == [1, 2, 4]
    assert job.run.latest_intact(at_most=3) == first
    assert capsys.readouterr().err.count("Falling back to step-0000001") == 2
    assert [(e["event"], e["step"]) for e in read_jsonl(job.run.path / "events.jsonl")] == [
        ("damaged", 3),
        ("damaged", 2),
    ]
    job.run.discard_after(1)
    flip(job.save(2) / "tokenizer.json")
    job.run.prune()
    assert job.run.latest_intact() == first and links(job.run) == [1, 1]
    assert [name[11:] for name in job.names()] == ["1", "2.damaged-1", "2.damaged-2", "3.damaged-1"]


def test_when_all_are_damaged_nothing_changes(job):
    for step in (1, 2):
        flip(job.save(step) / "model.safetensors")
    before = snapshot(job.run.path)
    for call in (job.run.latest_intact, lambda: open_model(job.run.path)):
        with pytest.raises(StokerError, match="damaged"):
            call()
    assert snapshot(job.run.path) == before


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json", "model-00001.safetensors"])
def test_opening_a_run_falls_back_to_the_next_best(name, job, capsys):
    _, best, _ = (job.save(step, ranks=2, loss=loss) for step, loss in [(1, 2), (2, 1), (3, 3)])
    job.run.prune(keep=3)
    flip(best / name)
    before = snapshot(job.run.path)
    assert (open_model(job.run.path).weights["w"] == 1).all()
    warning = capsys.readouterr().err
    assert name in warning and "Using step-0000001" in warning and snapshot(job.run.path) == before
    with pytest.raises(StokerError, match="damaged"):
        open_model(best)


def test_events_from_two_threads_are_strict_json(job):
    events = job.run.path / "events.jsonl"
    events.write_text('{"event": "cut sh')
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: job.run.event("x", step=n, text="a" * 9000, at=[float("nan"), -1e999]), range(50)))
    assert sorted((e["step"], e["at"]) for e in read_jsonl(events)) == [(n, [None, None]) for n in range(50)]


@pytest.mark.parametrize("tail", ["", '{"step": 6', "\0\0\0\n"])
@pytest.mark.parametrize("step", [0, 3, 9])
def test_rewinding(step, tail, job):
    run, lines = job.run, [json.dumps({"step": n}) + "\n" for n in range(1, 6)]
    run.metrics.write_text("".join(lines) + tail)
    run.vitals.write_text("".join(lines) + '{"ste')
    for _ in range(2):
        run.rewind_logs(step)
        assert (run.metrics.read_text(), run.vitals.read_text()) == ("".join(lines[:step]), "".join(lines))
    run.restart()
    assert not run.vitals.exists()


def test_the_run_folder_needs_no_pytorch():
    code = "import sys, stoker.checkpoint.run_folder; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
