import sys

import pytest

from stoker import StokerError
from stoker.bench import Chart, Report
from stoker.bench.measure import Result, Roofline


@pytest.mark.parametrize(("name", "start"), [("chart.svg", b"<?xml"), ("chart.PNG", b"\x89PNG")])
def test_a_chart_is_drawn(tmp_path, name, start):
    pytest.importorskip("matplotlib")
    results = [
        Result("step", "stoker", 200, 1e14, 3e10, fp8=True),
        Result("step", "transformers + Liger", 300, 1e14, 3e10),
        Result("GELU", "stoker", 0.7, 5e9, 2e9),
        Result("scan", "flash-linear-attention", 2, 5e10, 2e9),
        Result("decoding", "4-bit", 2, 5e9, 2e9),
        Result("decoding", "transformers, not quantised", 9, 5e9, 2e9),
        Result("large step", "stoker, rank 0 of 8 alone", 900, 4e14, 3e10),
    ]
    Chart(str(tmp_path / name)).write(Report("A card", Roofline(7e14, 3e12, 1.3e15), results))
    assert (tmp_path / name).read_bytes().startswith(start)


def test_what_would_stop_the_drawing_is_refused_at_once(tmp_path, monkeypatch):
    (tmp_path / "folder.svg").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for name, message in [
        ("chart.pdf", "svg or .png file"),
        ("folder.svg", "svg or .png file"),
        ("absent/chart.svg", "no folder"),
        ("chart.svg", "pip install matplotlib"),
    ]:
        with pytest.raises(StokerError, match=message):
            Chart(str(tmp_path / name))
    assert [path.name for path in tmp_path.iterdir()] == ["folder.svg"]
