import json
import shutil

import pytest

import stoker
from stoker import StokerError
from stoker.checkpoint.atomic import contents, staged
from stoker.checkpoint.run_folder import RunFolder


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder(shutil.copytree(trained, tmp_path / "copy", symlinks=True))


@pytest.mark.parametrize("existing", [False, True])
def test_a_failed_write_leaves_nothing(existing, tmp_path):
    out = tmp_path if existing else tmp_path / "out"
    with pytest.raises(ZeroDivisionError), staged(out) as scratch:
        (scratch / "half").write_text("half")
        assert contents(tmp_path) == []
        raise ZeroDivisionError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]])
def test_damage_is_noticed(run, name, damage):
    path = run.best() / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StokerError, match=f"{name} is missing or damaged"):
        stoker.load(path.parent)


def test_a_newer_format_is_refused(run):
    path = run.best() / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(StokerError, match="Upgrade Stoker"):
        stoker.load(run.path)


def test_one_job_at_a_time(run):
    with run.claim(), pytest.raises(StokerError, match="Another job"), RunFolder(run.path).claim():
        pytest.fail("claimed twice")


def test_an_edited_manifest_is_noticed(run):
    path = run.best() / "manifest.json"
    path.write_text(path.read_text().replace("10000.0", "10001.0"))
    with pytest.raises(StokerError, match=r"manifest\.json is missing, damaged or edited"):
        stoker.load(path.parent)


def test_one_writer_at_a_time(tmp_path):
    with staged(tmp_path / "out"), pytest.raises(StokerError, match="Another job"), staged(tmp_path / "out"):
        pytest.fail("staged twice")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("only_copy", [False, True])
def test_links_that_a_copy_turned_into_folders_are_links_again(only_copy, trained, tmp_path):
    run = RunFolder(shutil.copytree(trained, tmp_path / "copy"))
    best = run.best()
    if only_copy:
        shutil.rmtree(best)
    run.prune()
    assert (run.path / "best").resolve() == run.best() == best
