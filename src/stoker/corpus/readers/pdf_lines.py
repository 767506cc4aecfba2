"""A program that reads a PDF file on standard input, and writes the lines of its pages as JSON.

PDFium has no limits of its own, is not safe in threads, and ends its process if memory runs out. So it gets a process
for each file, whose memory and time are bounded. This file imports nothing of Stoker, and so starts quickly.
"""

import ctypes
import json
import math
import re
import sys
import zlib
from contextlib import suppress
from typing import Any

import pypdfium2
from pypdfium2 import raw as pdfium

_LINE = re.compile(r"[^\s\0][^\r\n\x02\ufffe]*[\x02\ufffe]?")  # PDFium marks a hyphen at a line's end, and goes on
_STREAM = re.compile(rb">>\s*stream\r?\n(?=\x78[\x01\x5e\x9c\xda])")  # one that begins as zlib's do


def _lines(page: Any) -> list[tuple[str, float, float, float, float, float]]:
    """Each line's text, left and right ends, baseline, font size, and height as a share of the page's.

    The axes turn with the text.
    """
    left, bottom, right, top = page.get_bbox()
    layer = page.get_textpage()
    handle, count = layer.raw, layer.count_chars()
    text = layer.get_text_range() if count else ""
    if len(text) != count:  # PDFium leaves out some characters, and the places must agree
        text = "".join(chr(min(pdfium.FPDFText_GetUnicode(handle, at), 0x10FFFF)) for at in range(count))
    x, y, matrix = ctypes.c_double(), ctypes.c_double(), pdfium.FS_MATRIX()

    def place(at: int) -> tuple[float, float]:
        pdfium.FPDFText_GetCharOrigin(handle, at, x, y)
        return x.value * cos + y.value * sin, y.value * cos - x.value * sin

    lines = []
    for line in _LINE.finditer(text):
        content = line[0].rstrip()
        first, last = line.start(), line.start() + len(content) - 1
        middle = next(at for at in range((first + last) // 2, last + 1) if not text[at].isspace())
        pdfium.FPDFText_GetMatrix(handle, middle, matrix)
        scale = math.hypot(matrix.a, matrix.b) or 1.0
        cos, sin = matrix.a / scale, matrix.b / scale
        size = abs(pdfium.FPDFText_GetFontSize(handle, middle)) * math.hypot(matrix.c, matrix.d) or 10.0
        raised = []
        for digit in re.finditer(r"(?<=\S)[−–\d-]", content):
            at = first + digit.start()
            if 0.2 * size < place(at)[1] - place(at - 1)[1] < 0.7 * size:
                raised.append(digit.start())
        for at in reversed(raised):
            content = f"{content[:at]}^{content[at:]}"
        baseline = sorted(place(at)[1] for at in (first, middle, last))[1]
        corners = [up * cos - across * sin for across in (left, right) for up in (bottom, top)]
        height = (baseline - min(corners)) / (max(corners) - min(corners) or 1.0)
        lines.append((content, place(first)[0], place(last)[0] + size / 2, baseline, size, height))
    return lines


def _is_drawn(page: Any) -> bool:
    """Whether it has a picture, or more strokes than a few rules."""
    kinds = [part.type for part in page.get_objects()]
    return pdfium.FPDF_PAGEOBJ_IMAGE in kinds or kinds.count(pdfium.FPDF_PAGEOBJ_PATH) > 20


def _check_streams(data: bytes) -> None:
    """Raises zlib.error for a damaged one. PDFium would give a page's text up to the damage, and say nothing."""
    if b"/Encrypt" in data:
        return
    at = 0
    while (start := _STREAM.search(data, at)) and (end := data.find(b"endstream", start.end())) >= 0:
        entries = data[at : start.start()].rpartition(b" obj")[2]
        if b"/FlateDecode" in entries and b"/Image" not in entries:
            packed, unpacker = data[start.end() : end].rstrip(b"\r\n"), zlib.decompressobj()
            for block in range(0, len(packed), 2**12):  # each expands to 4 MiB at most
                unpacker.decompress(packed[block : block + 2**12])
        at = end


def main() -> None:
    memory, seconds = map(int, sys.argv[1:])
    with suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    try:
        data, pages = sys.stdin.buffer.read(), []
        _check_streams(data)
        for page in pypdfium2.PdfDocument(data):
            lines = _lines(page)
            pages.append({"lines": lines, "is_drawn": len(lines) < 5 and _is_drawn(page)})
            page.close()
        json.dump({"pages": pages}, sys.stdout)
    except zlib.error:
        json.dump({"error": "a compressed part of it is corrupt"}, sys.stdout)
    except pypdfium2.PdfiumError as error:
        json.dump({"error": str(error)}, sys.stdout)


if __name__ == "__main__":
    main()
