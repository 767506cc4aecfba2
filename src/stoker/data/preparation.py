"""From text files to a folder of token shards."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stoker import corpus
from stoker.config import Count, Section
from stoker.corpus import Source, Sources, Span, Spool, local_path
from stoker.data.dataset import Dataset, is_prepared
from stoker.data.shards import Tokens, write_stream
from stoker.errors import StokerError
from stoker.messages import count, log, plural
from stoker.store.folder import require_vacant, seal, staged
from stoker.store.tokenizer_file import write_tokenizer
from stoker.tokenizer import MIN_BPE_SIZE, Tokenizer, train_bpe, train_char

USUAL_VOCAB_LIMIT = 32768


class DataSettings(Section):
    tokenizer: Literal["bpe", "char"] = "bpe"
    vocab_size: Count | None = None  # BPE's; None: chosen from the size of the text and of the model
    text_field: str | None = None
    val_fraction: float = Field(0.1, gt=0, le=0.5)
    val_max_bytes: Count = 1_000_000

    @model_validator(mode="after")
    def _vocabulary_fits(self) -> Self:
        if self.vocab_size and self.tokenizer == "char":
            raise ValueError("--vocab-size is for --tokenizer bpe. A character vocabulary comes from the text.")
        if self.vocab_size and not MIN_BPE_SIZE <= self.vocab_size <= 2**20:
            raise ValueError(f"--vocab-size must be from {MIN_BPE_SIZE} (each byte and a separator) to {2**20:,}.")
        return self


class RawText:
    """The files behind some sources, checked before anything is written to `out`."""

    def __init__(self, sources: Sequence[Path], val: Sequence[Path], out: Path) -> None:
        for source in (*sources, *val):
            if is_prepared(source):
                raise StokerError(
                    f"{source} is prepared data, with its own tokenizer and validation text. "
                    "Give it to `train` as the only source."
                )
        corpus.check_outside(out, [*sources, *val])
        self.train, self.val = corpus.find_files(sources), corpus.find_files(val) if val else []
        self.fingerprint = f"{corpus.fingerprint(self.train)}-{corpus.fingerprint(self.val)}"


@dataclass(frozen=True)
class PrepareResult:
    path: str
    documents_read: int
    documents_kept: int
    dropped: dict[str, int]
    tokens: int
    val_tokens: int
    vocab_size: int


def prepare(
    sources: Sources,
    out: Source,
    *,
    val: Sources | None = None,
    tokenizer: str | None = None,
    vocab_size: int | str | None = None,
    text_field: str | None = None,
) -> PrepareResult:
    """Train a tokenizer on `sources` and write their tokens to `out`, for any number of runs to share.

    Calling it again with the same text and settings does nothing.
    """
    given = {"tokenizer": tokenizer, "vocab_size": vocab_size, "text_field": text_field}
    settings = DataSettings.parse(given, "data.")
    folder = local_path(out)
    text = RawText(corpus.as_paths(sources), corpus.as_paths(val), folder)
    if not is_prepared(folder):
        require_vacant(folder)
        write_dataset(text, settings, folder)
    data = Dataset(folder)
    if (data.manifest["sources"], DataSettings.parse(data.manifest["settings"])) != (
        text.fingerprint,
        settings,
    ):
        raise StokerError(f"--out {folder} was prepared from other text or settings. Choose another folder.")
    read, dropped = data.manifest["documents_read"], data.manifest["dropped"]
    kept, tokens = read - sum(dropped.values()), len(data.train) + len(data.val)
    return PrepareResult(str(folder), read, kept, dropped, tokens, len(data.val), data.tokenizer.vocab_size)


def write_dataset(text: RawText, settings: DataSettings, out: Path, vocab_limit: int = USUAL_VOCAB_LIMIT) -> None:
    """`vocab_limit` caps the vocabulary that is chosen when the settings name no size."""
    with staged(out) as scratch:
        spool = val_spool = Spool(corpus.read_documents(text.train, settings.text_field), scratch)
        if text.val:
            val_spool = Spool(corpus.read_documents(text.val, settings.text_field), scratch)
            split = corpus.split_against(spool, val_spool)
        else:
            split = corpus.split_spool(spool, settings.val_fraction, settings.val_max_bytes)
            if (share := _bytes(split.val) / spool.starts[-1]) > 2.5 * settings.val_fraction and len(spool) > 1:
                log.warning(
                    "Validation takes whole documents, here %.0f%% of the text. --val can name less.", 100 * share
                )
        if not split.train:
            raise StokerError("The source holds only the validation text. Give --val other text, or leave it out.")
        if split.dropped:
            log.warning("Left out %s that repeated the validation text.", plural(split.dropped, "document"))
        if (repeated := corpus.overlap(spool, split, val_spool)) >= 0.1:
            log.warning(
                "About %.0f%% of the validation text is in the training text too, so its loss will be too low. "
                "Remove the repeats from the source, or give other text with --val.",
                100 * repeated,
            )
        log.info("Read %s, %s bytes.", plural(len(spool), "document"), count(spool.starts[-1]))

        sides = {"train": (spool, split.train), "val": (val_spool, split.val)}
        several = len(split.train) > 1 or len(split.val) > 1 or (not text.val and len(spool) - split.dropped > 1)
        if settings.tokenizer == "char":
            everything = (side.text(piece) for side, spans in sides.values() for _, piece in _pieces(side, spans))
            tokenizer = train_char(everything, several)
        else:
            size = settings.vocab_size or min(vocab_limit, _vocab_for(_bytes(split.train)))
            tokenizer = train_bpe(_sample(spool, split.train, max(2**23, 2048 * size)), size, several)
            if settings.vocab_size and tokenizer.vocab_size < size:
                log.warning("The text repeats enough for only %d of %d tokens.", tokenizer.vocab_size, size)

        manifest: dict[str, Any] = {
            "sources": text.fingerprint,
            "settings": settings.model_dump(),
            "tokenizer": write_tokenizer(scratch, tokenizer),
            "documents_read": len(spool) + (len(val_spool) if text.val else 0),
            "dropped": {"copy of validation text": split.dropped} if split.dropped else {},
        }
        for name, (side, spans) in sides.items():
            encoded = _encode(side, spans, tokenizer)
            manifest[name] = write_stream(scratch, name, encoded, tokenizer.vocab_size, tokenizer.begin_id)
            manifest[name]["bytes"] = _bytes(spans)
        seal(scratch, "stoker-data", manifest)


def _bytes(spans: Iterable[Span]) -> int:
    return sum(end - start for start, end in spans)


def _vocab_for(text_bytes: int) -> int:
    """A power of two that leaves an average token about 64 occurrences to be learnt from."""
    return 2 ** round(math.log2(max(512, text_bytes / 256)))


def _pieces(spool: Spool, spans: Iterable[Span]) -> Iterator[tuple[bool, Span]]:
    return ((piece[0] == span[0], piece) for span in spans for piece in spool.pieces(span))


def _sample(spool: Spool, spans: Sequence[Span], limit: int) -> Iterator[str]:
    """About `limit` bytes, spread evenly over the text."""
    share, owed = limit / max(1, _bytes(spans)), 0.0
    for _, piece in _pieces(spool, spans):
        if owed >= 0:
            text = spool.text(piece)
            # The trainer's time is quadratic in the length of a word, and DNA or base64 is one word.
            yield from (text[at : at + 4096] for at in range(0, len(text), 4096))
            owed -= piece[1] - piece[0]
        owed += share * (piece[1] - piece[0])


def _encode(spool: Spool, spans: Iterable[Span], tokenizer: Tokenizer) -> Iterator[tuple[bool, Tokens]]:
    """Encode on threads, which tiktoken lets run in parallel, in order and with few batches in flight."""

    def encode(batch: list[tuple[bool, Span]]) -> list[tuple[bool, Tokens]]:
        return [(opens, tokenizer.encode_array(spool.text(piece))) for opens, piece in batch]

    workers = min(16, os.cpu_count() or 1)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[list[tuple[bool, Tokens]]]] = deque()
        batch, size = [], 0
        for opens, piece in _pieces(spool, spans):
            batch.append((opens, piece))
            if (size := size + piece[1] - piece[0]) >= 2**18:
                pending.append(pool.submit(encode, batch))
                batch, size = [], 0
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
        yield from encode(batch)
