import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError, config
from stoker.config.units import parse_count, parse_duration
from stoker.training.settings import RunSettings, stack
from support import ROOT


@pytest.mark.parametrize("text", ["7B", "7b", "7e9", "7,000,000,000", "7_000_000_000", " 7000 M", "0.007T"])
def test_counts(text):
    assert parse_count(text) == 7_000_000_000


@pytest.mark.parametrize("text", ["", "many", "1.5", "1,5M", "-3", "1e999", "2BB"])
def test_bad_counts(text):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(text)


@pytest.mark.parametrize("text", ["5400s", "90m", "1.5h", "1h30m", "90 min", "1 hour 30 minutes", "90M"])
def test_durations(text):
    assert parse_duration(text) == 5400


@pytest.mark.parametrize("text", ["", "5", "5ms", "soon", "-5m", "m"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("optimizer.rl", 1, "Unknown setting 'optimizer.rl'. Did you mean 'optimizer.lr'"),
        ("optimiser.lr", 1, "Unknown setting 'optimiser.lr'. Did you mean 'optimizer.lr'"),
        ("batch_size", 1, "Did you mean 'train.batch_size'"),
        ("model.norm", "batch", "model.norm='batch' is not valid: input should be 'rmsnorm' or 'layernorm'"),
        ("model.heads", 5, "not a multiple of model.heads=5"),
        ("model.kv_heads", 4, "must divide model.heads=6"),
        ("model.rope_scaling", None, "is a section"),
        ("model", 3, "is a section"),
        ("train.steps", 0, "greater than 0"),
        ("optimizer.lr", float("nan"), "finite"),
        ("optimizer.lr", 0, "above 0"),
    ],
)
def test_a_bad_setting_is_named(key, value, message):
    with pytest.raises(StokerError, match=re.escape(message)):
        RunSettings.parse(config.nest({key: value}))


def test_assignments_are_toml_or_text():
    texts = ["a=1e-3", "a = true", "a=[0.9, 0.95]", "a=muon", "a=x=y", "a=none", 'a="1"']
    assert [config.parse_assignment(t)[1] for t in texts] == [1e-3, True, [0.9, 0.95], "muon", "x=y", None, "1"]


@given(st.dictionaries(st.from_regex(r"[ab]\.[cd]\.[ef]", fullmatch=True), st.integers()))
def test_nest_and_flatten_are_inverses(flat):
    assert config.flatten(config.nest(flat)) == flat


def test_a_new_choice_drops_what_served_the_old_one():
    asked = config.nest({"train.time": "3s", "optimizer.kind": "adamw"})
    settings = RunSettings.parse(stack([config.preset("shakespeare"), asked]))
    assert (settings.train.steps, settings.train.time, settings.optimizer.lr) == (None, 3, 1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_files_as_editors_save_them(encoding, tmp_path):
    (tmp_path / "a.toml").write_bytes("# café\r\n[train]\r\nsteps = 5\r\n".encode(encoding))
    assert config.read_toml(tmp_path / "a.toml") == {"train": {"steps": 5}}


def test_the_manual_lists_every_setting_and_preset():
    manual = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in [*RunSettings.key_names(), *config.presets()] if f"`{name}`" not in manual] == []
