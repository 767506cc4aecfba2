"""Prompts as a run's prepared data: their ids in the two streams, and their records beside them."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from stoker.checkpoint.folder import seal, staged
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.data import Dataset, DataSettings
from stoker.data.shards import write_stream
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.tokenizer import Tokenizer
from stoker.training.prompts import Prompt, encoded

_MOST_HELD = 256


class PromptRecord(NamedTuple):
    prompt: Prompt
    ids: list[int]


def _digest(ids: list[int]) -> int:
    return xxhash.xxh3_64_intdigest(repr(ids).encode())


def split(
    train: list[PromptRecord], val: list[PromptRecord], fraction: float = 0.1
) -> tuple[list[PromptRecord], list[PromptRecord]]:
    """Without `val`, a `fraction` of the prompts is held out. Either way, none is on both sides."""
    digests = [_digest(ids) for _, ids in train]
    if val:
        held = {_digest(ids) for _, ids in val}
        if repeats := sum(digest in held for digest in digests):
            log.warning("Left out of training %s that --val has too.", plural(repeats, "prompt"))
    elif not fraction:
        return train, []
    else:
        distinct = dict(zip(digests, train, strict=True))
        chosen = sorted(distinct)[: min(_MOST_HELD, max(1, round(fraction * len(distinct))))]
        held, val = set(chosen), [distinct[digest] for digest in chosen]
    if not (train := [problem for problem, digest in zip(train, digests, strict=True) if digest not in held]):
        raise StokerError("No prompt is left to train on beside those that are held out. Add more distinct prompts.")
    return train, val


def write_problems(
    prompts: tuple[list[Prompt], list[Prompt]], tokenizer: Tokenizer, context: int, settings: DataSettings, out: Path
) -> None:
    train, val = ([PromptRecord(*each) for each in encoded(side, tokenizer, context)] for side in prompts)
    sides = split(train, val, settings.val_fraction)
    with staged(out) as scratch:
        manifest = {"tokenizer": write_tokenizer(scratch, tokenizer), "settings": settings.model_dump()}
        for name, problems in zip(("train", "val"), sides, strict=True):
            manifest[name] = write_stream(
                scratch, name, (([0], np.array(ids)) for _, ids in problems), tokenizer.vocab_size
            )
            manifest[name]["bytes"] = sum(len(prompt.text.encode()) for prompt, _ in problems)
            manifest[name]["longest"] = max((len(ids) for _, ids in problems), default=0)
            with (scratch / f"{name}-prompts.jsonl").open("w", newline="\n") as file:
                file.writelines(json.dumps(vars(prompt), default=str) + "\n" for prompt, _ in problems)
        seal(scratch, "stoker-data", manifest)


def read_problems(data: Dataset, side: str) -> list[PromptRecord]:
    lines = (data.folder / f"{side}-prompts.jsonl").read_bytes().splitlines()
    documents = getattr(data, side).documents()
    return [PromptRecord(Prompt(**json.loads(line)), ids.tolist()) for line, ids in zip(lines, documents, strict=True)]
