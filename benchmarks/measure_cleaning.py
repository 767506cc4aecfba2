"""Train on a dirtied corpus with and without cleaning.

python benchmarks/measure_cleaning.py TEST_DATA SCRATCH
"""

import json
import lzma
import random
import sys
from pathlib import Path

import stoker

TOKENS, JUNK_BYTES, COPIED_BYTES = "1.5M", 60e6, 60e6
MODEL = {"layers": 3, "width": 128, "context": 128}


def records(*paths):
    return [json.loads(line) for path in paths for line in lzma.decompress(path.read_bytes()).splitlines()]


def until(size, make):
    while size > 0:
        yield (text := make())
        size -= len(text.encode())


def dirty(data, folder):
    """The corpus, pages made of real pages' boilerplate, and copies of 100 documents with a line changed in each."""
    draw, corpus = random.Random(0), [record["text"] for record in records(*sorted(data.glob("corpus/*")))]
    pages = records(data / "web/pages_text.jsonl.xz")
    lines = [line for page in pages for line in page["text"].split("\n") if line not in page["article_body"]]
    popular = draw.sample([text for text in corpus if 2000 < len(text) < 20_000], 100)

    def junk():
        return "\n".join(line for at in draw.sample(range(len(lines)), 20) for line in lines[at : at + 5])

    texts = [
        *corpus,
        *until(JUNK_BYTES, junk),
        *until(COPIED_BYTES, lambda: f"{draw.choice(lines)}\n{draw.choice(popular)}"),
    ]
    draw.shuffle(texts)
    for name, some in (("dirty", texts), ("good", draw.sample(corpus, 400))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in some))


if __name__ == "__main__":
    data, folder = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    dirty(data, folder)
    held = records(data / "corpus_heldout.jsonl.xz")
    for kind in ("prose", "technical"):
        some = (each for each in held if (each["source"] in ("standardebooks", "sotu")) == (kind == "prose"))
        (folder / f"{kind}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in some))
    ways = {
        "none": {"clean": "none", "vocab_size": 2048},
        "basic": {"clean": "basic"},
        "web": {"clean": "web"},
        "quality": {"clean": "basic", "quality": folder / "good.jsonl"},
    }
    for name, options in ways.items():
        tokenizer = "bpe" if name == "none" else str(folder / "none")
        prepared = stoker.prepare(folder / "dirty.jsonl", folder / name, tokenizer=tokenizer, **options)
        settings = {"model": MODEL, "train.batch_size": 16, "eval.samples": 0, "eval.every_steps": 10**6}
        run = stoker.train(prepared, folder / f"{name}-run", tokens=TOKENS, settings=settings)
        prose, technical = (stoker.evaluate(run, folder / f"{kind}.jsonl") for kind in ("prose", "technical"))
        bits = sum(each.bits_per_byte * each.bytes for each in (prose, technical)) / (prose.bytes + technical.bytes)
        print(f"{name}: {prepared.tokens:,} tokens kept; bits per byte {bits:.3f}", end="")
        print(f", on prose {prose.bits_per_byte:.3f}, on technical text {technical.bits_per_byte:.3f}", flush=True)
