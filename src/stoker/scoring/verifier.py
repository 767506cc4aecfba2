"""math-verify, in a process of its own that is started when it is first needed.

SymPy can spend hours inside one integer operation, as on 10^{10^{10}}, and neither a Python signal handler nor another
thread can interrupt that. So the operating system ends the process when a comparison has used up its time. The process
runs this file as a script, and so never imports PyTorch.
"""

import atexit
import faulthandler
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

from stoker.errors import StokerError

# Of processor time where the system can count it, so that a busy machine gives the same marks as an idle one.
SECONDS = 5.0


class _Verifier:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must not share its parent's pipes."""
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, gold: str, answer: str) -> bool:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                self._process.stdin.write(json.dumps([gold, answer, SECONDS]).encode() + b"\n")
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # out of time, or interrupted with a reply still to come
                    self.close()
            return reply.strip() == b"true"

    def _start(self) -> None:
        self.close()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C lets a run finish its step, whose rewards must still be right
        )
        assert self._process.stdout
        if (greeting := self._process.stdout.readline().decode(errors="replace").strip()) != "ready":
            raise StokerError(
                f"Marking mathematics needs math-verify, which did not start: {greeting or 'its process ended'}. "
                "Install it with: pip install math-verify."
            )

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()


_verifier = _Verifier()
atexit.register(_verifier.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_verifier.forget)


@lru_cache(2**14)
def equivalent(gold: str, answer: str) -> bool:
    """Whether two LaTeX expressions have the same value. What cannot be parsed or decided in time is not."""
    return _verifier.ask(gold, answer)


def compare(gold: str, answer: str) -> bool:
    """`equivalent` in this process, with no limit on its time."""
    import math_verify

    expected, given = _parsed(gold), _parsed(answer)
    if expected is None or given is None or _plainly_differ(expected, given, braced=answer.startswith("\\{")):
        return False
    # Its default rounds to 6 decimals, which would make 0.0000672 equal to 0.0000673.
    options = {"float_rounding": 12, "allow_set_relation_comp": True, "timeout_seconds": None}
    return bool(math_verify.verify(expected, given, **options))


@lru_cache(256)
def _parsed(latex: str) -> Any:
    """Only the LaTeX grammar reads the text. math-verify's reader of plain expressions would pass it to `eval`."""
    import math_verify

    # Units are gone by now, and its own rule for them would read 2t as 2.
    rules = math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    reader = math_verify.LatexExtractionConfig(boxed_match_priority=-1, normalization_config=rules)
    found = math_verify.parse(f"$${latex}$$", [reader], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def _plainly_differ(expected: Any, given: Any, braced: bool) -> bool:
    """Two cases that math-verify lets pass: a set for an ordered pair, and unequal numbers that are both tiny."""
    import sympy

    ordered = (sympy.Tuple, sympy.Interval)
    if isinstance(expected, sympy.FiniteSet) and isinstance(given, ordered):
        return True
    if isinstance(expected, ordered) and isinstance(given, sympy.FiniteSet):
        return braced
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (expected, given)):
        return False
    try:
        first, second = (each.doit().evalf(30, strict=True) for each in (expected, given))
        return bool(abs(first - second) > abs(first) / 10**10)
    except (ArithmeticError, TypeError, ValueError):  # such as a zero in disguise, or infinity
        return False


def _end_process_after(seconds: float) -> None:
    """0 cancels it."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    try:
        greeting = "ready" if compare("x+1", "1+x") else "it cannot read LaTeX"
    except ImportError as error:
        greeting = " ".join(str(error).split())
    print(greeting, file=replies, flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        _end_process_after(seconds)
        reply = compare(gold, answer)
        _end_process_after(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
