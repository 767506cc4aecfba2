"""Kills and freezes real runs on the CPU, and compares each with an unbroken one.

python benchmarks/measure_recovery.py [kills] [ranks] [torchrun]
"""

import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ["OMP_NUM_THREADS"] = "1"

from stoker.checkpoint.run_folder import RunFolder, read_log_backwards
from stoker.cli import main
from stoker.parallel.context import LOOPBACK
from support import command, prose

KILLS, FAULTS, PATIENCE = 50, 10, 5
SETTINGS = {
    "model.dropout": 0.1,
    "model.context": 16,
    "train.batch_size": 8,
    "train.micro_batch_size": 3,
    "train.device": "cpu",
    "checkpoint.every_steps": 3,
    "eval.every_steps": 50,
    "data.val_max_bytes": 400,
    "parallel.patience": PATIENCE,
    "parallel.restarts": 2 * FAULTS,
}
chance = random.Random(0)


def arguments(run, steps):
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    return ["train", str(run.parent / "story.txt"), f"--out={run}", "--preset=tiny", f"--steps={steps}", *flags]


def outcome(run):
    """The weights, the moments and the metrics."""
    files = [*sorted((run / "latest").glob("*.safetensors")), run / "metrics.jsonl"]
    return {file.name: file.read_bytes() for file in files}


def events(run, kind):
    return [event for event in read_log_backwards(run / "events.jsonl") if event["event"] == kind]


def await_training(run, since, step, alive):
    """Until a job that started after the time `since` has passed `step`."""
    while alive():
        starts, latest = events(run, "start"), next(read_log_backwards(run / "metrics.jsonl"), {"step": 0})["step"]
        if starts and starts[0]["time"] > since and latest > max(step, starts[0]["step"]):
            return
        time.sleep(0.01)
    raise SystemExit(f"The job in {run} ended before step {step}.")


def in_a_fork(line):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    sys.argv[1:] = line
    main()


def kills(folder):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["stoker.training", "stoker.cli"])

    def start(run):
        process = processes.Process(target=in_a_fork, args=(arguments(run, 20 * KILLS),))
        process.start()
        return process

    run, unbroken, starting, saving = folder / "killed", folder / "unbroken", 0, 0
    start(unbroken).join()
    for number in range(KILLS):
        before, since, process = set(run.glob("checkpoints/.*")), time.time(), start(run)
        if number % 5:  # the others hit a job that is preparing its data or loading its checkpoint
            await_training(run, since, 18 * number, process.is_alive)
        time.sleep(chance.uniform(0, 0.1 if number % 5 else 0.4))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        starting += not any(event["time"] > since for event in events(run, "start"))
        saving += bool(set(run.glob("checkpoints/.*")) - before)
    start(run).join()
    same = RunFolder(run).last_event("finish") and outcome(run) == outcome(unbroken)
    print(f"{KILLS} kills, {starting} in start-up and {saving} in a save: {'bit-identical' if same else 'DIFFERENT'}")
    return same


def faulty(name, launcher, run, number, faults):
    """One job, whose ranks get the signal `number` in turn, at random moments."""
    unbroken, steps, delays = run.with_name("unbroken-ranks"), 12 * FAULTS, []
    if not unbroken.exists():
        subprocess.run(
            [*command("train", "--devices=2"), *arguments(unbroken, steps)[1:]], capture_output=True, check=True
        )
    since = time.time()
    with run.with_suffix(".txt").open("w") as messages:
        job = psutil.Popen(
            [*launcher, *arguments(run, steps)[1:]], stdout=messages, stderr=messages, env=os.environ | LOOPBACK
        )
    try:
        for fault in range(faults):
            await_training(run, since, 10 * fault + 5, lambda: job.poll() is None)
            ranks = {child.environ().get("RANK"): child for child in job.children()}
            time.sleep(chance.uniform(0, 0.1))
            since = time.time()
            ranks[str(fault % 2)].send_signal(number)
            await_training(run, since, 0, lambda: job.poll() is None)
            delays.append(time.time() - since)
        same = job.wait(600) == 0 and outcome(run) == outcome(unbroken)
    except SystemExit:
        print(run.with_suffix(".txt").read_text()[-3000:])
        same = False
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*job.children(recursive=True), job]:
                process.kill()
    restarts, delay = len(events(run, "start")) - 1, statistics.median(delays or [0])
    print(
        f"{name}, a rank {'frozen' if number == signal.SIGSTOP else 'killed'}: recovered {len(delays)} times in "
        f"{faults}, with {restarts} restarts and a median of {delay:.0f} s "
        f"to the next step: {'bit-identical' if same else 'DIFFERENT'}"
    )
    return same


def both_faults(name, launcher, folder, faults):
    results = [
        faulty(name, launcher, folder / f"{name}-{each}", each, faults) for each in (signal.SIGKILL, signal.SIGSTOP)
    ]
    return all(results)


def ranks(folder):
    return both_faults("devices", command("train", "--devices=2"), folder, FAULTS)


def torchrun(folder):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2", *loopback]
    return both_faults("torchrun", [*launcher, "-m", "stoker", "train"], folder, 1)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    parts = {part.__name__: part for part in (kills, ranks, torchrun)}
    with TemporaryDirectory() as name:
        Path(name, "story.txt").write_text(prose(seed=0, sentences=1200), encoding="utf-8")
        results = [parts[part](Path(name)) for part in sys.argv[1:] or parts]
    sys.exit(not all(results))
