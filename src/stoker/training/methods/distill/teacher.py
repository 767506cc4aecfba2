"""The teacher while a run is planned: whether it suits the student, and what it decides for it."""

from pathlib import Path

from stoker.config import Table
from stoker.errors import StokerError
from stoker.messages import log
from stoker.tokenizer import Tokenizer
from stoker.training.base import Base
from stoker.training.methods.distill.settings import DistillSettings
from stoker.training.settings import RunSettings, section


class Teacher(Base):
    def __init__(self, settings: DistillSettings, asked: Table) -> None:
        """`asked` has the user's own settings, without a preset's."""
        assert settings.teacher
        super().__init__(settings.teacher)
        self.settings, self._asked = settings, asked

    @property
    def lent_tokenizer(self) -> Tokenizer | None:
        """The student's, unless the user has chosen another."""
        chosen = any(section(self._asked, "data").get(key) for key in ("tokenizer", "vocab_size"))
        return None if chosen else self.bundle.tokenizer

    def require_vocabulary(self, student: Tokenizer) -> None:
        """Soft targets compare the models token by token. The teacher may have further tokens at the end."""
        own, tokens = self.bundle.tokenizer, range(student.vocab_size)
        odd = next((t for t in tokens if t >= own.vocab_size or own.spelling(t) != student.spelling(t)), None)
        if odd is None or not self.settings.share:
            return
        how = f"it has {own.vocab_size:,} tokens, and the student has {student.vocab_size:,}"
        if odd < own.vocab_size:
            how = f"token {odd} is {own.spelling(odd)!r} to it, and {student.spelling(odd)!r} to the student"
        raise StokerError(
            f"The teacher {self.name} has another vocabulary than the student: {how}. Soft targets need the same one. "
            "A new student on raw text takes the teacher's, if you leave out --tokenizer and --vocab-size. "
            "Any student can learn from the teacher's answers to prompts: --set distill.answers=1, with distill.soft=0."
        )

    def fitted(self, settings: RunSettings) -> RunSettings:
        """With sequences that are no longer than the teacher knows."""
        most = self.bundle.spec.context
        if settings.context <= most or not self.settings.share:
            return settings
        if any(section(self._asked, name).get("context") == settings.context for name in ("model", "train")):
            raise StokerError(
                f"The teacher {self.name} has a context of {most:,} tokens, so it cannot teach one of "
                f"{settings.context:,}. Set train.context={most}."
            )
        log.info("The context is the teacher's, %s tokens.", f"{most:,}")
        return settings.changed({"train" if settings.base.model else "model": {"context": most}})


def open_teacher(table: Table, asked: Table, has_preset: bool, out: Path) -> Teacher | None:
    """It writes into `table` where the teacher lies, and that it is the base too, if the student is cut from it."""
    settings = DistillSettings.parse(section(table, "distill"), "distill.")
    if settings.teacher is None:
        return None
    if settings.layers and (has_preset or section(table, "base").get("model")):
        other = "--preset" if has_preset else "--from"
        raise StokerError(f"distill.layers and {other} each choose the student. Leave one of them out.")
    teacher = Teacher(settings, asked)
    if teacher.overlaps(out):
        raise StokerError(f"--teacher {teacher.name} and --out {out} overlap. Choose another --out for the student.")
    table["distill"] = table["distill"] | {"teacher": str(teacher.folder or teacher.name)}
    if settings.layers:
        table["base"] = section(table, "base") | {"model": table["distill"]["teacher"]}
    return teacher
