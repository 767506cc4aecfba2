"""From the sources that the user typed to files and weights, checked before anything is written."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from stoker import corpus
from stoker.corpus import Inputs, Location, Origin, Source, SourceFile, Sources
from stoker.corpus.objects import listed as listed
from stoker.corpus.sources import without_repeats
from stoker.data.dataset import KEPT, Dataset, is_prepared
from stoker.errors import StokerError
from stoker.messages import log

_WEIGHT = re.compile(r"(.+)@(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)(%?)", re.DOTALL)
_MOST_SOURCES = 32  # more without weights, as from a shell's glob, count as one


def one_source(given: Sources, flag: str) -> Source:
    """For an argument that takes a single source, which may be a list of texts or a data set."""
    sources = listed(given)
    if len(sources) != 1:
        raise StokerError(f"{flag} takes one source, not {len(sources)}. Give a file, a folder or a list of texts.")
    return sources[0]


def with_weight(source: Source) -> tuple[Location, float | None]:
    """`SOURCE@0.3`, unless a file has that very name."""
    match = _WEIGHT.fullmatch(os.fspath(source))
    if not match or corpus.local_path(source).exists():
        return corpus.as_paths(source)[0], None
    location, weight = corpus.as_paths(match[1])[0], float(match[2]) / (100 if match[3] else 1)
    if not 1e-6 <= weight <= 1e6:
        raise StokerError(f"The weight of {corpus.shown(location)} must be from 0.000001 to 1,000,000, not {match[2]}.")
    return location, weight


def check_apart(out: Path, sources: Sequence[Location]) -> None:
    """Neither may lie inside the other."""
    corpus.check_outside(out, sources)
    if inside := [at for at in sources if isinstance(at, Path) and at.resolve().is_relative_to(out.resolve())]:
        raise StokerError(f"The source {inside[0]} is inside --out {out}. Choose another --out.")


class RawText:
    """Everything that preparation reads."""

    def __init__(
        self,
        sources: Sources,
        out: Path,
        text_field: str | None = None,
        val: Sources | None = None,
        quality: Sources | None = None,
        exclude: Sources | None = None,
    ) -> None:
        weighted = [with_weight(source) for source in listed(sources)]
        if not weighted:
            raise StokerError("No source was given. Name a text file or a folder of them.")
        weights = [weight for _, weight in weighted if weight]
        if len(weights) < len(weighted) and sum(weights) > 1 - 1e-6:
            raise StokerError("The weights leave no share for the sources without one. Give every source a weight.")
        held, good, excluded = (corpus.as_paths(each) for each in (val, quality, exclude))
        check_apart(out, [*(location for location, _ in weighted), *held, *good, *excluded])

        self._gather = partial(_gather, weighted, held, good, excluded, text_field)
        self.inputs = self._gather()
        self.names = {
            "train": [origin.name for origin in self.inputs.origins if not origin.is_val],
            "val": [origin.name for origin in self.inputs.origins if origin.is_val],
        }
        self.fingerprint = _fingerprint(self.inputs)
        self._recognised = {self.fingerprint}

    def has_fingerprint(self, stored: str) -> bool:
        """Whether a run or a prepared folder that stored this fingerprint was made from these sources.

        One that was made before a project's other files stayed out has a fingerprint that covers them too.
        """
        if stored in self._recognised:
            return True
        files = [*_files([*self.inputs.origins, *self.inputs.good]), *self.inputs.excluded]
        if not any(file.left_out for file in files) or stored != _fingerprint(self._gather(everything=True)):
            return False
        self._recognised.add(stored)
        log.warning(
            "The data that is already there includes the sources' ignored, vendored, generated or secret files. "
            "To leave them out, start again with another --out."
        )
        return True

    @property
    def stored_bytes(self) -> float:
        return sum(file.size or float("inf") for file in _files(self.inputs.origins) if not file.left_out)


def only_prepared(sources: Sources, *others: Sources | None) -> Path | None:
    """The prepared folder that is the whole input, and so needs no preparing."""
    if len(listed(sources)) == 1 and not any(map(listed, others)):
        location = with_weight(listed(sources)[0])[0]
        if isinstance(location, Path) and is_prepared(location):
            return location
    return None


def _files(origins: Sequence[Origin]) -> list[SourceFile]:
    return [file for origin in origins for file in origin.files]


def _gather(
    weighted: Sequence[tuple[Location, float | None]],
    held: Sequence[Location],
    good: Sequence[Location],
    excluded: Sequence[Location],
    text_field: str | None,
    everything: bool = False,
) -> Inputs:
    train = _distinct([replace(_origin(at, text_field, everything), weight=weight) for at, weight in weighted])
    val = _distinct([replace(_origin(at, text_field, everything), is_val=True) for at in held])
    good_origins = [_origin(at, text_field, everything) for at in good]
    return Inputs([*val, *train], good_origins, _files([_origin(at, None, everything) for at in excluded]))


def _fingerprint(inputs: Inputs) -> str:
    train = [origin for origin in inputs.origins if not origin.is_val]
    val = [origin for origin in inputs.origins if origin.is_val]
    fingerprint = f"{corpus.fingerprint(_files(train))}-{corpus.fingerprint(_files(val))}"
    # A file's extension decides how it is read, so correcting one is an edit.
    kinds = [Path(file.name.lower()).suffix for file in _files(inputs.origins) if not file.left_out]
    fingerprint += f"-{xxhash.xxh3_64_hexdigest(repr(kinds).encode())}"
    if any(origin.weight for origin in train) or inputs.good or inputs.excluded:
        mixture = [(sum(not file.left_out for file in origin.files), origin.weight) for origin in train]
        more = [mixture, corpus.fingerprint(_files(inputs.good)), corpus.fingerprint(inputs.excluded)]
        fingerprint += f"-{xxhash.xxh3_128_hexdigest(repr(more).encode())}"
    return fingerprint


def _origin(location: Location, text_field: str | None, everything: bool) -> Origin:
    """Prepared data stands for the documents that it kept."""
    if isinstance(location, Path) and is_prepared(location):
        log.warning("%s stands for its documents here. Its split, weights and tokenizer do not carry over.", location)
        data = Dataset(location)
        text_field = None if data.train.has_replies else "text"
        return Origin(corpus.shown(location), corpus.find_files([data.listing(KEPT)]), text_field)
    return Origin(corpus.shown(location), corpus.find_files([location], everything), text_field)


def _distinct(origins: list[Origin]) -> list[Origin]:
    distinct = list[Origin]()
    for origin, files in zip(origins, without_repeats([origin.files for origin in origins]), strict=True):
        if files:
            distinct.append(replace(origin, files=files))
        elif origin.weight:
            raise StokerError(f"Every file of {origin.name} is in an earlier source, so it cannot have a weight.")
    if len(distinct) > _MOST_SOURCES and len({(origin.weight, origin.text_field) for origin in distinct}) == 1:
        first = distinct[0]
        if not first.weight:
            return [replace(first, name=f"{first.name} and {len(distinct) - 1:,} more", files=_files(distinct))]
    return distinct
