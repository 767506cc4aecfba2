"""Sequence-level distillation (Kim and Rush 2016): the teacher's answers to prompts become examples."""

import gc
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stoker.checkpoint.folder import remove, replace_text, resumable, staged
from stoker.checkpoint.run_folder import RunFolder
from stoker.corpus import Workers
from stoker.data import Dataset, DataSettings, RawText, write_dataset
from stoker.engine import Engine
from stoker.engine.sampling import Sampling, child_seed
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import SourcePaths
from stoker.training.methods.distill.teacher import Teacher
from stoker.training.prompts import Prompt, PromptFiles, encoded, show_prompt
from stoker.training.settings import RunSettings

PART_ANSWERS = {"cuda": 2048, "other": 64}  # an interruption loses at most this many
_JOB = "job.json"

Asked = Sequence[tuple[Prompt, list[int]]]


class Answers(PromptFiles):
    """The answers stay in the run's folder, and are written again only if something that decides them has changed."""

    def __init__(
        self, texts: SourcePaths, out: Path, settings: RunSettings, teacher: Teacher, device: torch.device
    ) -> None:
        super().__init__(texts, out, settings.data)
        self._folder, self._settings, self._teacher = RunFolder(out).answers, settings, teacher
        self._part = max(1, PART_ANSWERS["cuda" if device.type == "cuda" else "other"] // settings.distill.answers)

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        if not folder.exists():
            self._answer()
            train, val = (self._folder / f"{side}.jsonl" for side in ("train", "val"))
            text, as_written = (
                RawText(train, folder, val=val if val.exists() else None),
                {"text_field": None, "field": (), "ignore_field": (), "format": "auto"},
            )
            write_dataset(text, settings.model_copy(update=as_written), folder, workers, vocab_limit, tokenizer)
        return Dataset(folder)

    def _answer(self) -> None:
        settings, teacher, done = self._settings, self._teacher, self._folder / _JOB
        sampled = {key: value for key, value in settings.distill.model_dump().items() if key.startswith("answer")}
        read = [self.fingerprint, settings.data.text_field, settings.data.format]
        read += [*settings.data.field, *settings.data.ignore_field]
        job = json.dumps([teacher.identity, *read, sampled, settings.train.seed])
        if done.is_file() and done.read_text() == job:
            return
        train, val = self.read(teacher.bundle.tokenizer)
        show_prompt(train[0], teacher.bundle.tokenizer)
        remove(self._folder)
        with staged(self._folder) as scratch, resumable(self._folder, f"{job} {self._part}") as work:
            _write({"train": train, "val": val}, teacher, settings, self._part, work, scratch)
            (scratch / _JOB).write_text(job)
        gc.collect()
        torch.cuda.empty_cache()  # the student needs what the teacher and its cache held


def _write(
    sides: dict[str, list[Prompt]], teacher: Teacher, settings: RunSettings, size: int, work: Path, out: Path
) -> None:
    tokenizer, context, train = teacher.bundle.tokenizer, teacher.bundle.spec.context, settings.train
    asked = {side: encoded(prompts, tokenizer, context) for side, prompts in sides.items() if prompts}
    longest = max(len(ids) for each in asked.values() for _, ids in each) + settings.distill.answer_tokens
    engine = Engine(
        teacher.name,
        device=train.device,
        precision="auto" if train.precision == "fp8" else train.precision,
        kernels=settings.kernels,
        settings={"engine.context": min(context, longest), "engine.prefix_cache": False},
    )
    for number, (side, each) in enumerate(asked.items()):
        fates = Counter[str]()
        with (out / f"{side}.jsonl").open("w", encoding="utf-8", newline="\n") as file:
            for first in range(0, len(each), size):
                if not (part := work / f"{side}-{first}.json").exists():
                    seed = child_seed(train.seed, number, first)
                    replace_text(part, json.dumps(_answers(engine, each[first : first + size], settings, seed)))
                    log.info(
                        "The teacher has answered %d of %d %s prompts.", min(first + size, len(each)), len(each), side
                    )
                for fate, record in json.loads(part.read_bytes()):
                    fates[fate] += 1
                    file.write((json.dumps(record, ensure_ascii=False) + "\n") * (fate == "kept"))
        _report(fates, settings.distill.answer_tokens)


def _answers(engine: Engine, asked: Asked, settings: RunSettings, seed: int) -> list[tuple[str, dict[str, Any]]]:
    """Each answer's fate, and its example. One that was cut short would teach the student to stop in mid-sentence."""
    distill, results = settings.distill, []
    samplings = [
        Sampling(
            max_tokens=min(distill.answer_tokens, engine.context - len(ids)),
            stop=distill.answer_stop + engine.tokenizer.chat_stops * prompt.is_chat,
            temperature=distill.sampling_temperature,
            n=distill.answers,
            seed=child_seed(seed, index),
        )
        for index, (prompt, ids) in enumerate(asked)
    ]
    for index, answer in enumerate(engine.generate([ids for _, ids in asked], samplings)):
        prompt, _ = asked[index // distill.answers]
        record: dict[str, Any] = {"prompt": prompt.text, "completion": answer.text}
        if prompt.is_chat:  # only the teacher's own reply is learnt
            earlier = [each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt.messages]
            record = {"messages": [*earlier, {"role": "assistant", "content": answer.text.strip()}]}
            record["tools"] = prompt.tools
        results.append(("cut" if answer.finish == "length" else "kept" if answer.text.strip() else "blank", record))
    return results


def _report(fates: Counter[str], most_tokens: int) -> None:
    lost = f"{fates['cut']:,} did not end within {most_tokens} tokens or the context, and {fates['blank']:,} were blank"
    if not fates["kept"]:
        raise StokerError(
            f"None of the teacher's answers can be used: {lost}. Raise distill.answer_tokens, or give a teacher that "
            "does not stop by itself a distill.answer_stop."
        )
    if fates["kept"] < fates.total():
        log.warning("Kept %s of %s: %s.", f"{fates['kept']:,}", plural(fates.total(), "answer"), lost)
