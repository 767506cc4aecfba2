"""A benchmark's results, as a table or as JSON."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from stoker.bench.measure import Result, Roofline
from stoker.bench.peers import STOKER
from stoker.messages import count, plural

_SERVING = """\
The engine was ready in {ready_seconds:.1f} s. Through HTTP, {requests} requests of mixed lengths from \
{concurrency} clients: {output_tokens_per_second:,.0f} tokens/s.
To the first token: median {first_token_median_ms:.1f} ms, 99th percentile {first_token_p99_ms:.1f} ms.
Between tokens: median {between_tokens_median_ms:.1f} ms, 99th percentile {between_tokens_p99_ms:.1f} ms."""


@dataclass(frozen=True)
class Untimed:
    case: str
    by: str
    reason: str
    failed: bool = False  # it was tried


@dataclass
class Report:
    device: str
    roofline: Roofline | None = None  # only on a CUDA GPU
    results: list[Result] = field(default_factory=list)
    untimed: list[Untimed] = field(default_factory=list)
    serving: dict[str, Any] | None = None  # what `measure_latency` found, and `ready_seconds`

    @property
    def title(self) -> str:
        return f"{self.device}: {self.roofline}" if self.roofline else self.device

    def as_json(self) -> dict[str, Any]:
        shares = [{"roofline_share": self.roofline and self.roofline.share(result)} for result in self.results]
        return asdict(self) | {"results": [asdict(r) | share for r, share in zip(self.results, shares, strict=True)]}

    def as_table(self) -> str:
        return "\n".join([self.title, *map(self._row, self.results), *self._notes()])

    def _row(self, result: Result) -> str:
        ours = next((r for r in self.results if (r.case, r.by) == (result.case, STOKER)), None)
        case = result.case if ours in (result, None) else ""
        cells = [f"{case:<42}{result.by + ' *' * result.waits_for_gpu:<30}{result.milliseconds:9.3f} ms"]
        if self.roofline:
            cells.append(f"{self.roofline.share(result):4.0%} of {'FP8 ' * result.fp8}roofline")
        if result.tokens_per_second:
            cells.append(f"{count(result.tokens_per_second)} tokens/s")
        if (memory := result.memory_gib) is not None:
            cells.append(f"{memory:.1f} GiB" if result.tokens_per_second else f"{memory * 1024:6,.0f} MiB")
        if ours and result is not ours:
            cells.append(f"{result.milliseconds / ours.milliseconds:.2f} × Stoker's time")
        return "  ".join(cells)

    def _notes(self) -> list[str]:
        notes = [_SERVING.format(**self.serving)] if self.serving else []
        if any(result.waits_for_gpu for result in self.results):
            notes.append("* It waits for the GPU, so no CUDA graph can hold it. The time is the sum of its kernels'.")
        groups: dict[tuple[str, str], list[str]] = {}
        for entry in self.untimed:
            groups.setdefault((entry.by, entry.reason), []).append(entry.case)
        for (by, reason), cases in groups.items():
            where = "; ".join(cases) if len(cases) <= 3 else plural(len(cases), "case")
            notes.append(textwrap.fill(f"No result for {by} ({where}): {reason}.", 120, subsequent_indent="  "))
        return ["", *notes] if notes else []
