"""The user's reward, and the prompts that it judges completions of, as a run's prepared data."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from stoker.checkpoint.atomic import seal, staged
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.corpus import Workers
from stoker.data import Dataset, DataSettings
from stoker.data.shards import write_stream
from stoker.engine.user_code import locate, read_function
from stoker.errors import StokerError, guarded
from stoker.messages import log, plural
from stoker.scoring.answers import AnswerKey, uses_decimal_comma
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import SourcePaths
from stoker.training.prompts import Prompt, PromptFiles, PromptRecord, encode_prompts, show_prompt
from stoker.training.settings import RunSettings

Function = Callable[..., Any]  # of a prompt, a completion, and any of the record's fields by name. Higher is better.

BUILT_IN = "answer"
_LARGEST_REWARD = 1e30
_MAX_HELD_OUT = 256  # prompts, unless --val gives them


def _references(answer: Any) -> list[str]:
    return [str(each) for each in (answer if isinstance(answer, list) else [answer])]


def has_the_answer(prompt: str, completion: str, answer: Any, *, decimal_comma: bool | None = None) -> bool:
    return AnswerKey(_references(answer), prompt, decimal_comma=decimal_comma).accepts(completion)


@lru_cache(1)
def _read_reward(address: str, source: bytes) -> Function:
    """Planning and training both want it, and the file may do slow work. An edited one is run again."""
    return read_function(address, "--reward")


def _as_argument(field: str) -> str:
    return re.sub(r"\W+", "_", field.strip()).lower()


class Reward:
    """Calls a reward function with the fields that it asks for, and checks what it returns."""

    def __init__(self, name: str, function: Function | None = None) -> None:
        """`function` is one that was given from Python."""
        if function is None and name == BUILT_IN:
            function = has_the_answer
        elif function is None:
            file, _ = locate(name, "--reward")
            function = _read_reward(name, file.read_bytes())
        self._title, self._function = f"The reward {name}", function
        try:
            signature = inspect.signature(function)
            bound = signature.bind_partial("prompt", "completion").arguments
        except (TypeError, ValueError):
            raise StokerError(f"{self._title} must take a prompt and a completion as its first arguments.") from None
        others = [each for each in signature.parameters.values() if each.name not in bound]
        self._named = [each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self._takes_all = any(each.kind == each.VAR_KEYWORD for each in others)
        self._positional = set(bound)

    def detect_number_format(self, prompts: Iterable[Prompt]) -> None:
        """The built-in reward finds how the whole file writes its numbers, as `stoker eval` does."""
        if self._function is has_the_answer:
            answers = (each for prompt in prompts for each in _references(self.arguments(prompt)["answer"]))
            self._function = partial(has_the_answer, decimal_comma=uses_decimal_comma(answers))

    def takes(self, field: str) -> bool:
        return self._takes_all or _as_argument(field) in {each.name.lower() for each in self._named}

    def arguments(self, prompt: Prompt) -> dict[str, Any]:
        """The record's fields that the function asks for. "Final Answer" is the argument `final_answer`."""
        fields = {_as_argument(name): value for name, value in prompt.fields.items()}
        chosen = {name: value for name, value in fields.items() if self._takes_all and name not in self._positional}
        for wanted in self._named:
            if (value := fields.get(wanted.name.lower())) is not None:
                chosen[wanted.name] = value
            elif wanted.default is wanted.empty:
                raise StokerError(
                    f"{self._title} needs the field '{wanted.name}', and {prompt.where}, has no value for it. "
                    f"Its fields are: {', '.join(name[:60] for name in list(prompt.fields)[:40]) or 'none'}."
                )
        return chosen

    def __call__(self, prompt: Prompt, completion: str) -> float:
        try:
            given = guarded(self._title, self._function, prompt.text, completion, **self.arguments(prompt))
            with suppress(TypeError, ValueError, RuntimeError, OverflowError):
                if not isinstance(given, str | bytes) and abs(number := float(given)) < _LARGEST_REWARD:
                    return number
            raise StokerError(f"{self._title} must return one finite number, and it returned {given!r:.80}")
        except StokerError as error:
            raise StokerError(
                f"{error}. That was for {prompt.where}, and the completion {completion!r:.200}. "
                "Repair the function, and the same command continues from the last checkpoint."
            ) from None


class RewardPrompts(PromptFiles):
    """Prepared data whose two token streams hold the prompts' ids, with their records in files beside them."""

    def __init__(self, paths: SourcePaths, out: Path, settings: RunSettings, reward: Reward) -> None:
        super().__init__(paths, out, settings.data)
        self._reward, self._context = reward, settings.context

    def uses(self, name: str) -> bool:
        return self._reward.takes(name)

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        assert tokenizer
        if not folder.exists():
            train, val = self.read(tokenizer)
            for prompt in train + val:
                self._reward.arguments(prompt)  # a field that is missing stops the command now, and not in mid-run
            show_prompt(train[0], tokenizer)
            train_records, val_records = (encode_prompts(split, tokenizer, self._context) for split in (train, val))
            _write_prompts(hold_out(train_records, val_records, settings.val_fraction), tokenizer, settings, folder)
        return Dataset(folder)

    def preview(self, data: Dataset) -> None:
        """`prepare` has shown a prompt."""


def hold_out(
    train: list[PromptRecord], val: list[PromptRecord], fraction: float
) -> tuple[list[PromptRecord], list[PromptRecord]]:
    """Without `val`, a `fraction` of the prompts is held out. Either way, none is in both splits."""
    if not val and not fraction:
        return train, []
    digests = [_digest(record) for record in train]
    if val:
        held = {_digest(record) for record in val}
        if repeats := sum(digest in held for digest in digests):
            log.warning("Left out of training %s that --val has too.", plural(repeats, "prompt"))
    else:
        distinct = dict(zip(digests, train, strict=True))
        chosen = sorted(distinct)[: min(_MAX_HELD_OUT, max(1, round(fraction * len(distinct))))]
        held, val = set(chosen), [distinct[digest] for digest in chosen]
    train = [record for record, digest in zip(train, digests, strict=True) if digest not in held]
    if not train:
        raise StokerError("No prompt is left to train on beside those that are held out. Add more distinct prompts.")
    return train, val


def _digest(record: PromptRecord) -> int:
    return xxhash.xxh3_64_intdigest(repr(record.ids).encode())


def _write_prompts(
    splits: Iterable[list[PromptRecord]], tokenizer: Tokenizer, settings: DataSettings, out: Path
) -> None:
    with staged(out) as scratch:
        manifest = {"tokenizer": write_tokenizer(scratch, tokenizer), "settings": settings.model_dump()}
        for split, records in zip(("train", "val"), splits, strict=True):
            documents = (([0], np.array(ids)) for _, ids in records)
            manifest[split] = write_stream(scratch, split, documents, tokenizer.vocab_size)
            manifest[split]["bytes"] = sum(len(prompt.text.encode()) for prompt, _ in records)
            manifest[split]["longest"] = max((len(ids) for _, ids in records), default=0)
            with (scratch / f"{split}-prompts.jsonl").open("w", newline="\n") as file:
                file.writelines(json.dumps(vars(prompt), default=str) + "\n" for prompt, _ in records)
        seal(scratch, "stoker-data", manifest)


def read_prompts(data: Dataset, split: str) -> list[PromptRecord]:
    lines = (data.folder / f"{split}-prompts.jsonl").read_bytes().splitlines()
    documents = getattr(data, split).documents()
    return [PromptRecord(Prompt(**json.loads(line)), ids.tolist()) for line, ids in zip(lines, documents, strict=True)]
