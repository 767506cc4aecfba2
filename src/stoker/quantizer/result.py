"""What quantising saved and what it cost, as JSON and as a table."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from stoker.messages import count, plural
from stoker.quant import Quantization
from stoker.quantizer.kl_eval import Fidelity


@dataclass(frozen=True)
class Sizes:
    bytes_before: int  # of all the weights, as they are stored
    bytes_after: int
    matrix_bytes_bf16: int  # of the blocks' matrices alone
    matrix_bytes_after: int


@dataclass(frozen=True)
class QuantizeResult:
    """It can stand for its folder wherever a MODEL is taken. The keys of `as_json` are attributes too."""

    path: Path
    quantization: Quantization
    sizes: Sizes
    calibration_tokens: int
    context: int
    text: str | None  # what was scored
    fidelity: Fidelity | None

    def __fspath__(self) -> str:
        return str(self.path)

    def as_json(self) -> dict[str, Any]:
        found = {"path": str(self.path)} | self.quantization.model_dump() | asdict(self.sizes)
        found |= {"calibration_tokens": self.calibration_tokens, "context": self.context, "text": self.text}
        return found | (asdict(self.fidelity) if self.fidelity else dict.fromkeys(Fidelity.__annotations__))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (found := self.as_json()):
            raise AttributeError(f"The result of quantising has no {name}.")
        return found[name]

    def as_table(self) -> str:
        sizes, cost = self.sizes, self.fidelity
        rows = [
            ("", "before", "after", ""),
            _size_row("size", sizes.bytes_before, sizes.bytes_after),
            _size_row("blocks' matrices, against bf16", sizes.matrix_bytes_bf16, sizes.matrix_bytes_after),
        ]
        lines = [f"Wrote {self.path}: {describe(self.quantization)}."]
        if cost:
            ratio, error = math.exp(min(cost.loss_after - cost.loss_before, 700)), cost.loss_change_stderr
            change = f"{ratio - 1:+.2%}" + ("" if error is None else f" ± {100 * ratio * error:.2f}")
            rows += [
                ("perplexity", f"{cost.perplexity_before:.3f}", f"{cost.perplexity_after:.3f}", change),
                ("KL divergence, nats", "0", f"{cost.kl_divergence:.5f}", ""),
                ("same top token", "100%", f"{cost.top_token_agreement:.2%}", ""),
            ]
            lines.append(f"Scored on {plural(cost.tokens, 'token')} of {self.text}, in windows of {self.context:,}.")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _size_row(label: str, before: int, after: int) -> tuple[str, str, str, str]:
    return label, _bytes(before), _bytes(after), f"× {after / before:.3f}"


def _bytes(size: int) -> str:
    digits = (spelt := count(size)).rstrip("kMBT")
    return f"{digits} {spelt.removeprefix(digits).replace('B', 'G')}B"


def describe(quantization: Quantization) -> str:
    what = "weights and activations" if quantization.activations else f"weights in groups of {quantization.group}"
    weights = f"{quantization.method}, {quantization.bits}-bit {what}" if quantization else "16-bit weights"
    return weights + (", an 8-bit cache" if quantization.cache_bits == 8 else "")
