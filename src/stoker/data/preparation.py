"""`stoker prepare` and `stoker show`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.checkpoint.atomic import require_vacant
from stoker.config import flatten, nest
from stoker.corpus import Source, Sources, Workers, local_path
from stoker.data.dataset import CARD, DROPPED, KEPT, Dataset, is_prepared, show_first
from stoker.data.inputs import RawText
from stoker.data.settings import DataSettings, data_flags, field_flags
from stoker.data.writing import write_dataset
from stoker.errors import StokerError
from stoker.records.fields import Roles
from stoker.startup import rare_collection


@dataclass(frozen=True)
class PrepareResult:
    path: str
    documents_read: int
    documents_kept: int
    dropped: dict[str, int]
    tokens: int
    val_tokens: int
    vocab_size: int
    sources: list[dict[str, Any]]  # as in the data card

    def __fspath__(self) -> str:
        """A result can stand for its folder: `stoker.train(stoker.prepare(...), ...)`."""
        return self.path


@rare_collection()
def prepare(
    sources: Sources,
    out: Source,
    *,
    val: Sources | None = None,
    tokenizer: str | None = None,
    vocab_size: int | str | None = None,
    new_tokens: int | str | None = None,
    chat_template: str | None = None,
    text_field: str | None = None,
    field: Roles | None = None,
    ignore_field: Sequence[str] | None = None,
    clean: str | None = None,
    language: str | None = None,
    repeats: int | None = None,
    quality: Sources | None = None,
    exclude: Sources | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> PrepareResult:
    """Clean and deduplicate `sources`, train a tokenizer, and write their tokens to `out` for any number of runs.

    A source may end in a weight: 'books@0.3'. `settings` has `data` keys as in `--set`: `{"data.similarity": 0.8}`.
    Chats and pairs are recognised, and written with `chat_template`, which is Jinja text, or the tokenizer's own.
    `field`, as in `{"prompt": "q"}`, and `ignore_field` settle the fields that could be read in two ways.
    Calling it again continues an interrupted job, and after a finished one does nothing.
    """
    given = data_flags(tokenizer, vocab_size, new_tokens, chat_template, text_field, clean, language, repeats)
    given |= field_flags(field, ignore_field) | flatten(settings or {})
    if strange := [key for key in given if not key.startswith("data.")]:
        raise StokerError(f"`prepare` takes only data settings, such as data.similarity, and not '{strange[0]}'.")
    chosen, folder = DataSettings.parse(nest(given).get("data", {}), "data."), local_path(out)
    where, text = Workers(workers, cluster), RawText(sources, folder, chosen.text_field, val, quality, exclude)
    if not is_prepared(folder):
        require_vacant(folder)
        write_dataset(text, chosen, folder, where)
    data = Dataset(folder)
    if not text.has_fingerprint(data.manifest["sources"]) or DataSettings.parse(data.manifest["settings"]) != chosen:
        raise StokerError(f"--out {folder} was prepared from other text or settings. Choose another folder.")
    show_first(data)
    read, dropped = data.manifest["documents_read"], data.manifest["dropped"]
    return PrepareResult(
        path=str(folder),
        documents_read=read,
        documents_kept=read - sum(dropped.values()),
        dropped=dropped,
        tokens=len(data.train) + len(data.val),
        val_tokens=len(data.val),
        vocab_size=data.tokenizer.vocab_size,
        sources=data.manifest.get("card", {}).get("sources", []),
    )


def show(data: Source, dropped: bool = False, card: bool = False) -> Iterator[bytes]:
    """The kept or the dropped documents of prepared data or of a run, as JSON Lines in UTF-8; or its card."""
    if dropped and card:
        raise StokerError("Give only one of --dropped and --card.")
    folder = next((each for each in (local_path(data), local_path(data) / "data") if is_prepared(each)), None)
    if folder is None:
        raise StokerError(f"{data} is not prepared data. Give a folder that `prepare` wrote, or a run that holds one.")
    if card:
        return iter([Dataset(folder).listing(CARD).read_bytes()])
    return Dataset(folder).show(DROPPED if dropped else KEPT)
