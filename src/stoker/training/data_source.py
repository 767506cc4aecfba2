"""The text of a `train` command: checked before anything is written, and prepared when the run needs it."""

import math
from dataclasses import dataclass
from pathlib import Path

from stoker.config import Table
from stoker.corpus import Sources, Workers
from stoker.data import Dataset, DataSettings, RawText, is_prepared, only_prepared, write_dataset
from stoker.data.inputs import check_apart
from stoker.data.mixture import effective_tokens
from stoker.errors import StokerError
from stoker.tokenizer import Tokenizer


@dataclass(frozen=True)
class SourcePaths:
    sources: Sources
    val: Sources | None = None
    quality: Sources | None = None
    exclude: Sources | None = None


class DataSource:
    def __init__(self, texts: SourcePaths, out: Path, settings: DataSettings, asked: Table) -> None:
        """`asked` has the data settings that the user gave, which prepared data must agree with."""
        self.text: RawText | Dataset
        others = (texts.val, texts.quality, texts.exclude)
        if prepared := only_prepared(texts.sources, *others):
            check_apart(out, [prepared])
            self.text = Dataset(prepared)
            self.fingerprint, self.names = self.text.identity, {"train": [str(prepared)], "val": []}
            prepared_with = DataSettings.parse(self.text.manifest["settings"]).model_dump()
            for key in asked:
                used = self.text.tokenizer.vocab_size if key == "vocab_size" else prepared_with[key]
                if getattr(settings, key) != used:
                    raise StokerError(f"{prepared} is already prepared, so data.{key} cannot change.")
        else:
            self.text = RawText(texts.sources, out, settings.text_field, *others)
            self.fingerprint, self.names = self.text.fingerprint, self.text.names

    def has_fingerprint(self, stored: str) -> bool:
        return self.text.has_fingerprint(stored) if isinstance(self.text, RawText) else stored == self.fingerprint

    @property
    def stored_bytes(self) -> float:
        """Infinite if it is not known, or no vocabulary is left to choose."""
        return self.text.stored_bytes if isinstance(self.text, RawText) else math.inf

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        """`tokenizer` is that of a model which the run continues or learns from."""
        if isinstance(self.text, Dataset):
            return Dataset(folder) if is_prepared(folder) else self.text  # the run may have a copy that lacks something
        if not folder.exists():
            write_dataset(self.text, settings, folder, workers, vocab_limit, tokenizer)
        return Dataset(folder)


def text_tokens(data: Dataset) -> int:
    """How much text there is to repeat. Weights that favour a small source make it less."""
    return effective_tokens(data.mixture) if data.mixture else len(data.train)
