import json

import lxml.html
import pytest

from stoker.checkpoint.atomic import write_record
from stoker.report import write_report

HOSTILE = "</pre><script>document.title='x'</script><img src=x> | `a` &amp; \"'"
SETTINGS = {"model": {"layers": 2, "width": 64, "context": 8}, "train": {"batch_size": 4}, "optimizer": {"lr": 0.02}}


@pytest.fixture
def make_run(tmp_path):
    """Writes a run folder. An event is (time, kind, step), with a dictionary of other fields if it has any."""

    def make(name="run", steps=100, events=((0, "start", 0),), vitals=(), changes=None, **record):
        run = tmp_path / name
        run.mkdir(parents=True)
        write_record(run / "run.json", "stoker-run", {"steps": 100, "settings": SETTINGS} | record)
        usual = [
            {"step": n, "loss": 5 - n / 100, "lr": 0.01, "grad_norm": 1.0, "tokens": 32 * n} for n in range(steps + 1)
        ]
        logs = {
            "metrics": [line | (changes or {}).get(line["step"], {}) for line in usual[1:]],
            "events": [dict(*more, event=kind, time=time, step=step) for time, kind, step, *more in events],
            "vitals": vitals,
        }
        for log, lines in logs.items():
            if lines:
                (run / f"{log}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return run

    return make


@pytest.fixture
def hostile_run(make_run):
    said = {"text": HOSTILE + "x" * 300}
    events = [
        (0, "start", 0, {"device": HOSTILE}),
        (1, "sample", 10, said),
        (2, "spike", 20, {"kind": "non-finite", "action": "skip", "loss": None, "samples": [76, 80]} | said),
        (3, "slow_rank", 30, {"rank": 3, "host": HOSTILE, "ratio": 1.5}),
        (4, "failure", 100, {"message": HOSTILE}),
    ]
    vitals = [{"step": 50, "time": 3, "gradient": [1, 2]}]
    return make_run("<b>run", events=events, vitals=vitals, sources={"train": [HOSTILE + "y" * 200]})


class Page:
    def __init__(self, *runs):
        self.path = write_report(runs)
        self.root = lxml.html.parse(self.path).getroot()

    def texts(self, xpath):
        return [element.text_content() for element in self.root.xpath(xpath)]

    def fact(self, name):
        return self.texts(f"//header//dt[.='{name}']/../dd")

    def rows(self, section):
        return [[cell.text_content().strip() for cell in row] for row in self.root.xpath(f"//*[@id='{section}']//tr")]

    def chart(self, title):
        (figure,) = self.root.xpath(f"//figure[figcaption/b='{title}']")
        return figure

    @property
    def status(self):
        return self.texts("//h1/span")[0]


@pytest.fixture
def page():
    return Page
