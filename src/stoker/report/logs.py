"""Reads a run's three logs, which may be missing, huge, or in the middle of being written."""

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, model_validator

Array = NDArray[np.float64]
Step = Annotated[int, Field(ge=0, lt=2**53)]
UnixTime = Annotated[float, Field(ge=0, lt=1e11)]


class _Line(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, line: Any) -> Any:
        return {key: value for key, value in line.items() if value is not None} if isinstance(line, dict) else line


class Metric(_Line):
    """A line of metrics.jsonl: one training step."""

    step: Step
    loss: float = np.nan
    lr: float = np.nan
    grad_norm: float = np.nan
    tokens: float = np.nan
    skipped: bool = False
    reward: float = np.nan
    kl: float = np.nan
    completion_tokens: float = np.nan


class MonitorRecord(_Line):
    """A line of vitals.jsonl: speed, memory, energy and the statistics of each layer."""

    step: Step
    time: UnixTime
    tokens_per_second: float = np.nan
    memory_gib: float = np.nan
    joules: float = np.nan
    gradient: list[float | None] | None = None
    update: list[float | None] | None = None
    attention_logit: list[float | None] | None = None
    expert_load: list[list[float] | None] | None = None


class TextScore(_Line):
    loss: float = np.nan
    bits_per_byte: float = np.nan
    tokens: int = 0
    bytes: int = 0


class Event(_Line):
    """A line of events.jsonl, with the fields of every kind. docs/reference/formats.md says which kind has which."""

    event: str
    time: UnixTime
    step: Step = 0
    steps: Step | None = None
    device: str = ""
    devices: int = 1
    parameters: int | None = None
    trained_parameters: int | None = None
    passes: FiniteFloat = 0.0
    pass_tokens: FiniteFloat = 0.0
    source_passes: dict[str, FiniteFloat] = Field(default_factory=dict)
    loss: float = np.nan
    grad_norm: float = np.nan
    bits_per_byte: float = np.nan
    bytes: int = 0
    harm: float = np.nan
    reward: float = np.nan
    text: str = ""
    seconds: FiniteFloat = 0.0
    held_seconds: FiniteFloat = 0.0
    milliseconds: dict[str, float] | float | None = None
    kind: str = "spike"
    action: str = ""
    samples: tuple[int, int] | None = None
    to_step: Step | None = None
    lr_factor: float = Field(1.0, gt=0)
    skipped: list[tuple[int, int]] | None = None
    lost_seconds: FiniteFloat = 0.0
    message: str = ""
    reason: str = ""
    rank: int | None = None
    host: str = ""
    ratio: float = np.nan
    texts: dict[str, TextScore] = Field(default_factory=dict)
    task: str = ""
    accuracy: float = np.nan
    accuracy_norm: float = np.nan


Line = TypeVar("Line", bound=_Line)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:  # not asked beforehand, since a job that starts afresh deletes its logs
        return b""


def _parse(content: bytes, kind: type[Line]) -> tuple[list[Line], int]:
    lines = []
    damaged = 0
    for text in content.splitlines(keepends=True):
        try:
            if text.strip():
                lines.append(kind.model_validate(json.loads(text)))
        except ValueError:
            if text.endswith((b"\n", b"\r")):  # without its end, it is still being written
                damaged += 1
    return lines, damaged


def read_lines(path: Path, kind: type[Line]) -> tuple[list[Line], int]:
    """Return the lines that can be read, and the number that are damaged."""
    return _parse(_content(path), kind)


def read_metrics(path: Path) -> tuple[dict[str, Array], int]:
    """Return a column for each field of `Metric`, with NaN for a missing number, and the number of damaged lines."""
    content = _content(path)
    names = list(Metric.model_fields)
    end = content.rfind(b"\n") + 1
    schema = pa.schema([(name, pa.bool_() if name == "skipped" else pa.float64()) for name in names])
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:  # Arrow is many times faster, but it refuses a whole file for one bad line
        table = pyarrow.json.read_json(pa.BufferReader(memoryview(content)[:end]), parse_options=options)
        chunks = {name: [_to_numpy(chunk) for chunk in table[name].chunks] for name in names}
    except pa.ArrowInvalid:
        chunks = {name: [] for name in names}
        end = 0
    rest, damaged = _parse(content[end:], Metric)
    columns = {name: np.concatenate([*chunks[name], [float(getattr(line, name)) for line in rest]]) for name in names}
    columns["skipped"] = np.nan_to_num(columns["skipped"])
    has_step = np.isfinite(columns["step"])
    return {name: column[has_step] for name, column in columns.items()}, damaged + int((~has_step).sum())


def _to_numpy(array: pa.Array) -> Array:
    """Convert with NaN for null. Arrow's own `to_numpy` imports pandas, which takes 0.3 s."""
    values = np.full(len(array), np.nan)
    is_valid = np.from_dlpack(array.is_valid().cast(pa.uint8())).astype(bool)
    values[is_valid] = np.from_dlpack(array.drop_null().cast(pa.float64()))
    return values
