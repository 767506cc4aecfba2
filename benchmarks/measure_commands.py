"""The slower checks of the command line on several ranks.

python benchmarks/measure_commands.py [CHECK...]
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import stoker
from parallel.starting import on_ranks
from stoker.config import parse_assignment
from stoker.parallel.context import LOOPBACK
from support import command, prose, read_jsonl, run_cli

STEPS = 60
FLAGS = ["--preset=tiny", f"--steps={STEPS}", "--device=cpu", "--json", "--set=model.layers=4", "--set=model.width=32"]
FLAGS += ["--set=train.batch_size=8", "--set=eval.samples=1", "--set=eval.every_steps=30", "--vocab-size=300"]


def arguments(folder, name, layout=""):
    settings = [f"--set=parallel.{each}" for each in layout.split()]
    return ["train", folder / "text.txt", "--out", folder / name, *FLAGS, *settings]


def succeed(*words):
    done = run_cli(*words)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def stop_early(processes, run):
    metrics = run / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text().count("\n") > 3):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)
    for process in processes:
        process.send_signal(signal.SIGTERM)
    statuses = [process.wait(300) for process in processes]
    (stop,) = (event for event in read_jsonl(run / "events.jsonl") if event["event"] == "stop")
    assert (run / "latest").resolve().name == f"step-{stop['step']:07}"
    print(f"{run.name}: stopped and saved at step {stop['step']}, exit statuses {statuses}")


def compare(folder, name, layout):
    result = json.loads(succeed(*arguments(folder, name, layout)))
    if not (folder / "single").exists():
        succeed(*arguments(folder, "single"))
    ours, theirs = ([line["loss"] for line in read_jsonl(folder / run / "metrics.jsonl")] for run in (name, "single"))
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"{name}, then {layout}: validation loss {result['val_loss']:.6f}, losses within {worst:.1e} of one process")
    assert worst < 1e-3


def signalled(folder):
    """Four ranks get SIGTERM. Two continue, and the other commands read their checkpoint."""
    run = folder / "signalled"
    words = command(*arguments(folder, run.name, "zero=3 replicas=2"), "--devices=4")
    stop_early([subprocess.Popen(words, stderr=subprocess.DEVNULL)], run)
    compare(folder, run.name, "devices=2 pipeline=2 schedule=interleaved chunks=2")
    assert succeed("generate", run, "--prompt", "The", "--device=cpu").strip()
    assert json.loads(succeed("eval", run, "--text", folder / "text.txt", "--device=cpu", "--json"))["loss"] < 4
    succeed("export", run, "--out", folder / "export")
    assert (folder / "export" / "model.safetensors").exists()


def preempted(folder):
    """Two torchrun nodes get SIGTERM, as from Slurm's --signal. One process continues."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting]
    program = command(*arguments(folder, "preempted", "zero=3"))[1:]
    options = {"env": os.environ | LOOPBACK, "stderr": subprocess.DEVNULL}
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *program], **options) for node in range(2)]
    stop_early(nodes, folder / "preempted")
    compare(folder, "preempted", "devices=1")


def each_layout(ranks, folder):
    layouts = [*(f"zero={stage}" for stage in range(4)), "replicas=2", "offload=true", "tensor=2", "pipeline=2"]
    losses = {}
    for layout in [*layouts, "pipeline=2 schedule=gpipe"] if ranks else [""]:
        settings = {f"parallel.{key}": value for key, value in map(parse_assignment, layout.split())}
        settings |= {"train.device": "cpu", "eval.samples": 0}
        run = Path(folder, f"tiny {layout}")
        losses[layout] = stoker.train(Path(folder, "data"), run, preset="tiny", steps=5, settings=settings).val_loss
    return losses


def tiny(folder):
    """The preset as it is, in each layout of two ranks. Its two layers are too few to interleave."""
    stoker.prepare(folder / "text.txt", folder / "data", vocab_size=512)
    found, (single,) = on_ranks(2, each_layout, folder)[0], each_layout(None, folder).values()
    worst = max(abs(loss - single) for loss in found.values())
    print(f"tiny in {len(found)} layouts: validation losses within {worst:.1e} of one process")
    assert worst < 1e-4


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        Path(name, "text.txt").write_text(prose(0, 1200), encoding="utf-8")
        for check in (signalled, preempted, tiny):
            if check.__name__ in sys.argv or len(sys.argv) == 1:
                check(Path(name))
