"""Sequence-level distillation (Kim and Rush 2016): the teacher's answers to prompts become examples."""

import gc
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stoker.checkpoint.atomic import remove, replace_text, resumable, staged
from stoker.checkpoint.run_folder import RunFolder
from stoker.corpus import Workers
from stoker.data import Dataset, DataSettings, RawText, write_dataset
from stoker.engine import Engine
from stoker.engine.sampling import Sampling, child_seed
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import SourcePaths
from stoker.training.methods.distill import DistillSettings
from stoker.training.pretrained import Base
from stoker.training.prompts import Prompt, PromptFiles, PromptRecord, encode_prompts, show_prompt
from stoker.training.settings import RunSettings

PART_ANSWERS = {"cuda": 2048, "other": 64}  # an interruption loses at most this many
_JOB = "job.json"  # what decided the answers
_AS_WRITTEN = {"text_field": None, "field": (), "ignore_field": (), "format": "auto"}  # the user's were for the prompts

# An answer's status, which is "kept", "cut" or "blank", and the example that it makes.
Answer = tuple[str, dict[str, Any]]


class TeacherAnswers(PromptFiles):
    """The answers stay in the run's folder, and are written again only if something that decides them has changed."""

    def __init__(
        self,
        paths: SourcePaths,
        out: Path,
        settings: RunSettings,
        options: DistillSettings,
        teacher: Base,
        device: torch.device,
    ) -> None:
        super().__init__(paths, out, settings.data)
        self._folder, self._settings, self._options, self._teacher = RunFolder(out).answers, settings, options, teacher
        self._part_prompts = max(1, PART_ANSWERS["cuda" if device.type == "cuda" else "other"] // options.answers)

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        if not folder.exists():
            self._write_answers()
            val = self._folder / "val.jsonl"
            text = RawText(self._folder / "train.jsonl", folder, val=val if val.exists() else None)
            write_dataset(text, settings.model_copy(update=_AS_WRITTEN), folder, workers, vocab_limit, tokenizer)
        return Dataset(folder)

    def _job(self) -> str:
        data = self._settings.data
        prompts = [self.fingerprint, data.text_field, data.format, *data.field, *data.ignore_field]
        sampling = {key: value for key, value in self._options.model_dump().items() if key.startswith("answer")}
        return json.dumps([self._teacher.identity, *prompts, sampling, self._settings.train.seed])

    def _write_answers(self) -> None:
        job, done = self._job(), self._folder / _JOB
        if done.is_file() and done.read_text() == job:
            return
        train, val = self.read(self._teacher.bundle.tokenizer)
        show_prompt(train[0], self._teacher.bundle.tokenizer)
        remove(self._folder)
        with staged(self._folder) as scratch, resumable(self._folder, f"{job} {self._part_prompts}") as parts:
            self._write_splits({"train": train, "val": val}, parts, scratch)
            (scratch / _JOB).write_text(job)
        gc.collect()
        torch.cuda.empty_cache()  # the student needs what the teacher and its cache held

    def _write_splits(self, splits: dict[str, list[Prompt]], parts: Path, out: Path) -> None:
        """Each part of the answers is saved in `parts` as it is finished, and found there after an interruption."""
        teacher, size = self._teacher.bundle, self._part_prompts
        encoded = {
            split: encode_prompts(prompts, teacher.tokenizer, teacher.spec.context)
            for split, prompts in splits.items()
            if prompts
        }
        engine = self._open_engine(max(len(record.ids) for records in encoded.values() for record in records))
        for number, (split, records) in enumerate(encoded.items()):
            statuses = Counter[str]()
            with (out / f"{split}.jsonl").open("w", encoding="utf-8", newline="\n") as file:
                for start in range(0, len(records), size):
                    part, stop = parts / f"{split}-{start}.json", min(start + size, len(records))
                    if not part.exists():
                        seed = child_seed(self._settings.train.seed, number, start)
                        replace_text(part, json.dumps(self._answer(engine, records[start:stop], seed)))
                        log.info("The teacher has answered %d of %d %s prompts.", stop, len(records), split)
                    for status, example in json.loads(part.read_bytes()):
                        statuses[status] += 1
                        if status == "kept":
                            file.write(json.dumps(example, ensure_ascii=False) + "\n")
            _report(statuses, self._options.answer_tokens)

    def _open_engine(self, longest_prompt: int) -> Engine:
        train = self._settings.train
        context = min(self._teacher.bundle.spec.context, longest_prompt + self._options.answer_tokens)
        return Engine(
            self._teacher.name,
            device=train.device,
            precision="auto" if train.precision == "fp8" else train.precision,
            kernels=self._settings.kernels,
            settings={"engine.context": context, "engine.prefix_cache": False},
        )

    def _answer(self, engine: Engine, records: Sequence[PromptRecord], seed: int) -> list[Answer]:
        options = self._options
        samplings = [
            Sampling(
                max_tokens=min(options.answer_tokens, engine.context - len(ids)),
                stop=options.answer_stop + prompt.stops(engine.tokenizer),
                temperature=options.sampling_temperature,
                n=options.answers,
                seed=child_seed(seed, index),
            )
            for index, (prompt, ids) in enumerate(records)
        ]
        answers = []
        for index, completion in enumerate(engine.generate([record.ids for record in records], samplings)):
            status = "kept" if completion.text.strip() else "blank"
            if completion.finish == "length":  # it would teach the student to stop in mid-sentence
                status = "cut"
            answers.append((status, _example(records[index // options.answers].prompt, completion.text)))
        return answers


def _example(prompt: Prompt, answer: str) -> dict[str, Any]:
    """A record for fine-tuning, in which only the teacher's own reply is learnt."""
    if not prompt.is_chat:
        return {"prompt": prompt.text, "completion": answer}
    earlier = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt.messages]
    return {"messages": [*earlier, {"role": "assistant", "content": answer.strip()}], "tools": prompt.tools}


def _report(statuses: Counter[str], max_tokens: int) -> None:
    kept, cut, blank = statuses["kept"], statuses["cut"], statuses["blank"]
    lost = f"{cut:,} did not end within {max_tokens} tokens or the context, and {blank:,} were blank"
    if not kept:
        raise StokerError(
            f"None of the teacher's answers can be used: {lost}. Raise distill.answer_tokens, or give a teacher that "
            "does not stop by itself a distill.answer_stop."
        )
    if cut or blank:
        log.warning("Kept %s of %s: %s.", f"{kept:,}", plural(statuses.total(), "answer"), lost)
