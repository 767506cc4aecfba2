"""Text for tests of preparation, and a short way to prepare it."""

import json
import random
import string
from itertools import count

import stoker
from stoker.data import Dataset, show
from support import write_jsonl

_draw = random.Random(0)
WORDS = ["".join(_draw.choices(string.ascii_lowercase, k=_draw.randint(2, 9))) for _ in range(5000)]
ALPHABETS = {
    "english": (WORDS, " "),
    "chinese": ([chr(point) for point in range(0x4E00, 0x5A00)], ""),
    "thai": ([chr(point) for point in [*range(0x0E01, 0x0E2F), *range(0x0E30, 0x0E3A), *range(0x0E40, 0x0E4C)]], ""),
}
_numbers = count()


def gibberish(seed, length=120, script="english"):
    """Text that shares no run of words with that of another seed."""
    units, space = ALPHABETS[script]
    return space.join(random.Random(seed).choices(units, k=length))


def listing(data, dropped=False):
    return [json.loads(line) for line in b"".join(show(data, dropped)).decode().splitlines()]


class Prepared:
    def __init__(self, folder, texts, **options):
        """Documents get the ids '0', '1' and so on. Lists among the options become files too."""

        def file(texts, ids):
            path = folder / f"{next(_numbers)}.jsonl"
            lines = (json.dumps({"id": f"{ids}{at}", "text": text}) + "\n" for at, text in enumerate(texts))
            path.write_text("".join(lines), encoding="utf-8")
            return path

        files = {name: file(value, name) for name, value in options.items() if isinstance(value, list)}
        out = folder / f"data-{next(_numbers)}"
        self.result = stoker.prepare(file(texts, ""), out, **{"tokenizer": "char"} | options | files)
        self.data, self.card = Dataset(out), Dataset(out).manifest["card"]
        self.kept, self.dropped = ({line["id"]: line for line in listing(out, gone)} for gone in (False, True))

    def side(self, name):
        """The documents as training or validation sees them."""
        skip = int(self.data.tokenizer.begin_id is not None)
        return [self.data.tokenizer.decode(ids[skip:].tolist()) for ids in getattr(self.data, name).documents()]


def source(folder, name, texts):
    return write_jsonl(folder / f"{name}.jsonl", texts)
