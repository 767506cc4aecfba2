import json
import os
import pty
import re
import subprocess
import sys

import pytest

import stoker
from stoker.config import presets
from support import command, run_cli


def result_of(*arguments):
    done = run_cli(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_from_text_to_an_export(story, tmp_path):
    data, run, hf = (tmp_path / name for name in ("data", "run", "hf"))
    assert set(result_of("prepare", story, "--out", data)) >= {"documents_read", "documents_kept", "dropped", "tokens"}
    trained = result_of("train", data, "--out", run, "--preset", "tiny", "--steps", 9, "--set", "train.batch_size=2")
    assert set(trained) >= {"parameters", "train_seconds", "tokens_per_second", "val_loss", "val_bits_per_byte"}
    assert (trained["steps"], trained["tokens"]) == (9, 9 * 2 * 64)
    assert result_of("export", run, "--out", hf)["path"] == str(hf)
    score = stoker.evaluate(run, story)
    assert result_of("eval", hf, "--text", story)["bits_per_byte"] == pytest.approx(score.bits_per_byte, rel=1e-4)
    written = run_cli("generate", hf, "--prompt", "The", "--seed", 3, "--top-k", 9, "--top-p", 0.9, "--max-tokens", 20)
    assert written.stdout == stoker.load(run).generate("The", seed=3, top_k=9, top_p=0.9, max_tokens=20) + "\n"


def test_mistakes_get_one_line_and_status_2(trained, story, tmp_path):
    for arguments, message in [
        (["generate", trained.path, "--prompt", "The ☃"], "not in the model's vocabulary: '☃'"),
        (["train", story, "--out", story / "run"], "Not a directory"),
        (["train", story, "--val", "a.txt", "b.txt", "--out", tmp_path / "run"], "Quote the glob"),
        (["prepare", "~$absent", "--out", tmp_path / "data"], "does not exist"),
        (["prepare", "My notes on the boiler, and on how to feed it.", "--out", tmp_path / "data"], "does not exist"),
    ]:
        done = run_cli(*arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert message in done.stderr


def test_a_terminal_gets_a_live_bar(story, tmp_path):
    ours, theirs = pty.openpty()
    arguments = command("train", story, "--out", tmp_path, "--preset", "tiny", "--steps", 20)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    try:
        while block := os.read(ours, 4096):
            shown += block
    except OSError:  # how Linux reports that the other end has closed
        pass
    assert process.communicate()[0].startswith(b"Trained")
    assert all(part in shown.decode() for part in ("━", "step 20/20", "tokens/s", "of peak", "left", "sample"))


def test_help_and_text_handling_do_not_import_torch():
    code = "import sys, stoker.cli; print('pydantic' in sys.modules); import stoker.data; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False"]
    assert "generate" in run_cli("--help").stdout


def test_help_names_every_preset():
    assert set(presets()) <= set(re.findall(r"[\w-]+", re.sub(r"-\n +", "-", run_cli("train", "--help").stdout)))


def test_doctor_says_which_kernels_run():
    found = result_of("doctor")
    assert found["packages"]["torch"]
    assert found["kernels"]["head + loss"] == ("Triton" if found["cuda_graph"] else "PyTorch")
    assert found["cuda_graph"] or found["notes"]
