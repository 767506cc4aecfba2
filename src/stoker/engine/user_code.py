"""A function of the user's, named as FILE.py:NAME."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.errors import StokerError, guarded


def locate(address: str, flag: str) -> tuple[Path, str]:
    file, _, name = address.rpartition(":")
    if not (file and name.isidentifier() and (path := Path(file).expanduser()).is_file()):
        raise StokerError(f"{flag} takes FILE.py:NAME, a function in a file that exists, and not {address}.")
    return path.resolve(), name


def read_function(address: str, flag: str) -> Callable[..., Any]:
    """It runs the file, which may import the modules beside it."""
    path, name = locate(address, flag)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    if not callable(function := guarded(f"The {flag[2:]} {address}", runpy.run_path, str(path)).get(name)):
        raise StokerError(f"{address.rpartition(':')[0]} has no function {name}.")
    return function
