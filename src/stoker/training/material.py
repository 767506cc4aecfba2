"""The text of a `train` command: checked before anything is written, and prepared when the run needs it."""

import math
from dataclasses import dataclass
from pathlib import Path

from stoker.config import Table
from stoker.corpus import Sources, Workers
from stoker.data import Dataset, DataSettings, RawText, only_prepared, write_dataset
from stoker.data.inputs import check_apart
from stoker.data.mixture import effective_tokens
from stoker.errors import StokerError
from stoker.tokenizer import Tokenizer


@dataclass(frozen=True)
class Texts:
    sources: Sources
    val: Sources | None = None
    quality: Sources | None = None
    exclude: Sources | None = None


class Material:
    def __init__(self, texts: Texts, out: Path, settings: DataSettings, asked: Table) -> None:
        """`asked` has the data settings that the user gave, which prepared data must agree with."""
        self._text: RawText | Dataset
        others = (texts.val, texts.quality, texts.exclude)
        if prepared := only_prepared(texts.sources, *others):
            check_apart(out, [prepared])
            self._text = Dataset(prepared)
            self.fingerprint, self.names = self._text.identity, {"train": [str(prepared)], "val": []}
            prepared_with = DataSettings.parse(self._text.manifest["settings"]).model_dump()
            for key in asked:
                used = self._text.tokenizer.vocab_size if key == "vocab_size" else prepared_with[key]
                if getattr(settings, key) != used:
                    raise StokerError(f"{prepared} is already prepared, so data.{key} cannot change.")
        else:
            self._text = RawText(texts.sources, out, settings.text_field, *others)
            self.fingerprint, self.names = self._text.fingerprint, self._text.names

    @property
    def stored_bytes(self) -> float:
        """Infinite if it is not known, or no vocabulary is left to choose."""
        return self._text.stored_bytes if isinstance(self._text, RawText) else math.inf

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        """`tokenizer` is that of a model which the run continues or learns from."""
        if isinstance(self._text, Dataset):
            return self._text
        if not folder.exists():
            write_dataset(self._text, settings, folder, workers, vocab_limit, tokenizer)
        return Dataset(folder)


def text_tokens(data: Dataset) -> int:
    """How much text there is to repeat. Weights that favour a small source make it less."""
    return effective_tokens(data.mixture) if data.mixture else len(data.train)
