"""The command line. Each command is a thin call of the Python API, imported only when it runs."""

import os
import sys

from stoker.cli.commands import app
from stoker.errors import StokerError
from stoker.messages import printable


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="stoker")
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (StokerError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        print(printable(f"error: {message}"), file=sys.stderr)
        sys.exit(error.status if isinstance(error, StokerError) else StokerError.status)
