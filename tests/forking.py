"""Processes that start with PyTorch and Stoker imported, which saves each of them up to five seconds.

A fork gets the caller's environment, folder and streams as they are when it starts. It shares the hash seed and
whatever was read at import time with all other forks, and it skips `atexit`, so a test of those needs `subprocess`.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.reduction import DupFd
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import psutil
import torch

from stoker.parallel.heartbeat import LAUNCH_PID

# None of these may touch CUDA, which does not survive a fork.
_IMPORTED = [
    "stoker.training",
    "stoker.cli",
    "stoker.compiled",
    "torch.distributed.launcher",
    "stoker.report.page",
    "tensorboard.plugins.text.summary_v2",
    "pytest",
]
if not torch.cuda.is_available():
    _IMPORTED += ["torch._dynamo", "torch.distributed.fsdp"]  # which sharding and recomputation import late


def forks():
    """A `multiprocessing` context. A process has only one fork server, so all tests must ask for it here."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    return context


class Fork:
    """`subprocess.Popen` for `python -m MODULE`, `python -c CODE` or `python SCRIPT`. Streams are files, not PIPE."""

    def __init__(self, command, env=None, cwd=None, stdin=None, stdout=None, stderr=None, start_new_session=False):
        assert command[0] == sys.executable
        self.args = [str(word) for word in command]
        with ExitStack() as stack:
            streams = []
            for number, stream in enumerate((stdin, stdout, stderr)):
                if stream == subprocess.DEVNULL:
                    stream = stack.enter_context(Path(os.devnull).open("r+b"))
                streams.append(_Descriptor(number if stream is None else stream.fileno()))
            state = (dict(os.environ if env is None else env), cwd or Path.cwd(), streams, start_new_session)
            self._process = forks().Process(target=_become, args=(self.args[1:], *state))
            self._process.start()
        self.pid = self._process.pid
        while start_new_session and self.returncode is None:  # as with Popen, the session is there on return
            with suppress(ProcessLookupError):
                if os.getpgid(self.pid) == self.pid:
                    break
            time.sleep(0.002)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run_forked(command, timeout=600, **options):
    """`subprocess.run` with `capture_output` and `text`."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = Fork(command, stdout=stdout, stderr=stderr, **options)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, stdout.read(), stderr.read())


def call_forked(function, *arguments):
    """The exit status of a fork that calls `function`, which is in a module that it can import."""
    process = forks().Process(target=function, args=arguments)
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


@contextmanager
def forked_ranks():
    """A context in which `launch`, and so `train(devices=...)`, starts its ranks as forks."""
    started = defaultdict(dict)

    def start(args, env, **options):
        fork = Fork(args, env, **options)
        started[env["TORCHELASTIC_RUN_ID"]][int(env["RANK"])] = psutil.Process(fork.pid)
        return fork

    with (
        patch("torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler.Popen", start),
        patch("stoker.parallel.launch._find_ranks", lambda attempt: dict(started[attempt])),
    ):
        yield


class _Descriptor:
    """The server can hand a descriptor on only while the process is being pickled."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return tuple, ([DupFd(self.number)],)


def _become(words, environment, folder, streams, new_session):
    if new_session:
        os.setsid()
    for number, (stream,) in enumerate(streams):
        os.dup2(received := stream.detach(), number)
        os.close(received)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    if LAUNCH_PID in environment:  # a rank ends when this is not its parent
        os.environ[LAUNCH_PID] = str(os.getppid())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    match words[words[0] == "-P" :]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *arguments]:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case arguments:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
