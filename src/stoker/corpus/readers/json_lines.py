"""The lines of JSON Lines, which are parsed apart from the reading of their file so that workers can share them."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

DECODER = json.JSONDecoder(strict=False)  # people leave tabs in strings


class InvalidLine(NamedTuple):
    problem: str
    text: str
    is_cut: bool  # it ends the file with no line feed, as in a file that is cut off


def invalid(label: str, line: int, problem: object) -> str:
    return f"{label}, line {line}, is not valid JSON: {problem}. Repair or remove the record."


def parse_lines(lines: str, first: int) -> Iterator[tuple[int, Any]]:
    """Each line's number with its value, or with an `InvalidLine`."""
    each = lines.split("\n")
    for number, line in enumerate(each, first):
        if not line or line.isspace() or line == "\x1a":  # DOS ends a file with Ctrl-Z
            continue
        try:
            value = DECODER.decode(line)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            value = InvalidLine(problem, line, is_cut=number - first == len(each) - 1)
        except (RecursionError, ValueError) as error:
            value = InvalidLine(str(error), line, is_cut=False)
        yield number, value
