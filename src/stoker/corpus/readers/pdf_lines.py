"""A program that reads a PDF file on standard input, and writes the lines of its pages as JSON.

PDFium has no limits of its own, is not safe in threads, and ends its process if memory runs out. So it gets a process
for each file, whose memory and time are bounded. This file imports nothing of Stoker, and so starts quickly.
"""

import ctypes
import json
import math
import re
import sys
from contextlib import suppress
from typing import Any

import pypdfium2
from pypdfium2 import raw as pdfium

_LINE = re.compile(r"[^\s\0][^\r\n\x02\ufffe]*[\x02\ufffe]?")  # PDFium marks a hyphen at a line's end, and goes on


def _lines(page: Any) -> list[tuple[str, float, float, float, float]]:
    """Each line's text, left and right ends, baseline and font size. The axes turn with the text."""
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
        lines.append((content, place(first)[0], place(last)[0] + size / 2, baseline, size))
    return lines


def _is_drawn(page: Any) -> bool:
    """Whether it has a picture, or more strokes than a few rules."""
    kinds = [part.type for part in page.get_objects()]
    return pdfium.FPDF_PAGEOBJ_IMAGE in kinds or kinds.count(pdfium.FPDF_PAGEOBJ_PATH) > 20


def main() -> None:
    memory, seconds = map(int, sys.argv[1:])
    with suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    try:
        pages = []
        for page in pypdfium2.PdfDocument(sys.stdin.buffer.read()):
            lines = _lines(page)
            pages.append({"lines": lines, "is_drawn": len(lines) < 5 and _is_drawn(page)})
            page.close()
        json.dump({"pages": pages}, sys.stdout)
    except pypdfium2.PdfiumError as error:
        json.dump({"error": str(error)}, sys.stdout)


if __name__ == "__main__":
    main()
