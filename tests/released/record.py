"""Write `stored.tar.xz` and `golden_losses.json` with version 0.1.0, which is commit 03bf69e.

    git worktree add ../stoker-0.1.0 03bf69e
    PYTHONPATH=../stoker-0.1.0/src:tests OMP_NUM_THREADS=1 python -m released.record

They are the record of what users have on disk, so a failing test is never a reason to write them with later code.
To interrupt runs at an exact step, and to keep absolute paths out, this script uses that version's internals.
"""

import hashlib
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import chdir, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tokenizers import Tokenizer

import stoker
from released import cases
from stoker import StokerError
from stoker.cli.commands import app
from stoker.corpus.unpacking import zstd
from stoker.scaling import runs as sweep_runs
from stoker.training.base import Base
from stoker.training.trainer import Trainer

RELEASE_SHA256 = "1ab2c036be75f30c2a014c0d53c5bc2df47b7dde7f3cfff35d801c8b55d1bd71"  # of its Python files


def interrupting():
    """A patch under which a run gets SIGTERM during one step."""
    advance = Trainer._advance

    def advance_and_interrupt(self, *arguments):
        result = advance(self, *arguments)
        if self.state.step == cases.INTERRUPTED_AT:
            signal.raise_signal(signal.SIGTERM)
        return result

    return patch.object(Trainer, "_advance", advance_and_interrupt)


@contextmanager
def storing_relative_paths():
    """Runs store their base's path, and documents their source's, as it was typed."""
    initialise, absolute = Base.__init__, Path.absolute

    def initialise_relatively(self, model, *arguments):
        initialise(self, model, *arguments)
        self.folder = Path(model)

    def absolute_unless_source(path):
        return path if path.is_relative_to("sources") else absolute(path)

    with patch.object(Base, "__init__", initialise_relatively), patch.object(Path, "absolute", absolute_unless_source):
        yield


def write_sources(folder):
    pick = random.Random(0).choice
    who = ["The stoker", "A fireman", "Old Zoë", "The engine", "Her brother", "Nobody"]
    does = ["feeds", "watches", "forgets", "polishes", "counts", "hears"]
    what = ["the boiler", "a gauge", "the night train", "every valve", "the café lamp", "wet coal"]
    deeds = [(a, b, c) for a in who for b in does for c in what]
    random.Random(1).shuffle(deeds)

    def write(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def chat(number, subject, verb, thing):
        turns = [("system", "Be brief.")] if number % 3 == 0 else []
        turns += [("user", f"Who {verb} {thing}, {number}?"), ("assistant", f"{subject}.")]
        if number % 4 == 0:
            turns += [("user", "When?"), ("assistant", pick(["At dawn.", "Twice."]))]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    (folder / "notes").mkdir(parents=True)
    for number in range(24):
        write(f"notes/{number:02d}.txt", [" ".join(pick(deeds)) + "." for _ in range(8)])
    shutil.copy(folder / "notes/03.txt", folder / "notes/copy.txt")
    write("general.txt", [f"At {n} o'clock {pick(what)} is what {pick(who)} {pick(does)}." for n in range(700)])
    write("chats.jsonl", [json.dumps(chat(number, *deed)) for number, deed in enumerate(deeds[:24])])
    write("pairs.jsonl", [json.dumps({"prompt": f"{a} {b}", "completion": f" {c}."}) for a, b, c in deeds[:60]])
    prompts = [f"{subject} {verb}" for subject in who for verb in does]
    write("prompts.txt", prompts[:-4])
    write("val-prompts.txt", prompts[-4:])
    write("reward.py", ["def vowels(prompt, completion):", "    return sum(map(completion.count, 'aeiou'))"])


def write_tokenizer_with_markers(folder):
    tokenizer = Tokenizer.from_file("text/tokenizer.json")
    tokenizer.add_special_tokens(cases.MARKERS)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokenizer.id_to_token(0)}))


