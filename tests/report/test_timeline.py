import pytest

from stoker.report.history import History
from stoker.report.words import duration


@pytest.mark.parametrize("undoing", [("rollback", 70, {"to_step": 20}), ("extend", 20), ("start", 20)])
def test_undone_work_is_not_drawn(make_run, page, undoing):
    def at(time, step, loss):
        return [(time, "validation", step, {"loss": loss}), (time, "sample", step, {"text": f"said {loss}"})]

    events = [(0, "start", 0), *at(1, 20, 4.5), *at(2, 40, 1.5), *at(3, 60, 1.25), (4, *undoing), *at(5, 40, 3.5)]
    lines = [(1, 20, 100), (2, 40, 999), (3, 60, 999), (5, 40, 200)]
    vitals = [{"time": time, "step": step, "tokens_per_second": speed, "joules": 900} for time, step, speed in lines]
    shown = page(make_run(steps=45, events=events, vitals=vitals))
    assert shown.chart("Loss").xpath(".//circle/title/text()") == ["Validation: 4.5 at 20", "Validation: 3.5 at 40"]
    assert [text.strip() for text in shown.texts("//pre")] == ["said 4.5", "said 3.5"]
    assert shown.fact("Validation loss")[0] == "3.5000"
    assert shown.fact("Tokens per second")[0] == "150"
    assert shown.fact("Energy")[0] == "1 Wh"


ROLLBACK = {"to_step": 10, "lost_seconds": 40}
SAVED = [(0, "start", 0), (100, "save", 10)]


@pytest.mark.parametrize(
    ("events", "alive", "lost", "down"),
    [
        pytest.param([*SAVED, (500, "start", 10)], [130, 510], 30, 370, id="kill"),
        pytest.param([*SAVED, (130, "failure", 13), (500, "start", 10)], [], 30, 370, id="failure"),
        pytest.param([*SAVED, (101, "stop", 10), (500, "start", 10)], [], 0, 0, id="stop"),
        pytest.param([*SAVED, (101, "finish", 10), (500, "extend", 0), (501, "start", 0)], [], 0, 0, id="extend"),
        pytest.param([(0, "start", 0), (500, "start", 0)], [70], 70, 430, id="never saved"),
        pytest.param([*SAVED, (500, "start", 10), (600, "start", 10)], [130, 520], 50, 450, id="two kills"),
        pytest.param([*SAVED, (140, "rollback", 14, ROLLBACK)], [], 40, 0, id="rollback"),
        pytest.param([*SAVED, (140, "rollback", 14, ROLLBACK), (500, "start", 10)], [150], 50, 350, id="both"),
        pytest.param(
            [(0, "start", 0), (108, "save", 10, {"seconds": 9, "held_seconds": 1}), (500, "start", 10)],
            *([130], 30, 370),
            id="save in the background",
        ),
        pytest.param(
            [*SAVED, (200, "save", 20), (200, "stop", 20), (499, "damaged", 20), (500, "start", 10)],
            *([], 100, 0),
            id="damaged after a stop",
        ),
        pytest.param(
            [*SAVED, (300, "start", 10), (400, "save", 20), (499, "damaged", 20), (500, "start", 10)],
            *([130, 410], 140, 260),
            id="back to an earlier job's checkpoint",
        ),
    ],
)
def test_time_lost(make_run, events, alive, lost, down):
    spent = History(make_run(events=events, vitals=[{"step": 1, "time": time} for time in alive]), "").time_spent
    assert (spent.lost_seconds, spent.down_seconds) == (lost, down)


def test_the_page_shows_downtime_apart_and_marks_the_events(make_run, page):
    rollback = ROLLBACK | {"lr_factor": 0.5, "skipped": [[40, 56]]}
    events = [*SAVED, (140, "spike", 14), (140, "rollback", 14, rollback), (500, "start", 10), (550, "finish", 100)]
    shown = page(make_run(events=events, vitals=[{"step": 11, "time": 150}]))
    assert shown.fact("Time lost") == ["50 s", "25.0% · 1 rollback · 1 crash"]
    assert [row[1] for row in shown.rows("costs")[1:5]] == ["3 min 20 s", "40 s", "10 s", "5 min 50 s"]
    marks = shown.chart("Loss").xpath(".//g/title/text()")
    assert marks == ["Spike at step 14", "Restart at step 10", "Rollback at step 10"]
    assert "Samples 40 to 55 are left out. The rate is multiplied by 0.5." in shown.texts("//*[@id='incidents']//li")[1]


@pytest.mark.parametrize(("joules", "said"), [([None, None], "not measured"), ([3.6e6, None], "≥ 1 kWh")])
def test_energy_is_never_invented(make_run, page, joules, said):
    vitals = [{"step": n, "time": n, "joules": each} for n, each in enumerate(joules)]
    assert page(make_run(vitals=vitals)).fact("Energy")[0] == said


def test_durations_round_into_the_next_unit():
    said = [duration(seconds) for seconds in (0, 0.25, 59.7, 3599.6, 5400, 3 * 86400)]
    assert said == ["0 s", "0.25 s", "1 min", "1 h", "1 h 30 min", "3.0 days"]
