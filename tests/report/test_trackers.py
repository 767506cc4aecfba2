import math
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from stoker import StokerError
from stoker.report import trackers
from stoker.report.trackers import open_trackers


def read(run):
    """Each tag's (step, value) pairs, as TensorBoard's own reader has them. It checks the checksums too."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    from tensorboard.util.tensor_util import make_ndarray

    logs = reader.EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0, "text": 0}).Reload()
    tags = [tag for plugin in logs.ActivePlugins() for tag in logs.PluginTagToContent(plugin)]
    return {tag: [(each.step, make_ndarray(each.tensor_proto).item()) for each in logs.Tensors(tag)] for tag in tags}


def test_tensorboard_reads_scalars_and_text_while_the_run_goes_on(tmp_path):
    with open_trackers(tmp_path, {"optimizer": {"lr": 0.02}}, 1, True, None) as tracker:
        tracker.scalars(1, {"train/loss": 2.5, "größe" * 40: -1, "absent": None})
        tracker.scalars(2**40, {"train/loss": 1e300, "odd": math.nan})
        tracker.text(300, "sample", "# é\n<b>\udc80")
        logs = read(tmp_path)
    assert logs["train/loss"] == [(1, 2.5), (2**40, math.inf)] and logs["größe" * 40] == [(1, -1)]
    assert math.isnan(logs["odd"][0][1]) and "absent" not in logs
    assert logs["sample"] == [(300, "    # é\n    <b>\\udc80".encode())]
    assert b'"lr": 0.02' in logs["settings"][0][1]


def test_tensorboard_forgets_undone_steps(tmp_path):
    with open_trackers(tmp_path, {}, 1, True, None) as tracker:
        for step in range(1, 7):
            tracker.scalars(step, {"loss": 10, "rare": 10} if step == 5 else {"loss": 10})
        tracker.rewind(2)
        for step in range(3, 6):
            tracker.scalars(step, {"loss": 20})
    assert read(tmp_path)["loss"] == [(1, 10), (2, 10), (3, 20), (4, 20), (5, 20)] and not read(tmp_path)["rare"]

    (torn,) = (tmp_path / "tensorboard").iterdir()
    os.truncate(torn, torn.stat().st_size - 9)
    with open_trackers(tmp_path, {}, 4, True, None) as tracker:
        tracker.scalars(4, {"loss": 30})
    assert read(tmp_path)["loss"] == [(1, 10), (2, 10), (3, 20), (4, 30)]


def test_no_tracker_writes_nothing(tmp_path):
    with open_trackers(tmp_path, {}, 1, False, None) as tracker:
        tracker.scalars(1, {"loss": 1})
    assert not list(tmp_path.iterdir())


def test_a_tracker_that_cannot_write_warns_once_and_lets_training_go_on(tmp_path, capsys):
    (tmp_path / "tensorboard").touch()
    with open_trackers(tmp_path, {}, 1, True, None) as tracker:
        tracker.scalars(1, {"loss": 1})
    assert capsys.readouterr().err.count("Logging to TensorBoard has stopped") == 1


def test_a_missing_wandb_is_refused_only_on_request(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    trackers.check(True, None)
    with pytest.raises(StokerError, match="pip install wandb"):
        trackers.check(True, "project")


TWO_JOBS = """
import sys
from pathlib import Path
from stoker.report.trackers import open_trackers
for first in (1, 2):
    with open_trackers(Path(sys.argv[1]), {"train": {"steps": 9}}, first, False, "trial") as tracker:
        tracker.scalars(first, {"loss": 4.0})
        tracker.scalars(first + 1, {"loss": 3.0})
        tracker.rewind(first)
        tracker.scalars(first + 1, {"loss": 2.0})
        tracker.text(first + 1, "sample", "<script>")
"""


def wandb_records(path):
    """After a header of 7 bytes, each record has 7 of its own. These logs are too short to have a second block."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7:end])
        rest = rest[end:]


@pytest.mark.skipif(not find_spec("wandb"), reason="needs the wandb extra")
def test_a_continued_run_continues_its_wandb_run(tmp_path):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    offline |= {f"{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | {f"WANDB_{key}": value for key, value in offline.items()}
    command = [sys.executable, "-c", TWO_JOBS, tmp_path]
    job = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0 and "has stopped" not in job.stderr, job.stderr

    records = [record for path in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    runs = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert runs == {("trial", (tmp_path / "wandb" / "id.txt").read_text())}
    rows = [{(item.key or item.nested_key[0]): item.value_json for item in each.history.item} for each in records]
    losses = [(int(row["step"]), float(row["loss"])) for row in rows if "loss" in row]
    assert losses == [(1, 4), (2, 3), (2, 2), (2, 4), (3, 3), (3, 2)]
    assert any("&lt;script&gt;" in page.read_text() for page in tmp_path.glob("wandb/offline-*/files/**/sample*.html"))
