"""The sources of a `train` command: checked before anything is written, and prepared when the run needs them."""

import math
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.atomic import MANIFEST, read_record
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.tokenizer_file import read_tokenizer
from stoker.config import Table
from stoker.corpus import Sources, Workers, as_paths, shown
from stoker.data import Dataset, DataSettings, RawText, is_prepared, only_prepared
from stoker.data.dataset import show_first
from stoker.data.inputs import check_apart
from stoker.data.mixture import effective_tokens
from stoker.errors import StokerError
from stoker.tokenizer import Tokenizer
from stoker.training.settings import BaseSettings, RunSettings, section

REPLAY_FOLDER = "replay"  # inside the run's data, with which it is removed


@dataclass(frozen=True)
class SourcePaths:
    """The SOURCE arguments of a command, and those of --val, --quality and --exclude."""

    sources: Sources
    val: Sources | None = None
    quality: Sources | None = None
    exclude: Sources | None = None


class DataSource:
    """What a run's data is made from. Its training method chooses the subclass."""

    def __init__(self, text: RawText | Dataset) -> None:
        self.text = text
        if isinstance(text, RawText):
            self.fingerprint, self.names = text.fingerprint, text.names
        else:
            self.fingerprint, self.names = text.identity, {"train": [str(text.folder)], "val": []}

    def has_fingerprint(self, stored: str) -> bool:
        return self.text.has_fingerprint(stored) if isinstance(self.text, RawText) else stored == self.fingerprint

    @property
    def stored_bytes(self) -> float:
        """The size of the text that a vocabulary is chosen for. It is infinite if that is not known."""
        return math.inf

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        """Write the data to `folder` unless it is there. `tokenizer` is that of a model which the run builds on."""
        raise NotImplementedError

    def preview(self, data: Dataset) -> None:
        """Show the user the first thing that the model will learn from."""
        show_first(data)


class TextSource(DataSource):
    """Documents, chats and pairs, as raw files or as a folder that `stoker prepare` wrote."""

    def __init__(self, paths: SourcePaths, out: Path, settings: DataSettings, asked: Table) -> None:
        """`asked` has the data settings that the user gave, which prepared data must agree with."""
        self._run = RunFolder(out)
        others = (paths.val, paths.quality, paths.exclude)
        prepared = only_prepared(paths.sources, *others)
        if not prepared:
            super().__init__(RawText(paths.sources, out, settings.text_field, *others))
            return
        check_apart(out, [prepared])
        data = Dataset(prepared)
        prepared_with = DataSettings.parse(data.manifest["settings"]).model_dump()
        prepared_with["vocab_size"] = data.tokenizer.vocab_size
        for key in asked:
            if getattr(settings, key) != prepared_with[key]:
                raise StokerError(f"{prepared} is already prepared, so data.{key} cannot change.")
        super().__init__(data)

    @property
    def stored_bytes(self) -> float:
        return self.text.stored_bytes if isinstance(self.text, RawText) else math.inf

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        if isinstance(self.text, Dataset):
            return Dataset(folder) if is_prepared(folder) else self.text  # the run may have a copy that lacks something
        if not folder.exists():
            from stoker.data import write_dataset  # a run on prepared data needs no readers

            is_trained = tokenizer is None and settings.tokenizer in ("bpe", "unigram")
            trained = self._saved_tokenizer() if is_trained else None
            write_dataset(self.text, settings, folder, workers, vocab_limit, tokenizer, trained)
        return Dataset(folder)

    def _saved_tokenizer(self) -> Tokenizer | None:
        """A run whose data is gone needs the same tokens again, and another version may train another tokenizer."""
        checkpoint = self._run.latest_intact()
        if checkpoint is None:
            return None
        entry = read_record(checkpoint / MANIFEST, "stoker-model")["tokenizer"]
        return read_tokenizer(checkpoint, entry).without_prompt_prefix()


class ReplaySource(TextSource):
    """General text to mix with a domain's, so that a model forgets less (Ibrahim et al. 2024).

    It is prepared apart from the domain's text, so that the run is validated on the domain alone.
    """

    def prepare_in(self, run: RunFolder, asked: DataSettings, workers: Workers, tokenizer: Tokenizer) -> Dataset:
        settings = DataSettings(val_max_bytes=asked.val_max_bytes, field=asked.field, ignore_field=asked.ignore_field)
        if not asked.val_fraction:
            settings = settings.model_copy(update={"val_fraction": 0})
        return self.prepare(run.data / REPLAY_FOLDER, settings, workers, 0, tokenizer)


def requested_replay(table: Table, out: Path, exclude: Sources | None) -> ReplaySource | None:
    """Open `--replay`, and take a URL's password and query out of `table`, since a run stores its settings."""
    source = BaseSettings.parse(section(table, "base"), "base.").replay
    if source is None:
        return None
    if "://" in source:
        table["base"] = table["base"] | {"replay": shown(as_paths(source)[0])}
    return ReplaySource(SourcePaths(source, exclude=exclude), out, DataSettings(), {})


def replay_data(settings: RunSettings, run: RunFolder) -> Dataset | None:
    """The prepared `--replay` of a run that has been resolved."""
    if settings.base.replay is None:
        return None
    own = run.data / REPLAY_FOLDER
    if own.exists():
        return Dataset(own)
    return Dataset(only_prepared(settings.base.replay) or own)


def text_tokens(data: Dataset) -> int:
    """How much text there is to repeat. Weights that favour a small source make it less."""
    return effective_tokens(data.mixture) if data.mixture else len(data.train)
