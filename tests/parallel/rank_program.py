"""What the ranks in test_ranks.py run: `python -m rank_program FOLDER SCENE...`, one scene for each attempt.

A rank notes what it sees in FOLDER/RANK.jsonl. PyTorch is imported only by the scenes that join.
"""

import json
import logging
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil

from stoker.errors import StokerError
from stoker.messages import log
from stoker.parallel.launch import run_rank

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
LAST = int(os.environ["WORLD_SIZE"]) - 1 == RANK
PATIENCE = 2


def note(**facts):
    with (FOLDER / f"{RANK}.jsonl").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def connected(ranks, timeout=100):
    import torch

    return ranks.connected(torch.device("cpu"), timeout)


def summed(number):
    import torch

    total = torch.tensor(number)
    torch.distributed.all_reduce(total)
    return total.item()


def talk(ranks):
    shared = ranks.broadcast_object({"from": ranks.rank})
    for _ in range(2):
        with connected(ranks):
            sockets = psutil.Process().net_connections()
            note(
                place=[ranks.rank, ranks.world_size, ranks.local_rank, ranks.local_size, len(ranks.hosts)],
                said=[shared, ranks.any(False), ranks.any(LAST), ranks.gather([RANK + 0.1]), summed(RANK + 1)],
                addresses=sorted({socket.laddr.ip for socket in sockets if socket.status == "LISTEN"}),
                logs=log.isEnabledFor(logging.WARNING),
                attempt=ranks.attempt,
            )


def fail(error):
    raise error


def last_rank_does(action, others=lambda ranks: ranks.any(False)):
    def scene(ranks):
        with connected(ranks):
            ranks.barrier()
            if LAST:
                action()
            others(ranks)

    return scene


def hang(ranks):
    import torch

    with connected(ranks):
        group = torch.distributed.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        ranks.barrier()
        while LAST and not ranks.watchdog.verdict:
            time.sleep(0.01)
        if not LAST:
            torch.distributed.all_reduce(torch.zeros(1), group=group)


def stop_on_signals(ranks):
    caught = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: caught.append(int(number)))
    with connected(ranks):
        note(ready=True)
        while not ranks.any(ranks.is_main and len(caught) >= 3):
            time.sleep(0.01)
        ranks.barrier()
    time.sleep(1.5 * ranks.is_main)  # a save that outlasts the watchdog's grace
    note(caught=sorted(caught))
    raise KeyboardInterrupt


def idle(ranks=None):
    note(ready=True)
    time.sleep(100)


SCENES = {
    "talk": talk,
    "kill": last_rank_does(lambda: os.kill(os.getpid(), signal.SIGKILL), lambda ranks: summed(1)),
    "freeze": last_rank_does(lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "refuse": last_rank_does(lambda: fail(StokerError("Bad shard.")), lambda ranks: time.sleep(100)),
    "crash": last_rank_does(lambda: 1 / 0),
    "signals": stop_on_signals,
    "idle": idle,
}

# Failures that every rank survives, so that one set of processes can go through them all.
TOUR = {
    "share": lambda ranks: ranks.broadcast_object(ranks.is_main and (FOLDER / "absent").read_text()),
    "together": lambda ranks: fail(StokerError("Diverged.")),
    "crash": SCENES["crash"],
    "stop": lambda ranks: fail(KeyboardInterrupt()),
    "lone stop": last_rank_does(lambda: fail(KeyboardInterrupt())),
    "early end": lambda ranks: ranks.is_main or ranks.broadcast_object(),
    "hang": hang,
}


def tour():
    import torch.distributed as dist

    from stoker.parallel.context import joined

    outcomes = {}
    for name, scene in TOUR.items():
        try:
            with joined(patience=60 if name in ("together", "stop") else 12) as ranks:
                scene(ranks)
        except (StokerError, KeyboardInterrupt) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    dist.init_process_group("gloo")
    with joined() as ranks, joined() as inner, connected(inner):
        outcomes["borrowed"] = ranks.gather([RANK])
    outcomes["left alone"] = summed(1)
    dist.destroy_process_group()
    note(tour=outcomes, logs=log.isEnabledFor(logging.WARNING))


if __name__ == "__main__":
    notes = FOLDER / f"{RANK}.jsonl"
    scene = sys.argv[2 + (notes.read_text().count('"pid"') if notes.exists() else 0)]
    note(pid=os.getpid(), born=psutil.Process().create_time(), threads=os.environ.get("OMP_NUM_THREADS"))
    if scene == "deaf":
        signal.signal(signal.SIGINT, lambda *_: note(heard=True))
        idle()
    elif scene == "exit":
        sys.exit(7) if LAST else idle()
    elif scene == "freeze at once":
        os.kill(os.getpid(), signal.SIGSTOP) if LAST else idle()
    elif scene == "tour":
        tour()
        scene = "freeze"
    run_rank(SCENES[scene], PATIENCE)
