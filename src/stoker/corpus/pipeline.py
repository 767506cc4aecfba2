"""The stages that turn files into a cleaned, deduplicated and split corpus."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.corpus.duplicates import Indices, find_duplicates
from stoker.corpus.readers import extract, read_documents, scan
from stoker.corpus.screening import PART_CHARACTERS, Screen, cut_into_parts
from stoker.corpus.selection import Fate, Selection
from stoker.corpus.settings import CleaningSettings
from stoker.corpus.sources import SourceFile
from stoker.corpus.split import hold_out
from stoker.corpus.spool import Mask, Part, Spans, Spool, merge
from stoker.corpus.tasks import Tasks
from stoker.errors import StokerError
from stoker.messages import count, log, plural

_TASK_FILES = 1000


@dataclass(frozen=True)
class Origin:
    """One source."""

    name: str
    files: Sequence[SourceFile]
    text_field: str | None = None
    weight: float | None = None
    is_val: bool = False


@dataclass(frozen=True)
class Inputs:
    origins: Sequence[Origin]  # validation text first, because the first of two duplicates stays
    good: Sequence[Origin] = field(default_factory=list)  # examples for the quality classifier
    excluded: Sequence[SourceFile] = field(default_factory=list)


def select(inputs: Inputs, settings: CleaningSettings, tasks: Tasks) -> Selection:
    spool = _read(inputs, settings, tasks)
    log.info("Read %s, %s bytes.", plural(len(spool), "document"), count(spool.offsets[-1]))
    given = np.array([origin.is_val for origin in inputs.origins])[spool.sources]
    fates = np.where(spool.dropped, Fate.SCREENED, Fate.KEPT).astype(np.uint8)
    _require_text(spool, ~given, "The sources")
    if given.any():
        _require_text(spool, given, "The sources of --val")

    scores = None
    if inputs.good:
        from stoker.corpus import quality

        pool = ~spool.dropped & ~given
        good = (piece.encode() for origin in inputs.good for text in _texts(origin) for piece in text)
        scores = quality.score_documents(spool, pool, good, tasks)
        fates[pool & ~quality.resample(scores, spool.digests, settings.quality_alpha)] = Fate.LOW_QUALITY

    families, twins, similarities = find_duplicates(spool, fates == Fate.KEPT, settings.similarity, tasks)
    if settings.clean != "none":
        repeats = (twins != np.arange(len(spool))) & ~given
        fates[repeats] = np.where(spool.digests[twins] == spool.digests, Fate.EXACT, Fate.NEAR)[repeats]
    if given.any():
        copies, val = np.flatnonzero(given[families] & ~given), spool.spans(given & ~spool.dropped)
    else:
        copies, val = _split(spool, fates == Fate.KEPT, families, inputs.origins, settings)
    fates[copies], twins[copies] = Fate.VAL_COPY, np.where(twins == np.arange(len(spool)), families, twins)[copies]
    if len(copies):
        log.warning("Left out %s that repeated the validation text.", plural(len(copies), "document"))

    cuts = val[:0]
    if settings.repeat_bytes:
        from stoker.corpus.substrings import find_repeats

        cuts = find_repeats(spool, fates == Fate.KEPT, val, settings.repeat_bytes, tasks)
    return Selection(spool, fates, twins, similarities, scores, val, cuts)


def _texts(origin: Origin) -> Iterator[Iterator[str]]:
    return map(iter, read_documents(origin.files, origin.text_field))


def _bundles(files: Sequence[SourceFile]) -> Iterator[list[SourceFile]]:
    """Small files share a task."""
    bundle, size = list[SourceFile](), 0
    for file in files:
        if bundle and (size + (file.size or PART_CHARACTERS) > PART_CHARACTERS or len(bundle) == _TASK_FILES):
            yield bundle
            bundle, size = [], 0
        bundle.append(file)
        size += file.size or PART_CHARACTERS
    yield bundle


def _read(inputs: Inputs, settings: CleaningSettings, tasks: Tasks) -> Spool:
    excluded = None
    if inputs.excluded:
        from stoker.corpus.exclusion import write_runs

        raws = (raw for file in inputs.excluded for raw in scan(file, every_field=True))
        texts, path = (document.text for raw in raws for document in extract(raw)), tasks.folder / "excluded"
        excluded = path, tasks.once("excluding", lambda: write_runs(texts, path))

    bundles = [(number, files) for number, origin in enumerate(inputs.origins) for files in _bundles(origin.files)]
    stems = [tasks.folder / f"part-{number}" for number in range(len(bundles))]
    jobs = [(files, inputs.origins[at].text_field, stem) for (at, files), stem in zip(bundles, stems, strict=True)]
    parts = [
        Part(stem.with_name(f"{stem.name}-{number}"), source)
        for (source, _), stem, made in zip(bundles, stems, tasks.map("reading", cut_into_parts, jobs), strict=True)
        for number in range(made)
    ]
    if not parts:
        raise StokerError("The sources are empty: they hold no text.")
    # Validation text is scored as the user gave it, apart from its encoding.
    gentle = Screen(settings.model_copy(update={"clean": "none" if settings.clean == "none" else "basic"}))
    screens = [gentle if origin.is_val else Screen(settings, excluded) for origin in inputs.origins]
    messages = tasks.map("cleaning", Screen.__call__, [(screens[part.source], part) for part in parts])
    for part in parts:
        part.file("raw").unlink(missing_ok=True)
    skipped = [message for each in messages for message in each]
    for message in skipped[:5]:
        log.warning("Skipped a file. %s", message)
    if len(skipped) > 5:
        log.warning("Skipped %s with no text.", plural(len(skipped) - 5, "more file"))
    return Spool(parts)


def _require_text(spool: Spool, documents: Mask, what: str) -> None:
    if not (documents & ~spool.dropped).any():
        reasons = Counter(note["reason"] for note in spool.notes(np.flatnonzero(documents)[:1000]))
        if set(reasons) <= {"empty"}:
            raise StokerError(f"{what} are empty: they hold no text.")
        why = ", ".join(f"{reason} ({number:,})" for reason, number in reasons.most_common(4))
        raise StokerError(f"{what} hold no text that passes cleaning: {why}. See --clean and --language.")


def _split(
    spool: Spool, kept: Mask, families: Indices, origins: Sequence[Origin], settings: CleaningSettings
) -> tuple[Indices, Spans]:
    """In a weighted mixture each source gives its own share, so that none is held out whole."""
    pools = [kept]
    if any(origin.weight for origin in origins):
        pools = [kept & (spool.sources[families] == source) for source in range(len(origins))]
    pools, fraction, total = [pool for pool in pools if pool.any()], settings.val_fraction, spool.sizes[kept].sum()
    if not pools:
        raise StokerError("The quality classifier kept no document. Lower data.quality_alpha.")
    limits = [max(1000, settings.val_max_bytes * spool.sizes[pool].sum() / total) for pool in pools]
    limits = limits if len(pools) > 1 else [settings.val_max_bytes]
    held = [hold_out(spool, pool, families, fraction, limit) for pool, limit in zip(pools, limits, strict=True)]
    val = merge(np.concatenate([each.spans for each in held]))
    if (share := np.diff(val).sum() / total) > 2.5 * fraction and kept.sum() > 1:
        log.warning("Validation takes whole documents, here %.0f%% of the text. --val can name less.", 100 * share)
    return np.concatenate([each.copies for each in held]), val[val[:, 0] < val[:, 1]]
