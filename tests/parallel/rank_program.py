"""What the ranks in test_ranks.py run: one scene for each attempt. Under torchrun it is `-m rank_program`.

A rank notes what it sees in FOLDER/RANK.jsonl, where FOLDER is in the environment as NOTES.
"""

import ctypes
import json
import logging
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from stoker.errors import StokerError
from stoker.messages import log
from stoker.parallel.context import join_ranks
from stoker.parallel.heartbeat import exit_rank
from stoker.parallel.launch import send_to_launcher

FOLDER, RANK = Path(os.environ["NOTES"]), int(os.environ["RANK"])
NOTES = FOLDER / f"{RANK}.jsonl"
LAST = int(os.environ["WORLD_SIZE"]) - 1 == RANK


def note(**facts):
    with NOTES.open("a") as file:
        file.write(json.dumps(facts) + "\n")


def connected(ranks, timeout=100):
    return ranks.connected(torch.device("cpu"), timeout)


def summed(number):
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
            ranks.any(True)
            if LAST:
                action()
            others(ranks)

    return scene


def hang(ranks):
    with connected(ranks):
        group = torch.distributed.new_group()
        group.set_timeout(timedelta(seconds=0.2))
        ranks.barrier()
        while LAST and not ranks.heartbeat.failure:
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
    time.sleep(1.5 * ranks.is_main)  # a save that outlasts the heartbeat's grace
    note(caught=sorted(caught))
    raise KeyboardInterrupt


def deaf(ranks):
    signal.signal(signal.SIGINT, lambda *_: note(heard=True))
    idle(ranks)


def count_until_stopped(ranks):
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    for number in range(3):
        send_to_launcher([RANK, number])
    while not stops:
        time.sleep(0.01)
    note(saved=True)
    raise KeyboardInterrupt


def idle(ranks):
    note(ready=True)
    time.sleep(100)


SCENES = {
    "talk": talk,
    "kill": last_rank_does(lambda: os.kill(os.getpid(), signal.SIGKILL), lambda ranks: summed(1)),
    "freeze": last_rank_does(lambda: os.kill(os.getpid(), signal.SIGSTOP)),
    "hold the GIL": last_rank_does(lambda: ctypes.PyDLL(None).sleep(100)),
    "exit": last_rank_does(lambda: os._exit(7)),
    "refuse": last_rank_does(lambda: fail(StokerError("Bad shard.")), lambda ranks: time.sleep(100)),
    "crash": last_rank_does(lambda: 1 / 0),
    "signals": stop_on_signals,
    "idle": idle,
    "deaf": deaf,
    "count": count_until_stopped,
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
    outcomes = {}
    for name, scene in TOUR.items():
        try:
            with join_ranks(patience=24) as ranks:
                scene(ranks)
        except (StokerError, KeyboardInterrupt) as error:
            outcomes[name] = f"{type(error).__name__}: {error}"
    dist.init_process_group("gloo")
    with join_ranks() as ranks, join_ranks() as inner, connected(inner):
        outcomes["borrowed"] = ranks.gather([RANK])
    outcomes["left alone"] = summed(1)
    dist.destroy_process_group()
    note(tour=outcomes, logs=log.isEnabledFor(logging.WARNING))


def begin():
    """The number of this attempt."""
    attempt = NOTES.read_text().count('"pid"') if NOTES.exists() else 0
    note(pid=os.getpid(), born=psutil.Process().create_time(), threads=os.environ.get("OMP_NUM_THREADS"))
    return attempt


if __name__ == "__main__":
    first = begin() == 0
    if first:
        tour()
    try:
        with join_ranks(patience=4) as ranks:
            SCENES["freeze" if first else "talk"](ranks)
    except StokerError as failure:
        exit_rank(failure)
