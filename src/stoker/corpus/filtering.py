"""The first two stages: files are cut into parts, and then each document is repaired and filtered on its own."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from stoker.charsets import is_binary
from stoker.corpus.examples import EXCLUDED, write_examples
from stoker.corpus.readers import Document, Dropped, Markers, Raw, extract, in_pieces, scan
from stoker.corpus.readers.serial import RecordCounts
from stoker.corpus.settings import CleaningSettings
from stoker.corpus.sources import SourceFile
from stoker.corpus.spool import AS_CLEANED, Note, Part, as_compared
from stoker.corpus.tasks import writing
from stoker.records import Example, Reading
from stoker.records.usage import Usage

if TYPE_CHECKING:
    from stoker.corpus.exclusion import Excluded

PART_CHARACTERS = 2**22
_EXAMPLE_CHARACTERS = 2**19
_PART_RECORDS = 2**15

# A first byte of UTF-8 and a following one, as Windows-1252 or Latin-1 shows them.
_MISREAD = re.compile("[Â-ô][\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]")
_PERHAPS = re.compile(rb"\xc3[\x82-\xb4][\xc2\xc5\xc6\xcb\xe2]")  # the same in UTF-8, and ten times as fast to find


def cut_into_parts(files: Sequence[SourceFile], reading: Reading, markers: Markers, stem: Path) -> int:
    """Writes `STEM-0.raw` and so on, and returns how many. A compressed file can only be read in order, so this
    does nothing that could wait for the next stage."""
    batch: list[Raw] = []
    count = size = 0

    def flush() -> None:
        nonlocal count, size
        payloads = [raw.payload.encode() for raw in batch]
        index = [(raw.kind, len(payload), raw.meta) for raw, payload in zip(batch, payloads, strict=True)]
        with writing(stem.with_name(f"{stem.name}-{count}.raw")) as file:
            file.writelines([json.dumps(index).encode(), b"\n", *payloads])
        count, size = count + 1, 0
        batch.clear()

    for raw in (raw for file in files for raw in markers.separate_pieces(scan(file, reading))):
        batch.append(raw)
        size += len(raw.payload)
        has_examples = raw.meta.get("schema", {}).get("has_examples")  # which take longer, so their parts are smaller
        if size >= (_EXAMPLE_CHARACTERS if has_examples else PART_CHARACTERS) or len(batch) >= _PART_RECORDS:
            flush()
    if batch:
        flush()
    return count


def _raws(path: Path) -> Iterator[Raw]:
    with path.open("rb") as file:
        for kind, size, meta in json.loads(file.readline()):
            yield Raw(kind, file.read(size).decode(), meta)


@dataclass(frozen=True)
class DocumentFilter:
    settings: CleaningSettings
    markers: Markers
    excluded: tuple[Path, list[int]] | None = None  # what `exclusion.write_runs` made
    is_val: bool = False  # validation text is scored as the user gave it, apart from its encoding

    def __call__(self, part: Part) -> dict[str, Any]:
        """Writes the part's documents and examples.

        Returns the number of `rows` of text, what `write_examples` says of the `examples`, the `skipped` files with
        reason and message, the `fields` with whether each was used, and the `records` counted in each file of examples.
        """
        excluded = None
        if self.excluded:
            from stoker.corpus.exclusion import Excluded

            excluded = Excluded(*self.excluded)
        rows, examples = list[tuple[bytes, Note, bool]](), list[Example | Dropped]()
        skipped, usage = list[tuple[str, str]](), Usage()
        records: dict[str, RecordCounts] = defaultdict(RecordCounts)
        for raw in _raws(part.file("raw")):
            if raw.kind == "skipped":
                rows.append((b"", {"id": raw.meta["id"], "reason": raw.meta["reason"]}, True))
                skipped.append((raw.meta["reason"], raw.meta["message"]))
            has_examples = raw.meta.get("schema", {}).get("has_examples")
            for item in (item for found in extract(raw, usage) for item in self.markers.apply(found)):
                if isinstance(item, Document):
                    rows += [self._row(piece, excluded) for piece in in_pieces(item)]
                elif isinstance(item, Dropped) and not item.problem:
                    rows.append((item.text.encode(), {"id": item.id, "reason": item.reason}, True))
                else:
                    examples.append(item)
                if has_examples:
                    records[raw.meta["label"]].count(item.problem if isinstance(item, Dropped) else "")
        if rows:
            texts, notes, opens = map(list, zip(*rows, strict=True))
            compared = map(as_compared, texts, notes)
            digests = [xxhash.xxh3_64_intdigest(text.strip().replace(b"\r\n", b"\n")) for text in compared]
            part.write(texts, notes, digests, opens)
        written = write_examples(part, examples, None if self.is_val else excluded) if examples else None
        counts = {label: asdict(each) for label, each in records.items()}
        return {"rows": len(rows), "examples": written, "skipped": skipped, "fields": usage.fields, "records": counts}

    def _row(self, document: Document, excluded: "Excluded | None") -> tuple[bytes, Note, bool]:
        text, note = self._filter(document, self.settings.clean, excluded)
        if self.is_val:
            cleaned, gentle = text, "none" if self.settings.clean == "none" else "basic"
            text, note = self._filter(document, gentle, None)
            if cleaned != text:
                note[AS_CLEANED] = cleaned.decode()
        return text, {"id": document.id} | note, not document.piece

    def _filter(self, document: Document, level: str, excluded: "Excluded | None") -> tuple[bytes, Note]:
        """A document that stays gets its edited text, and one that goes keeps the text that it came with."""
        whole, edits = document.piece is None, dict[str, int]()
        text, original = document.text, document.text.encode()
        if level != "none" and (text := repair(text)) != document.text:
            edits["encodings repaired"] = 1
        if whole and not (text if level == "none" else text.strip()):
            return original, {"reason": "empty"}
        if whole and level != "none" and is_binary(original):
            return original, {"reason": "binary"}
        if level == "web":
            from stoker.corpus import web

            if not whole:
                return original, {"reason": web.TOO_LONG}
            result = web.filter_document(text, self.settings.languages)
            if result.reason:
                return original, {"reason": result.reason}
            text, edits = result.text, edits | result.edits
        edited = text.encode() if edits or level == "web" else original
        if excluded and (rest := excluded.remove(edited)) != edited:
            if whole and 2 * len(rest) < len(edited):
                return original, {"reason": EXCLUDED}
            edited, edits["bytes that overlap --exclude"] = rest or b"\n", len(edited) - len(rest)  # no piece is empty
        return edited, {"edits": edits} if edits else {}


def repair(text: str) -> str:
    """Turns 'cafÃ©' back into 'café', with ftfy (Speer 2019), and drops byte-order marks."""
    if text.isascii():
        return text
    text = text.replace("\ufeff", "")
    if not _PERHAPS.search(text.encode()):
        return text
    from ftfy import TextFixerConfig, fix_encoding

    # ftfy knows other code pages too, and would take some correct Cyrillic for them. It only sees suspect lines.
    cautious = TextFixerConfig(fix_c1_controls=False)
    return "\n".join(fix_encoding(line, cautious) if _MISREAD.search(line) else line for line in text.split("\n"))
