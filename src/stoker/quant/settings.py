"""How a model is quantised, apart from its weights."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stoker.config import Section
from stoker.quant.packing import SMALLEST_GROUP, Code, Packing

Method = Literal["none", "rtn", "gptq", "awq", "smoothquant", "llm-int8", "nf4", "fp8"]
_INTEGER_WEIGHTS = ("rtn", "gptq", "awq")
_WITH_ACTIVATIONS = ("smoothquant", "llm-int8", "fp8")
_LARGEST_GROUP = 1024


class Quantization(Section):
    """It applies to the blocks' matrices. A size left at 0 is the usual one for the method."""

    method: Method = "none"
    bits: Literal[0, 4, 8] = 0
    group: int = Field(0, ge=0)  # the columns that share a scale. It stays 0 where a whole row does
    symmetric: bool = False  # 4-bit integers around a zero point of 8, as in GGUF's Q4_0
    cache_bits: Literal[8, 16] = 16  # of the engine's keys and values; 16: as the model computes them

    @model_validator(mode="after")
    def _complete(self) -> Self:
        method = self.method
        if not self:
            return self
        usual = 8 if self.activations else 4
        self.derive("bits", usual)
        if self.bits != usual and method not in _INTEGER_WEIGHTS:
            raise ValueError(f"{method} has {usual} bits. For --bits {self.bits}, use rtn, gptq or awq.")
        if self.activations and self.group:
            raise ValueError(f"{method} has one scale for each row, so it takes no --group.")
        if self.symmetric and method == "nf4":
            raise ValueError("nf4 has levels of its own, so it takes no --symmetric.")
        if not self.activations:
            self.derive("group", 64 if method == "nf4" else 128)
            if self.group.bit_count() != 1 or not SMALLEST_GROUP <= self.group <= _LARGEST_GROUP:
                raise ValueError(
                    f"--group is a power of two from {SMALLEST_GROUP} to {_LARGEST_GROUP}, and not {self.group}. "
                    "It need not divide the model's width."
                )
        return self

    def __bool__(self) -> bool:
        return self.method != "none"

    @property
    def activations(self) -> bool:
        """Whether each token's inputs to a matrix are rounded to 8 bits too."""
        return self.method in _WITH_ACTIVATIONS

    @property
    def packing(self) -> Packing | None:
        if not self:
            return None
        integers: Code = "int4" if self.bits == 4 else "int8"
        code = self.method if self.method == "nf4" or self.method == "fp8" else integers
        return Packing(code, self.group, self.symmetric and code == "int4", outliers=self.method == "llm-int8")
