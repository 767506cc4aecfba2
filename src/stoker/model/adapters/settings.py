"""What an adapter is, apart from its weights. With one, only it trains, and all else in the model is frozen."""

import re
from itertools import accumulate
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from stoker.config import Section
from stoker.model.sublayer import ParameterInfo
from stoker.quant import NF4, Packing

Target = Literal["q", "k", "v", "out", "gate", "up", "down"]
TARGETS: tuple[Target, ...] = get_args(Target)
_KEYS = {  # what each kind takes
    "none": (),
    "lora": ("rank", "alpha", "targets"),
    "qlora": ("rank", "alpha", "targets"),
    "bottleneck": ("rank",),
    "prefix": ("length",),
}


class AdapterSettings(Section):
    """LoRA (Hu et al. 2021), QLoRA (Dettmers et al. 2023), bottlenecks (Houlsby et al. 2019) or a prefix of keys and
    values (Li and Liang 2021). A size left at 0 is the usual one for the kind."""

    kind: Literal["none", "lora", "qlora", "bottleneck", "prefix"] = "none"
    rank: int = Field(0, ge=0, le=4096)  # of a LoRA's update, or the width of a bottleneck
    alpha: float = Field(0.0, ge=0)  # a LoRA's update is multiplied by alpha / rank
    targets: tuple[Target, ...] = ()  # the matrices that a LoRA adapts
    length: int = Field(0, ge=0, le=1024)  # of a prefix
    # Their rows of the embedding and the head train too. None: planning a run finds the untrained ones in its data.
    tokens: tuple[NonNegativeInt, ...] | None = None

    @field_validator("tokens", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        """A list, one id, or ids with commas between them."""
        if isinstance(given, str):
            return given.replace(",", " ").split()
        return [given] if isinstance(given, int) else given

    @field_validator("tokens")
    @classmethod
    def _each_once(cls, tokens: tuple[int, ...] | None) -> tuple[int, ...] | None:
        return tokens and tuple(sorted(set(tokens)))

    @field_validator("targets", mode="before")
    @classmethod
    def _in_one_spelling(cls, given: Any) -> Any:
        """A list, or words with commas between them. transformers' names, such as q_proj, are understood."""
        words = re.findall(r"[\w.-]+", given) if isinstance(given, str) else given
        if not isinstance(words, list | tuple):
            return given
        names = {"out" if word in ("o", "o_proj") else str(word).removesuffix("_proj") for word in words}
        if unknown := sorted(names - {*TARGETS}):
            raise ValueError(f"there is no target '{unknown[0]}'. Choose from: {', '.join(TARGETS)}")
        return tuple(target for target in TARGETS if target in names)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for key in ("rank", "alpha", "targets", "length"):
            if getattr(self, key) and key not in _KEYS[self.kind]:
                kinds = " or ".join(kind for kind, keys in _KEYS.items() if key in keys)
                raise ValueError(f"adapter.{key} goes with adapter.kind={kinds}, and the kind is {self.kind}.")
        if self.tokens and not self:
            raise ValueError("adapter.tokens goes with an adapter.kind. Without one, every row trains.")
        if self.low_rank:
            self.derive("rank", 16)
            self.derive("alpha", 2.0 * self.rank)
            self.derive("targets", TARGETS)
        elif self.kind == "bottleneck":
            self.derive("rank", 64)
        elif self.kind == "prefix":
            self.derive("length", 16)
        return self

    def __bool__(self) -> bool:
        return self.kind != "none"

    def with_tokens(self, tokens: tuple[int, ...] | None) -> Self:
        return self.model_copy(update={"tokens": tokens})

    @property
    def low_rank(self) -> bool:
        return self.kind in ("lora", "qlora")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.low_rank else 1.0

    @property
    def packing(self) -> Packing | None:
        """Of the blocks' frozen matrices."""
        return NF4 if self.kind == "qlora" else None

    def spans(self, matrix: ParameterInfo) -> tuple[tuple[int, int], ...]:
        """The rows that it adapts of a matrix."""
        named = zip(matrix.lora_targets, matrix.segments, accumulate(matrix.segments), strict=False)
        return tuple((end - rows, end) for target, rows, end in named if target in self.targets)

    def flags(self) -> str:
        values = {key: getattr(self, key) for key in ("kind", *_KEYS[self.kind])}
        spelt = {key: ",".join(value) if key == "targets" else value for key, value in values.items()}
        return " ".join(f"--set adapter.{key}={value}" for key, value in spelt.items())
