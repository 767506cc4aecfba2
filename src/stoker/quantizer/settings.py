"""How a model is calibrated and compared. What is stored with it is `stoker.quant.Quantization`."""

from pydantic import Field

from stoker.config import Count
from stoker.corpus import FieldSettings
from stoker.model import ModelSpec

_USUAL_CONTEXT = 1024
_TOKENS_A_COLUMN, _FEWEST_TOKENS, _MOST_TOKENS = 16, 2**14, 2**18


class Calibration(FieldSettings):
    calibration_tokens: Count | None = None  # None: by the model's size
    text_tokens: Count | None = None  # the most that are scored
    context: Count | None = None  # of a window of either text
    seed: int = Field(0, ge=0, lt=2**63)  # of the passages that are drawn
    damping: float = Field(0.01, ge=0, le=100)  # GPTQ's
    smoothing: float = Field(0.5, ge=0, le=1)  # SmoothQuant's

    def window(self, spec: ModelSpec) -> int:
        return self.context or min(spec.context, _USUAL_CONTEXT)

    def tokens(self, spec: ModelSpec) -> int:
        return self.calibration_tokens or min(max(_TOKENS_A_COLUMN * widest_input(spec), _FEWEST_TOKENS), _MOST_TOKENS)


def widest_input(spec: ModelSpec) -> int:
    return max(spec.width, spec.hidden, spec.qkv_widths[0])
