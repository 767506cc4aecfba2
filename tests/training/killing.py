"""Runs that are caught just before each change on disk. An audit hook stays for good, so each needs its own process."""

import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from itertools import count

import stoker
from support import snapshot

CHANGES = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate"}


def before_each_change(act):
    """Other threads that are about to make a change wait for `act`, whose own changes are not reported."""
    turn, acting = threading.Lock(), threading.local()

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in CHANGES) and not getattr(acting, "now", False):
            with turn:
                acting.now = True
                act()
                acting.now = False

    sys.addaudithook(audit)


def train_until_killed(source, out, options, changes_allowed):
    changes = count()
    before_each_change(lambda: next(changes) == changes_allowed and os.kill(os.getpid(), signal.SIGKILL))
    stoker.train(source, out, **options)


def state(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*")), snapshot(folder)


def train_and_copy(source, out, options, copies):
    """Each folder in `copies` is a state in which a kill could have left the parent of `out`."""
    seen = []

    def copy():
        while True:  # another thread may be in the middle of a change
            shutil.rmtree(target := copies / f"{len(seen):04d}", ignore_errors=True)
            with suppress(OSError):
                if (now := state(out.parent)) in seen:
                    return
                if state(shutil.copytree(out.parent, target, symlinks=True)) == now == state(out.parent):
                    return seen.append(now)

    before_each_change(copy)
    stoker.train(source, out, **options)
