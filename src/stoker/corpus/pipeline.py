"""The stages that turn files into a cleaned, deduplicated and split corpus."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.corpus.duplicates import Duplicates, Indices, find_duplicates
from stoker.corpus.examples import ExamplePart, reasons, select_examples
from stoker.corpus.filtering import PART_CHARACTERS, DocumentFilter, cut_into_parts
from stoker.corpus.readers import Document, Markers, extract, read_documents, scan_every_string
from stoker.corpus.readers.serial import RecordCounts, report_skips
from stoker.corpus.selection import DropReason, Selection
from stoker.corpus.settings import CleaningSettings
from stoker.corpus.sources import Inputs, Origin, SourceFile
from stoker.corpus.split import hold_out
from stoker.corpus.spool import Mask, Part, Spans, Spool, merge
from stoker.corpus.tasks import Tasks
from stoker.errors import StokerError
from stoker.messages import count, log, plural
from stoker.records import Reading
from stoker.records.usage import Usage

_TASK_FILES = 1000


class Corpus(NamedTuple):
    text: Selection | None  # None if the sources hold only examples
    examples: list[ExamplePart]


def select(inputs: Inputs, settings: CleaningSettings, reading: Reading, markers: Markers, tasks: Tasks) -> Corpus:
    """Read the sources, and decide which documents and examples are trained on, held out or dropped."""
    spool, examples = _read(inputs, settings, reading, markers, tasks)
    if not examples:
        assert spool
        text = _select_text(spool, inputs, settings, reading, tasks, must_hold_out=True)
        _require_text(text, inputs.origins)
        return Corpus(text, [])
    text_bytes = int(spool.sizes[~spool.dropped].sum()) if spool else 0
    for_text = {"--clean web": settings.clean == "web", "--repeats": settings.repeat_bytes, "--quality": inputs.good}
    for flag, is_given in for_text.items():
        if is_given and not text_bytes:
            raise StokerError(f"{flag} is for text, and the sources hold only chats or pairs. Leave it out.")
    # Beside examples, a few notes give validation text only if they can spare their share; and the other way round.
    mostly_text = text_bytes > 4 * sum(each.size for each in examples)
    is_val = [origin.is_val for origin in inputs.origins]
    examples = select_examples(examples, is_val, settings, must_hold_out=not mostly_text)
    selection = _select_text(spool, inputs, settings, reading, tasks, must_hold_out=mostly_text) if spool else None
    subjects = {"train": "The sources hold"}
    if any(is_val):
        subjects["val"] = "--val holds"
    for side, subject in subjects.items():
        mine = np.flatnonzero(np.array(is_val) == (side == "val"))
        has_text = selection and selection.kept[np.isin(selection.spool.sources, mine)].any()
        if not has_text and not any(side in each.outcomes for each in examples):
            dropped = reasons([each for each in examples if each.part.source in mine]) or "all of it"
            raise StokerError(f"{subject} no example that can be used. Dropped: {dropped}.")
    return Corpus(selection, examples)


def _select_text(
    spool: Spool, inputs: Inputs, settings: CleaningSettings, reading: Reading, tasks: Tasks, must_hold_out: bool
) -> Selection:
    given = np.array([origin.is_val for origin in inputs.origins])[spool.sources]
    drop_reasons = np.where(spool.dropped, DropReason.FILTERED, DropReason.KEPT).astype(np.uint8)
    scores = None
    if inputs.good and (pool := ~spool.dropped & ~given).any():
        from stoker.corpus import quality

        texts = (text for origin in inputs.good for text in read_documents(origin.files, origin.reading(reading)))
        good = (piece.encode() for text in texts for piece in text)
        scores = quality.score_documents(spool, pool, good, tasks)
        drop_reasons[pool & ~quality.resample(scores, spool.digests, settings.quality_alpha)] = DropReason.LOW_QUALITY

    found = find_duplicates(spool, drop_reasons == DropReason.KEPT, given, settings.similarity, tasks)
    originals = found.originals.copy()
    repeats = (originals != np.arange(len(spool))) & ~given
    if settings.clean != "none":
        is_exact = spool.digests[originals] == spool.digests
        drop_reasons[repeats] = np.where(is_exact[repeats], DropReason.EXACT, DropReason.NEAR)
    if not settings.val_fraction or any(origin.is_val for origin in inputs.origins):
        copies, val = np.flatnonzero(repeats & given[originals]), spool.spans(given & ~spool.dropped)
    else:
        copies, val = _split(spool, drop_reasons == DropReason.KEPT, found, inputs.origins, settings, must_hold_out)
        originals[copies] = np.where(repeats, originals, found.families)[copies]
    drop_reasons[copies] = DropReason.VAL_COPY
    if len(copies):
        log.warning("Left out %s that repeated the validation text.", plural(len(copies), "document"))

    names = [origin.name for origin in inputs.origins]
    selection = Selection(spool, names, drop_reasons, originals, found.similarities, scores, val, cuts=val[:0])
    if not settings.repeat_bytes or not selection.kept.any():
        return selection
    from stoker.corpus.substrings import find_repeats

    return replace(selection, cuts=find_repeats(spool, selection.kept, val, settings.repeat_bytes, tasks))


def _all_strings(files: Sequence[SourceFile]) -> Iterator[str]:
    for raw in (raw for file in files for raw in scan_every_string(file)):
        if raw.kind == "skipped":
            log.warning("--exclude skipped a file. %s", raw.meta["message"])
        yield from (document.text for document in extract(raw) if isinstance(document, Document))


def _bundles(files: Sequence[SourceFile]) -> Iterator[list[SourceFile]]:
    """Small files share a task."""
    bundle, size = list[SourceFile](), 0
    for file in files:
        own = 0 if file.left_out else file.size or PART_CHARACTERS
        if bundle and (size + own > PART_CHARACTERS or len(bundle) == _TASK_FILES):
            yield bundle
            bundle, size = [], 0
        bundle.append(file)
        size += own
    yield bundle


def excluded_runs(inputs: Inputs, tasks: Tasks) -> tuple[Path, list[int]] | None:
    """The arguments of `exclusion.Excluded`."""
    if not inputs.excluded:
        return None
    from stoker.corpus.exclusion import write_runs

    path = tasks.folder / "excluded"
    return path, tasks.once("excluding", lambda: write_runs(_all_strings(inputs.excluded), path))


def _read(
    inputs: Inputs, settings: CleaningSettings, reading: Reading, markers: Markers, tasks: Tasks
) -> tuple[Spool | None, list[ExamplePart]]:
    excluded, origins = excluded_runs(inputs, tasks), inputs.origins
    bundles = [(number, files) for number, origin in enumerate(origins) for files in _bundles(origin.files)]
    stems = [tasks.folder / f"part-{number}" for number in range(len(bundles))]
    jobs = [
        (files, origins[source].reading(reading), markers, stem)
        for (source, files), stem in zip(bundles, stems, strict=True)
    ]
    parts = [
        Part(stem.with_name(f"{stem.name}-{number}"), source)
        for (source, _), stem, made in zip(bundles, stems, tasks.map("reading", cut_into_parts, jobs), strict=True)
        for number in range(made)
    ]
    filters = [DocumentFilter(settings, markers, excluded, origin.is_val) for origin in origins]
    results = tasks.map("cleaning", DocumentFilter.__call__, [(filters[part.source], part) for part in parts])
    for part in parts:
        part.file("raw").unlink(missing_ok=True)
    _refuse_bad_files(results)
    _report_fields(origins, parts, results)
    report_skips([(reason, message) for result in results for reason, message in result["skipped"]])

    texts = [part for part, result in zip(parts, results, strict=True) if result["rows"]]
    examples = [ExamplePart(p, **r["examples"]) for p, r in zip(parts, results, strict=True) if r["examples"]]
    if not (texts or examples):
        raise StokerError("The sources are empty: they hold no text.")
    spool, found = Spool(texts) if texts else None, []
    if examples:
        found.append(plural(sum(len(each.outcomes) for each in examples), "example"))
    if spool and (spool.offsets[-1] or not examples):
        found.append(f"{plural(len(spool), 'document')}, {count(spool.offsets[-1])} bytes")
    log.info("Read %s.", " and ".join(found))
    return spool, examples


def _refuse_bad_files(results: Sequence[dict[str, Any]]) -> None:
    files: dict[str, RecordCounts] = defaultdict(RecordCounts)
    for result in results:
        for label, counts in result["records"].items():
            files[label] += RecordCounts(**counts)
    for records in files.values():
        records.refuse_mostly_bad()


def _report_fields(origins: Sequence[Origin], parts: Sequence[Part], results: Sequence[dict[str, Any]]) -> None:
    usages = [Usage() for _ in origins]
    for part, result in zip(parts, results, strict=True):
        usages[part.source].update(result["fields"].items())
    for origin, usage in zip(origins, usages, strict=True):
        if not origin.is_listing:
            usage.report(origin.name)


def _require_text(selection: Selection, origins: Sequence[Origin]) -> None:
    sources = selection.spool.sources
    given = np.array([origin.is_val for origin in origins])[sources]
    needs = [(~given, "The sources hold")]
    if origins[0].is_val:
        needs.append((given, "--val holds"))
    needs += [(sources == at, f"{each.name} has a weight, but holds") for at, each in enumerate(origins) if each.weight]
    for documents, subject in needs:
        if not selection.kept[documents].any():
            raise StokerError(f"{subject} no text that can be used. Dropped: {selection.reasons(documents)}.")


def _split(
    spool: Spool, kept: Mask, found: Duplicates, origins: Sequence[Origin], settings: CleaningSettings, must: bool
) -> tuple[Indices, Spans]:
    """In a weighted mixture each source gives its own share, so that none is held out whole."""
    pools = [kept]
    if any(origin.weight for origin in origins):
        pools = [kept & (spool.sources[found.families] == source) for source in range(len(origins))]
    pools, fraction, total = [pool for pool in pools if pool.any()], settings.val_fraction, spool.sizes[kept].sum()
    if not pools:
        return np.empty(0, np.int64), np.empty((0, 2), np.int64)
    limits = [max(1000, settings.val_max_bytes * spool.sizes[pool].sum() / total) for pool in pools]
    limits = limits if len(pools) > 1 else [settings.val_max_bytes]
    held = [hold_out(spool, pool, found, fraction, limit, must) for pool, limit in zip(pools, limits, strict=True)]
    val = merge(np.concatenate([each.spans for each in held]))
    if (share := np.diff(val).sum() / total) > 2.5 * fraction and kept.sum() > 1:
        log.warning("Validation takes whole documents, here %.0f%% of the text. --val can name less.", 100 * share)
    return np.concatenate([each.copies for each in held]), val[val[:, 0] < val[:, 1]]
