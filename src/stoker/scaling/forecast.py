"""What `plan` predicts, and how it is printed."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from stoker.messages import count, plural
from stoker.report.words import duration, energy


@dataclass(frozen=True)
class Forecast:
    parameters: int
    tokens: int
    flops: float
    memory_gb: float  # the peak on each device, in 10⁹ bytes
    hours: float
    dollars: float
    kwh: float
    predicted_loss: float
    ranges: dict[str, tuple[float, float]]  # of memory_gb, hours, dollars, kwh and predicted_loss
    memory_parts_gb: dict[str, float]
    host_memory_gb: float  # for each device, with offload
    laws: dict[str, dict[str, float]]  # the parameters and tokens that each would choose for these FLOPs
    model: str
    gpu: str
    gpus: int
    gpu_memory_gb: float
    layout: str
    batch_size: int
    micro_batch_size: int
    recompute: str
    step_seconds: float
    tokens_per_second: float
    utilisation: float  # of the peak FLOP/s, which is that of 16 bits even in FP8
    bubble: float  # shares of a step
    communication: float
    failures: float
    checkpoint_seconds: float  # between saves
    command: str | None  # None on hardware that Stoker does not run on
    notes: list[str]
    assumptions: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_text(self) -> str:
        def ranged(key: str, spell: Any) -> str:
            return "{} ({} to {})".format(*map(spell, (getattr(self, key), *self.ranges[key])))

        def dollars(amount: float) -> str:
            if 0 < self.dollars < 0.1:
                return f"${amount:.4f}"
            return f"${amount:.2f}" if amount < 100 else f"${float(f'{amount:.3g}'):,.0f}"

        gigabytes = ("{:.1f}" if self.memory_gb >= 1 else "{:.3f}").format
        parts = ", ".join(f"{name} {gigabytes(size)}" for name, size in self.memory_parts_gb.items())
        parts += " (the peak is in the optimizer's update)" if not self.memory_parts_gb["activations"] else ""
        host = f"; {self.host_memory_gb:.0f} GB on the host" if self.host_memory_gb else ""
        recompute = f", {self.recompute} recomputation" if self.recompute != "none" else ""
        laws = "; ".join(f"{n}: {count(c['parameters'])} on {count(c['tokens'])} tokens" for n, c in self.laws.items())
        step = f"{self.step_seconds:.3g} s" if self.step_seconds < 100 else duration(self.step_seconds)
        each = self.tokens / self.parameters
        rows = {
            "Model": f"{count(self.parameters)} parameters: {self.model}",
            "Tokens": f"{count(self.tokens)}, or {each:{'.2g' if each < 1 else ',.1f'}} for each parameter",
            "Compute": f"{self.flops:.2e} FLOPs. {laws}",
            "Loss": ranged("predicted_loss", "{:.2f}".format)
            if self.ranges["predicted_loss"][0]
            else f"Unknown: the law does not hold for so small a run. Guessing would give {self.predicted_loss:.2f}",
            "Layout": f"{self.gpus:,} × {self.gpu}{self.layout and ': '}{self.layout}",
            "Batch": f"{plural(self.batch_size, 'sequence')}, {self.micro_batch_size} at a time{recompute}",
            "Memory": f"{ranged('memory_gb', gigabytes)} GB of {self.gpu_memory_gb:.0f}: {parts}{host}",
            "Step": f"{step}, {count(self.tokens_per_second)} tokens/s, {self.utilisation:.0%} of "
            f"the peak FLOP/s; pipeline bubble {self.bubble:.0%}, communication {self.communication:.0%}",
            "Time": ranged("hours", lambda hours: duration(3600 * hours)),
            "Cost": ranged("dollars", dollars),
            "Energy": ranged("kwh", lambda kwh: energy(3.6e6 * kwh) if kwh < 999_000 else f"{kwh / 1e6:,.1f} GWh"),
            "Failures": f"{self.failures:,.2f} expected; the best time between saves is "
            + duration(self.checkpoint_seconds),
        }

        def wrapped(text: str, first: str) -> str:
            indent = " " * len(first)
            prose, *commands = text.split("\n")
            filled = textwrap.fill(prose, 110, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)
            return "\n".join([filled, *(indent + command for command in commands)])

        blocks = ["\n".join(wrapped(text, f"{name:<10}") for name, text in rows.items())]
        blocks += [self.command] if self.command else []
        blocks.append("\n".join(wrapped(note, "- ") for note in self.notes))
        blocks.append("\n".join(["Assumptions:", *(wrapped(text, "- ") for text in self.assumptions)]))
        return "\n\n".join(blocks)