def output_of(*arguments):
    command = [sys.executable, "-m", "stoker", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prepare(name):
    result = stoker.prepare(out=name, **cases.DATA[name])
    return {
        "result": asdict(result),
        "kept": output_of("show", name),
        "dropped": output_of("show", name, "--dropped"),
        "card": output_of("show", name, "--card"),
    }


def train_until_interrupted(name):
    with TemporaryDirectory() as folder:
        # Python runs this file as it starts, so the patch reaches ranks too.
        Path(folder, "sitecustomize.py").write_text("from released import record\nrecord.interrupting().start()\n")
        path = os.pathsep.join([folder, os.environ["PYTHONPATH"], str(cases.HERE.parent)])
        with patch.dict(os.environ, PYTHONPATH=path), interrupting(), suppress(KeyboardInterrupt, StokerError):
            stoker.train(out=name, **cases.RUNS[name])
    assert len(cases.curves(name)["loss"]) == cases.INTERRUPTED_AT, name


def sweep_until_interrupted():
    def train(*arguments, **options):
        design = json.loads(Path("sweep/sweep.json").read_text())
        if len(design["runs"]) - len(design["losses"]) == cases.SWEEP_RUNS_LEFT:
            raise KeyboardInterrupt
        return stoker.train(*arguments, **options)

    with patch.object(sweep_runs, "train", train), suppress(SystemExit):
        app(cases.SWEEP)


def store():
    """Make all that the archive holds, and return how the released code reads it."""
    write_sources(Path("sources"))
    data = {"text": prepare("text")}
    runs = {"finished": cases.train("finished", cases.RUNS["finished"])}
    data |= {name: prepare(name) for name in cases.DATA if name != "text"}
    write_tokenizer_with_markers(Path("sources/markers"))
    runs |= {name: cases.train(name, cases.RUNS[name]) for name in ("chat-model", "adapter", "unused-markers")}
    for name in cases.INTERRUPTED:
        train_until_interrupted(name)
    for name, arguments in cases.QUANTIZED.items():
        stoker.quantize("finished", name, device="cpu", **arguments)
    sweep_until_interrupted()
    return {"data": data, "runs": runs, "models": {path: cases.behaviour(path) for path in cases.MODELS}}


def carry_on():
    """What the released code reaches from there."""
    continued = {name: cases.train(name, cases.RUNS[name]) for name in cases.INTERRUPTED}
    output_of(*cases.SWEEP)
    extended = {name: cases.train(name, cases.RUNS[name], steps=n) for name, n in cases.EXTENDED_STEPS.items()}
    return {"continued": continued, "extended": extended, "sweep": Path("sweep/runs.csv").read_text()}


def require_no_absolute_path(folder):
    private = [os.fsencode(path) for path in (folder.parent, cases.HERE, Path(stoker.__file__).parent)]
    for path in folder.rglob("*"):
        content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes() if path.is_file() else b""
        if path.suffix == ".zst" and content:
            content = zstd.decompress(content)
        assert not any(each in content for each in private), f"{path} holds an absolute path"


def write_archive(folder):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(cases.ARCHIVE, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def write_golden(golden):
    """With a line for each way of training."""
    rounded = json.loads(json.dumps(golden), parse_float=lambda number: float(f"{float(number):.8g}"))
    lines = [f" {json.dumps(way)}: {json.dumps(curves)}" for way, curves in rounded.items()]
    cases.GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    package = Path(stoker.__file__).resolve().parent
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    if hashlib.sha256(code).hexdigest() != RELEASE_SHA256:
        sys.exit(f"{package} is not version 0.1.0. Put that version first on PYTHONPATH.")
    os.environ["PYTHONPATH"] = str(package.parent)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("stoker").setLevel(logging.WARNING)
    with TemporaryDirectory() as scratch:
        stored = Path(scratch, "stored")
        stored.mkdir()
        with chdir(stored), storing_relative_paths():
            expected = store()
        with chdir(shutil.copytree(stored, Path(scratch, "copy"), symlinks=True)):
            write_golden({way: cases.train_briefly(way, Path("golden", way)) for way in cases.WAYS})
            expected |= carry_on()
        (stored / "expected.json").write_text(json.dumps(expected))
        require_no_absolute_path(stored)
        write_archive(stored)


if __name__ == "__main__":
    main()
