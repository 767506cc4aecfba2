"""General text among a domain's, so that a model forgets less (Ibrahim et al. 2024)."""

from pathlib import Path

from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table
from stoker.corpus import Sources, Workers, as_paths, shown
from stoker.data import Dataset, DataSettings, only_prepared
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import DataSource, SourcePaths
from stoker.training.settings import BaseSettings, RunSettings, section

REPLAY_FOLDER = "replay"  # inside the run's data, with which it is removed


class Replay(DataSource):
    """It is prepared apart from the domain's text, so that the run is validated on the domain alone."""

    def beside(self, run: RunFolder, settings: RunSettings, workers: Workers, tokenizer: Tokenizer) -> Dataset:
        data = settings.data
        kept = DataSettings(val_max_bytes=data.val_max_bytes, field=data.field, ignore_field=data.ignore_field)
        if not data.val_fraction:
            kept = kept.model_copy(update={"val_fraction": 0})
        return self.prepare(run.data / REPLAY_FOLDER, kept, workers, 0, tokenizer)


def requested_replay(table: Table, out: Path, exclude: Sources | None) -> Replay | None:
    """It takes a URL's password and query out of `table`, since a run stores its settings."""
    if (source := BaseSettings.parse(section(table, "base"), "base.").replay) is None:
        return None
    table["base"] = table["base"] | {"replay": shown(as_paths(source)[0]) if "://" in source else source}
    return Replay(SourcePaths(source, exclude=exclude), out, DataSettings(), {})


def replayed(settings: RunSettings, run: RunFolder) -> Dataset | None:
    """Once the run is planned."""
    source, own = settings.base.replay, run.data / REPLAY_FOLDER
    return None if source is None else Dataset(own if own.exists() else only_prepared(source) or own)
