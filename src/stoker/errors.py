"""The one exception that Stoker raises on purpose, and how a failure in a user's own code becomes one."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class StokerError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy.

    The command line prints it without a traceback and exits with `status`.
    """

    status = 2


def guarded(who: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Call a function of the user's. Whatever it raises is their mistake, and is reported with their line."""
    try:
        return function(*arguments, **named)
    except (Exception, SystemExit) as error:
        where = ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("stoker", "torch", "runpy"):
                where = f" ({Path(frame.f_code.co_filename).name}, line {line})"
                break
        raise StokerError(f"{who} failed with {type(error).__name__}: {error}{where}") from None
