"""Both halves of reading in one process, for callers that want only the texts and examples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

from stoker.corpus.decoding import empty
from stoker.corpus.ignoring import GENERATED, IGNORED, SECRET, VENDORED
from stoker.corpus.readers.formats import extract, scan
from stoker.corpus.readers.markers import Markers
from stoker.corpus.readers.raw import Document, Dropped, Item
from stoker.corpus.sources import SourceFile, shown
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.records import Example, Reading
from stoker.records.usage import Usage

_NAMED_SKIPS = 5
_EXPECTED = (IGNORED, VENDORED, GENERATED)  # what any project has, which is no cause for a warning


@dataclass
class RecordCounts:
    """The good and the bad records of one file."""

    good: int = 0
    bad: int = 0
    first_problem: str = ""

    def count(self, problem: str = "") -> None:
        """Count one record, which is bad if it has a `problem`."""
        if problem:
            self.bad += 1
            self.first_problem = self.first_problem or problem
        else:
            self.good += 1

    def __add__(self, later: "RecordCounts") -> "RecordCounts":
        return RecordCounts(self.good + later.good, self.bad + later.bad, self.first_problem or later.first_problem)

    def refuse_mostly_bad(self) -> None:
        """A bad record among good ones is dropped. Where most are bad, the file is not what it was taken for."""
        if self.bad > self.good:
            total = self.bad + self.good
            others = f" That file has {plural(self.bad, 'such record')} of {total:,}." if self.bad > 1 else ""
            raise StokerError(self.first_problem + others)


def read_documents(files: Sequence[SourceFile], reading: Reading | None = None) -> Iterator[Iterable[str]]:
    """As `read_items`, for a caller that has no use for examples: each is the text of its fields."""
    return (
        item
        for item in read_items(files, replace(reading or Reading(), format="text"))
        if not isinstance(item, Example)
    )


def read_items(
    files: Sequence[SourceFile], reading: Reading, markers: Markers | None = None
) -> Iterator[Iterable[str] | Example]:
    """Every example with a reply, and every document with text, in blocks that must be read before the next item.

    Raises if a named file has nothing, or if all the files have nothing.
    """
    skips, usage, found, markers = list[tuple[str, str]](), Usage(), False, markers or Markers()

    def numbered(file: SourceFile) -> Iterator[tuple[int, Item]]:
        number = 0
        for raw in markers.separate_pieces(scan(file, reading)):
            if raw.kind == "skipped":
                skips.append((raw.meta["reason"], raw.meta["message"]))
            for item in chain.from_iterable(map(markers.apply, extract(raw, usage))):
                number += not (isinstance(item, Document) and item.piece)
                yield number, item

    try:
        for file in files:
            records, skips_before = RecordCounts(), len(skips)
            for _, group in groupby(numbered(file), key=lambda each: each[0]):
                items = (item for _, item in group)
                first, rest = next(items), (item.text for item in items if isinstance(item, Document))
                if isinstance(first, Dropped):
                    if first.problem:
                        records.count(first.problem)
                    continue
                item = _unless_blank(first.text, rest) if isinstance(first, Document) else _with_reply(first)
                if item:
                    records.count()
                    found = True
                    yield item
            records.refuse_mostly_bad()
            if records.bad:
                log.warning("Passed over %s. The first: %s", plural(records.bad, "bad record"), records.first_problem)
            if not records.good and file.named:
                raise empty(shown(file.path))
            if not records.good and len(skips) == skips_before:
                skips.append(("empty", str(empty(shown(file.path)))))
    finally:  # a caller may need only the first few
        usage.report(shown(files[0].path) if len(files) == 1 else plural(len(files), "file"))
    if not found:
        raise StokerError(" ".join(["None of the source's files holds text.", *(message for _, message in skips[:1])]))
    report_skips(skips)


def report_skips(skips: Sequence[tuple[str, str]]) -> None:
    """Each is a reason and a message. It names the first few, with secrets first, and counts the rest by reason."""
    if expected := Counter(reason for reason, _ in skips if reason in _EXPECTED):
        counts = ", ".join(f"{reason} ({number:,})" for reason, number in expected.most_common())
        log.info("Left out these files and folders: %s. Name one as a source to read it.", counts)
    ordered = sorted((skip for skip in skips if skip[0] not in _EXPECTED), key=lambda skip: skip[0] != SECRET)
    for _, message in ordered[:_NAMED_SKIPS]:
        log.warning("Skipped a file. %s", message)
    if rest := Counter(reason for reason, _ in ordered[_NAMED_SKIPS:]):
        counts = ", ".join(f"{reason} ({number:,})" for reason, number in rest.most_common())
        log.warning("Skipped %s: %s.", plural(rest.total(), "more file"), counts)


def _with_reply(example: Example) -> Example | None:
    return example if example.replies else None


def _unless_blank(first: str, rest: Iterator[str]) -> Iterable[str] | None:
    leading = []
    for block in chain([first], rest):
        leading.append(block)
        if block.strip():
            return chain(leading, rest)
    return None
