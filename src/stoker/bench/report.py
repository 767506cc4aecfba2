"""Run a benchmark, and show its results."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from stoker import hardware
from stoker.bench.kernel_cases import GROUPS
from stoker.bench.measure import Result, Roofline, measure_roofline, milliseconds
from stoker.bench.workloads import WORKLOADS, Workload
from stoker.config import Table
from stoker.errors import StokerError
from stoker.interop import export_obstacle
from stoker.kernels import backend
from stoker.messages import count, log


@dataclass(frozen=True)
class Report:
    device: str
    roofline: Roofline | None  # only on a CUDA GPU
    results: list[Result]

    def as_json(self) -> dict[str, Any]:
        shares = [{"roofline_share": self.roofline and self.roofline.share(result)} for result in self.results]
        return asdict(self) | {"results": [asdict(r) | share for r, share in zip(self.results, shares, strict=True)]}

    def as_table(self) -> str:
        lines, ours = [self.device], {r.case: r.milliseconds for r in self.results if r.by == "stoker"}
        if self.roofline:
            lines[0] += f": matmul {self.roofline.flops / 1e12:.0f} TFLOP/s, copy {self.roofline.bytes / 1e12:.2f} TB/s"
        for result in self.results:
            cells = [f"{result.case if result.by == 'stoker' else '':<42}{result.by:<30}{result.milliseconds:9.3f} ms"]
            if self.roofline:
                cells.append(f"{self.roofline.share(result):4.0%} of roofline")
            if result.tokens_per_second:
                cells.append(f"{count(result.tokens_per_second)} tokens/s")
            if result.memory_gib:
                cells.append(f"{result.memory_gib:.1f} GiB")
            if result.by != "stoker":
                cells.append(f"{result.milliseconds / ours[result.case]:.2f} × Stoker's time")
            lines.append("  ".join(cells))
        return "\n".join(lines)


def bench(name: str, overrides: Table, peers: bool = True, seconds: float = 10.0) -> Report:
    """`name` is a preset's workload, which `overrides` may change, or a group of kernels."""
    if name not in (*WORKLOADS, *GROUPS):
        raise StokerError(f"There is no benchmark '{name}'. Choose from: {', '.join([*WORKLOADS, *GROUPS])}.")
    if name in GROUPS:
        if overrides:
            raise StokerError("--set changes a training workload. The kernels' sizes are fixed.")
        device = hardware.pick_device("cuda")
        backend.require_triton(device)
        hardware.pick_dtype("bf16", device)
        results = list(_kernels(name, device, peers))
    else:
        if peers and not find_spec("transformers"):
            raise StokerError("The peers need transformers: pip install transformers, or pass --no-peers.")
        workload = Workload(name, overrides, seconds)
        if peers and (obstacle := export_obstacle(workload.settings.model)):
            raise StokerError(f"transformers has no such model: {obstacle}. Pass --no-peers.")
        device = workload.device
        runs: list[Callable[[], Result]] = [workload.stoker]
        if peers:
            runs.append(partial(workload.transformers, compiled=device.type == "cuda"))
        with hardware.current(device):
            results = [_alone(run, device) for run in runs]
    with hardware.current(device):
        return Report(hardware.describe(device), measure_roofline() if device.type == "cuda" else None, results)


def _alone(run: Callable[[], Result], device: torch.device) -> Result:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    result = run()
    log.info("%s, %s: %.1f ms", result.case, result.by, result.milliseconds)
    return result


def _kernels(group: str, device: torch.device, peers: bool) -> Iterator[Result]:
    with device:
        cases = list(GROUPS[group]())
    for case in cases:
        log.info("Timing %s.", case.name)
        for by, work in case.ways.items():
            if peers or by == "stoker":
                yield Result(case.name, by, milliseconds(work), case.flops, case.bytes)
