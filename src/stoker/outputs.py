"""Single files that a command writes at its end, under a name that the user gives.

Making one checks all that could stop the writing, before any time is spent. A file that is there already is replaced
only if it is empty, or if its content shows that Stoker wrote it as the same kind of output.
"""

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from stoker.errors import StokerError

_HEAD_BYTES = 2**16
_CHART_MAKER = "Stoker, with Matplotlib"
_RECORD_KEYS = ["model", "task", "row", "correct"]


def require_replaceable(path: Path, flag: str, is_ours: Callable[[BinaryIO], bool]) -> None:
    """Links are followed. A pipe or a terminal, such as /dev/stdout, holds nothing that could be lost."""
    try:
        if not path.exists() or path.is_fifo() or path.is_char_device():
            return
        if path.is_file():
            with path.open("rb") as file:
                if path.stat().st_size == 0 or is_ours(file):
                    return
    except OSError as error:
        raise StokerError(f"{flag} {path} cannot be checked: {error.strerror}. Choose another name.") from None
    what = "is a folder" if path.is_dir() else "would overwrite a file that is not an earlier output of this kind"
    raise StokerError(f"{flag} {path} {what}. Nothing was changed. Choose another name.")


def is_report(file: BinaryIO) -> bool:
    head = file.read(_HEAD_BYTES)
    return b"content=\"default-src 'none'; style-src 'sha256-" in head and " · Stoker</title>".encode() in head


def _is_chart(file: BinaryIO) -> bool:
    head = file.read(_HEAD_BYTES)
    in_svg, in_png = f"<dc:title>{_CHART_MAKER}</dc:title>", f"tEXtSoftware\0{_CHART_MAKER}"
    return in_svg.encode() in head or in_png.encode() in head


def _is_records(file: BinaryIO) -> bool:
    if file.read(10) != b'{"model": ':
        return False
    file.seek(0)
    try:
        return all(list(json.loads(line))[: len(_RECORD_KEYS)] == _RECORD_KEYS for line in file)
    except (ValueError, TypeError, RecursionError):
        return False


class _OutputFile:
    def __init__(self, name: str | os.PathLike[str], flag: str, is_ours: Callable[[BinaryIO], bool]) -> None:
        self.path = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib's raises on a name such as ~$notes)
        self._flag, self._is_ours = flag, is_ours
        require_replaceable(self.path, flag, is_ours)
        target = self.path if self.path.exists() else Path(os.path.realpath(self.path)).parent
        if not self.path.exists() and not target.is_dir():
            raise StokerError(f"{flag} {name} cannot be written: there is no folder {target}.")
        if not os.access(target, os.W_OK):
            raise StokerError(f"{flag} {name} cannot be written: {target} is not writable.")

    def _write(self, content: bytes) -> None:
        require_replaceable(self.path, self._flag, self._is_ours)  # the work may have taken hours
        try:
            self.path.write_bytes(content)
        except OSError as error:
            raise StokerError(f"{self._flag} {self.path} cannot be written: {error.strerror}.") from None


class RecordsFile(_OutputFile):
    """The rows of an evaluation, as JSON Lines."""

    def __init__(self, name: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> None:
        super().__init__(name, "--records", _is_records)
        if self.path.exists() and any(map(self.path.samefile, inputs)):
            raise StokerError(f"--records {name} would overwrite a file that is being scored. Choose another name.")

    def save(self, records: Iterable[Mapping[str, Any]]) -> None:
        lines = (json.dumps({key: record[key] for key in _RECORD_KEYS} | dict(record)) + "\n" for record in records)
        self._write("".join(lines).encode())


class ChartFile(_OutputFile):
    def __init__(self, name: str | os.PathLike[str]) -> None:
        if Path(name).suffix.lower() not in (".svg", ".png") or Path(name).is_dir():
            raise StokerError(f"--chart needs the name of an .svg or .png file, not '{name}'.")
        super().__init__(name, "--chart", _is_chart)
        if not find_spec("matplotlib"):
            raise StokerError("--chart needs matplotlib: pip install matplotlib.")

    @staticmethod
    def in_own_folder(path: Path) -> "ChartFile":
        """A chart under a fixed name in a folder that Stoker made, such as a sweep's. It takes the last one's place."""
        path.unlink(missing_ok=True)
        return ChartFile(path)

    def save(self, figure: Any) -> None:
        image, kind = io.BytesIO(), self.path.suffix[1:].lower()
        figure.savefig(image, format=kind, dpi=130, metadata={"Creator" if kind == "svg" else "Software": _CHART_MAKER})
        self._write(image.getvalue())
