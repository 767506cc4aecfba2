"""A PDF file's text layer, as paragraphs without the running heads."""

import json
import re
import subprocess
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from stoker.corpus import unpacking
from stoker.corpus.decoding import NotText, joined_surrogates
from stoker.corpus.readers.package import encrypted
from stoker.corpus.unpacking import Damaged, Stream
from stoker.errors import StokerError
from stoker.messages import log

_MOST_MEMORY = 2**32  # bytes
_BASE_MEMORY = 2**27  # for Python and PDFium themselves
_BASE_SECONDS, _SECONDS_PER_MIB = 30, 60  # of processor time; a book takes about one for each MiB

_MARGIN = 0.22  # of a page's height, in which a running head may stand; LaTeX's page numbers are far up
_NUMBERED_PART = re.compile(r"(question|exercise|problem|example|task|step|lesson|chapter|day|week) \d+", re.IGNORECASE)

_HYPHENS = "\x02\ufffe\xad"  # at a line's end
_UNREADABLE = re.compile("[\0\x01\x03-\x08\x0b-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
_LIGATURES = {point: unicodedata.normalize("NFKC", chr(point)) for point in range(0xFB00, 0xFB07)}
_ITEM = re.compile(r"[•◦▪●■‣*–-]\s|\(?(\d{1,2}|[a-z])[.)]\s|\[\d+\]\s")
_ROMAN = re.compile(r"[ivxl]+")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u9fff\uff00-\uffef]")
_BROKEN_WORD = re.compile(rf"(?<!\w)(\w*)[{_HYPHENS}](\w*)")


