"""What continued training, chats, new tokens and a longer context do to a model.

    python benchmarks/measure_adapting.py PART DATA WORK [SCALE]

PART is domain and then scratch, chats and then sampled, vocabulary, or context.
DATA holds the public test data, and WORK gets the files and the runs. SCALE multiplies the budgets and the texts
that are scored, which are sized for one CPU core. PRECISION in the environment is that of training.
"""

import json
import lzma
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

BASE = "HuggingFaceTB/SmolLM2-135M"
part, data, work, scale = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int((sys.argv[4:] or [1])[0])
FOLDOC = data / "corpus/foldoc.jsonl.xz"
QUIET = ["--set", "eval.samples=0", "--set", "eval.every_steps=1M", "--set", "data.val_max_bytes=4000"]
QUIET += ["--set", f"train.precision={os.environ.get('PRECISION', 'auto')}"]
UNCOMPARED = [*QUIET, "--set", "base.compare=false"]  # `stoker eval` compares here, with standard errors


def stoker(*arguments):
    print("$ stoker", *arguments, flush=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    command = [sys.executable, "-m", "stoker", *map(str, arguments), "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output.strip(), f"({resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before:.0f} CPU s)", flush=True)
    return json.loads(output)


def read(name):
    with lzma.open(data / name, "rt", encoding="utf-8", newline="\n") as file:
        return list(map(json.loads, file)) if ".jsonl" in name else file.read()


def write(name, records):
    lines = (json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records)
    (work / name).write_text("".join(lines))
    return work / name


def wikitext(count):
    """Passages of 1,000 characters, evenly spread, each from the start of a line."""
    text = read("eval/wikitext2_raw_test.txt.xz")
    starts = (text.index("\n", len(text) * number // count) + 1 for number in range(count))
    return write(f"wikitext-{count}.jsonl", (text[start : start + 1000] for start in starts))


def domain():
    """The run with replay is a third longer, so that both see as much of the domain."""
    start, replay = ["--from", BASE, *UNCOMPARED], ["--replay", data / "corpus/books_nonfiction.jsonl.xz"]
    stoker("train", FOLDOC, "--out", work / "plain", *start, "--tokens", 24576 * scale)
    stoker("train", FOLDOC, "--out", work / "replay", *start, "--tokens", 32768 * scale, *replay)
    compare([work / "plain", work / "replay", BASE], "--context", 256)
    paired(work / "plain", work / "replay", wikitext(24 * scale))


def paired(first, second, text):
    """Passages differ far more than the two models do, so the error of the difference comes from pairs."""
    import numpy as np

    from stoker import load
    from stoker.scoring.perplexity import Windows

    passages, bits = [json.loads(line)["text"] for line in text.read_text().splitlines()], []
    for model in map(load, (first, second)):
        bits.append(
            [Windows.of_texts([p], model.tokenizer, 256).score(model.transformer).bits_per_byte for p in passages]
        )
    gain = np.subtract(*bits)
    error = gain.std(ddof=1) / len(gain) ** 0.5
    print(f"{second.name} is lower by {gain.mean():.4f} ± {error:.4f}, and on {(gain > 0).sum()} of {len(gain)}")


def scratch():
    """For as long as `domain`'s first run trained. On a busy machine, SCRATCH_TIME can match its CPU time instead."""
    events = map(json.loads, (work / "plain" / "events.jsonl").read_text().splitlines())
    budget = os.environ.get("SCRATCH_TIME") or f"{max(event.get('train_seconds', 0) for event in events):.0f}s"
    stoker("train", FOLDOC, "--out", work / "scratch", "--time", budget, *QUIET)
    compare([work / "scratch"])  # in its own context


def compare(models, *flags):
    held_out = [row["text"] for row in read("corpus_heldout.jsonl.xz") if row["source"] == "foldoc"][: 30 * scale]
    for text in (write("foldoc.jsonl", held_out), wikitext(24 * scale)):
        stoker("eval", *models, "--text", text, *flags)


def chats():
    rows = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in read("eval/gsm8k_test.jsonl.xz")
    ]
    source, rest = write("gsm8k.jsonl", rows[:1000]), write("rest.jsonl", rows[1000:])
    stoker("train", source, "--from", BASE, "--out", work / "chats", "--tokens", 10240 * scale, *UNCOMPARED)
    records = work / "answers.jsonl"
    stoker("eval", work / "chats", "--task", rest, "--limit", 24 * scale, "--max-tokens", 300, "--records", records)
    tally([(answer["reply"], answer["stopped"]) for answer in map(json.loads, records.read_text().splitlines())])


def sampled():
    """The model and the questions of `chats`, at the temperature of `stoker chat`."""
    from stoker.engine import Engine, Sampling

    engine, lines = Engine(work / "chats"), (work / "rest.jsonl").read_text().splitlines()[: 24 * scale]
    prompts = [engine.tokenizer.encode_chat(json.loads(line)["messages"][:1]) for line in lines]
    ways = [Sampling(temperature=0.8, max_tokens=300, seed=seed) for seed in range(len(prompts))]
    tally([(each.text, each.finish == "stop") for each in engine.generate(prompts, ways)])


def tally(answers):
    formatted = sum(stopped and bool(re.search(r"\n#### .+$", text)) for text, stopped in answers)
    print(f"Of {len(answers)}, {sum(stopped for _, stopped in answers)} stop, {formatted} after a line '#### ...'")


def vocabulary():
    lines = next(row["text"] for row in read("udhr.jsonl.xz") if row["id"] == "udhr/kat").split("\n\n")
    held_out = write("georgian-held-out.jsonl", ["\n\n".join(lines[-len(lines) // 6 :])])
    source = write("georgian.jsonl", ["\n\n".join(lines[: -len(lines) // 6])])
    texts = [
        source,
        "--val",
        held_out,
        "--general",
        wikitext(12 * scale),
        "--set",
        f"data.val_max_bytes={32000 * scale}",
    ]
    stoker("train", *texts, "--from", BASE, "--out", work / "georgian", "--new-tokens", 300, "--steps", 12, *QUIET[:4])


def context():
    """A model of Stoker's own, since SmolLM2's context is 8,192 already."""
    source = data / "corpus/state_of_the_union.jsonl.xz"
    held_out = write("sotu.jsonl", (row["text"] for row in read("corpus_heldout.jsonl.xz") if row["source"] == "sotu"))
    shape = ["--set", "model.context=64", "--set", "model.layers=3", "--set", "model.width=96", "--vocab-size", 1024]
    stoker("train", source, "--out", work / "short", "--tokens", 1_000_000 * scale, *shape, *QUIET)
    more = ["--from", work / "short", "--tokens", 100_000 * scale, *UNCOMPARED]
    stoker("train", source, "--out", work / "more", *more)
    stoker("train", source, "--out", work / "long", *more, "--set", "model.context=256")
    for length in (64, 256):
        stoker("eval", work / "short", work / "more", work / "long", "--text", held_out, "--context", length)


work.mkdir(parents=True, exist_ok=True)
{each.__name__: each for each in (domain, scratch, chats, sampled, vocabulary, context)}[part]()