class Line(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float  # upwards
    size: float
    height: float  # from 0 at the foot of the page to 1 at its top


def pdf_text(data: bytes, stream: Stream) -> str:
    found = _read_pages(data, stream.label)
    pages = [[Line(*line) for line in page["lines"]] for page in found]
    stream.expansion.count(stream.layer + 1, sum(len(line.text) for lines in pages for line in lines))
    garbled = set(filter(lambda number: _is_garbled(pages[number]), range(len(pages))))
    pages = [[] if number in garbled else lines for number, lines in enumerate(pages)]
    drawn = {number for number, page in enumerate(found) if page["is_drawn"]}
    pages = _without_running_heads(pages, drawn)

    unread = [number + 1 for number in sorted(drawn | garbled) if not pages[number]]
    if unread and not any(pages):
        problem = "has fonts that do not say which letters they draw" if garbled else "is a scan: it has no text layer"
        raise NotText(f"{stream.label} {problem}. Recognise its text first, with a tool such as OCRmyPDF.", "scan")
    if unread:
        log.warning(
            "%s: no text on %s %s of %d. If that is a scan, recognise its text first, with a tool such as OCRmyPDF.",
            stream.label,
            "pages" if len(unread) > 1 else "page",
            _ranges(unread),
            len(pages),
        )
    text = _UNREADABLE.sub("", "".join(_flowed(pages))).translate(_LIGATURES)
    return _mend_words(joined_surrogates(text))


def _read_pages(data: bytes, label: str) -> list[dict[str, Any]]:
    if b"%%EOF" not in data[-(2**16) :]:  # PDFium would give the pages that it can find
        raise Damaged(label, "it does not end as a PDF file does")
    memory = min(_BASE_MEMORY + unpacking.FREE_EXPANSION + unpacking.MAX_RATIO * len(data), _MOST_MEMORY)
    seconds = _BASE_SECONDS + _SECONDS_PER_MIB * len(data) // 2**20
    program = Path(__file__).with_name("pdf_lines.py")
    done = subprocess.run([sys.executable, "-P", program, str(memory), str(seconds)], input=data, capture_output=True)
    if b"ModuleNotFoundError" in done.stderr:
        raise StokerError(f"Reading {label} needs pypdfium2. Install it with: pip install pypdfium2")
    if done.returncode:
        raise StokerError(
            f"{label} is damaged, or expands past the limit of {memory >> 20} MiB and {seconds} seconds for a PDF "
            "file of its size. Save it again, or leave it out."
        )
    result = json.loads(done.stdout)
    if re.search("password|security", result.get("error", ""), re.IGNORECASE):
        raise encrypted(label)
    if "error" in result:
        raise Damaged(label, result["error"].rstrip("."))
    return result["pages"]


def _is_garbled(lines: list[Line]) -> bool:
    text = "".join(line.text for line in lines)
    return 3 * len(_UNREADABLE.findall(text)) > len(text)


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _without_running_heads(pages: list[list[Line]], drawn: set[int]) -> list[list[Line]]:
    """A running head or foot stands apart at a page's edge, in small type, and recurs there or counts the pages."""
    sizes = Counter[int]()
    for line in (line for lines in pages for line in lines):
        sizes[round(line.size)] += len(line.text)
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    marks = defaultdict[tuple[Any, ...], list[tuple[int, Line]]](list)
    for number, lines in enumerate(pages):
        for line in _at_edges(lines, number in drawn):
            if line.size < 1.15 * body_size + 0.5:
                for mark in _marks_of(line.text, number):
                    marks[round(line.baseline / 4), mark].append((number, line))
    least = 2 if len(pages) < 5 else 3
    running = {each for found in marks.values() if len({number for number, _ in found}) >= least for each in found}
    # Where most pages have a head, so has a chapter that is too short for its own to recur.
    heights = Counter(round(line.baseline / 4) for _, line in running)
    for (height, _), found in marks.items():
        if len(pages) >= 10 and 2 * heights[height] > len(pages):
            running.update(found)
    return [[line for line in lines if (number, line) not in running] for number, lines in enumerate(pages)]


def _at_edges(lines: list[Line], is_drawn: bool) -> Iterator[Line]:
    """At the top and at the bottom, the one or two rows that a wide gap parts from the rest."""
    if is_drawn and len(lines) < 3:  # a stamp on a scan
        yield from (line for line in lines if len(line.text) < 60)
    heights = sorted({round(line.baseline) for line in lines})
    for inwards in (heights[:3], heights[::-1][:3]):
        for rows, (outer, inner) in enumerate(pairwise(inwards), 1):
            edge = [line for line in lines if round(line.baseline) in inwards[:rows]]
            if abs(outer - inner) > 1.9 * max(line.size for line in edge):
                yield from (line for line in edge if len(line.text) < 150 and not _MARGIN < line.height < 1 - _MARGIN)
                break


def _marks_of(text: str, page: int) -> Iterator[tuple[Any, ...]]:
    """What stays the same from page to page, if this line is a running head."""
    yield ("roman",) if _ROMAN.fullmatch(text) else ("text", text)
    if _NUMBERED_PART.fullmatch(text):  # one on each page counts as the pages do
        return
    for number in re.finditer(r"(?<![\d.])\d{1,5}(?![\d.])", text):
        before, after = text[: number.start()], text[number.end() :]
        if not (before and after) and not text.endswith((".", "?", "!", ":")):
            yield "number", int(number[0]) - page
        elif not text.endswith((".", "?", "!", ":")):
            yield "number", int(number[0]) - page, before, after


def _flowed(pages: list[list[Line]]) -> Iterator[str]:
    """The lines and what stands between them: a space where one was wrapped, and a blank line after a paragraph."""
    steps = Counter(
        round((above.baseline - below.baseline) / above.size, 1)
        for lines in pages
        for above, below in pairwise(lines)
        if len(above.text) > 40 and 0.8 < (above.baseline - below.baseline) / above.size < 2.7
    )
    # The spacing of lines, in font sizes, is the least that is common.
    spacing = min((step for step, count in steps.items() if 5 * count >= max(steps.values())), default=1.2)
    previous, margin = None, 0.0
    for lines in pages:
        for index, line in enumerate(lines):
            if previous:
                yield _between(previous, line, margin, spacing, is_new_page=not index)
            yield line.text
            column = [other for other in lines[max(0, index - 12) : index + 13] if abs(other.left - line.left) < 60]
            previous, margin = line, max((other.right for other in column), default=line.right)


def _between(above: Line, below: Line, margin: float, spacing: float, is_new_page: bool) -> str:
    size = max(above.size, below.size)
    step = (above.baseline - below.baseline) / size
    if above.text[-1] in _HYPHENS:
        return ""
    if abs(step) < 0.7 and not is_new_page and below.left > above.left:  # PDFium breaks a line at a raised character
        is_close = below.left - above.right < 0.3 * size
        if is_close and step < -0.2 and below.size < above.size:
            return "^"
        return "" if is_close and (abs(step) > 0.1 or not below.text[0].isalnum()) else " "
    is_unspaced = _UNSPACED.match(above.text[-1]) and _UNSPACED.match(below.text)
    next_word = 1 if is_unspaced else len(below.text.split()[0])
    # A row of a table is wide for its few characters.
    is_prose = 14 < (above.right - above.left) / above.size < 0.68 * len(above.text.encode(errors="replace"))
    was_wrapped = is_prose and above.right + 0.6 * size * (next_word + 3) > margin
    is_ended = above.text.rstrip("\"'”’)").endswith((".", "?", "!", ":", "。"))
    if abs(above.size - below.size) > 0.12 * size and not (was_wrapped and below.text[0].islower()):
        return "\n\n"
    if is_new_page or step < 0:  # or a new column
        if is_ended or not was_wrapped:
            return "\n\n"
    elif step > 1.15 * spacing + 0.05 or (
        is_ended and 0.8 * size < below.left - above.left < 4 * size and not _ITEM.match(above.text)
    ):
        return "\n\n"
    if not was_wrapped or _ITEM.match(below.text):
        return "\n"
    return "" if is_unspaced or re.search(r"\w[-–—]$", above.text) else " "


def _mend_words(text: str) -> str:
    """A hyphen at a line's end stays if the document's own words show that it belongs there."""
    words = set(re.findall(r"\w+", _BROKEN_WORD.sub(" ", text).lower()))
    compounds = set(re.findall(r"(?<!\w)(?=(\w+-\w+))", text.lower()))

    def mend(broken: re.Match[str]) -> str:
        start, end = broken[1], broken[2]
        if f"{start}{end}".lower() in words:
            return start + end
        are_words = all(len(half) > 3 and half.lower() in words for half in (start, end))
        is_name = not end[:1].islower() and not (start + end).isupper()
        return f"{start}-{end}" if f"{start}-{end}".lower() in compounds or are_words or is_name else start + end

    return _BROKEN_WORD.sub(mend, text)
