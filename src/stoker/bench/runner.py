"""Run a benchmark, so that a peer's failure costs only that peer's result."""

import gc
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from stoker import hardware
from stoker.bench.generation import FORMS, PACKED_LOADS, Generation, Load
from stoker.bench.kernel_cases import GROUPS, Case
from stoker.bench.measure import Result, measure, measure_roofline
from stoker.bench.peers import COMPILE, EVERYWHERE, LIGER, STOKER, TRANSFORMERS, choose, not_installed
from stoker.bench.report import Report, Untimed
from stoker.bench.workloads import WORKLOADS, Workload
from stoker.config import Table, merge
from stoker.errors import StokerError
from stoker.kernels import backend
from stoker.messages import log

Run = Callable[[], Result | Untimed]
GENERATE, QUANTIZED = "generate", "quantized"

_WHY_ABSENT = {
    COMPILE: "it calls the kernels of the other peers",
    TRANSFORMERS: "it calls the kernels of the other peers",
    LIGER: "it has no such op",
}


def bench(
    name: str,
    overrides: Table,
    peers: Sequence[str] | None = None,
    seconds: float = 10.0,
    needs_roofline: bool = False,
    model: str | None = None,
) -> Report:
    """`name` is a preset's step, a group of kernels, or "generate" or "quantized" with a `model`.

    By default all peers run.
    """
    try:
        return _bench(name, overrides, peers, seconds, needs_roofline, model)
    except torch.OutOfMemoryError:
        raise StokerError(
            f"The GPU has too little free memory for the benchmark '{name}'. Its sizes suit an idle card of 80 GB."
        ) from None


def _bench(
    name: str, overrides: Table, peers: Sequence[str] | None, seconds: float, needs_roofline: bool, model: str | None
) -> Report:
    if name == QUANTIZED:
        return _quantized(model or "llama-8b", overrides, choose(peers, list(FORMS)), seconds, needs_roofline)
    if name == GENERATE:
        chosen = choose(peers, [TRANSFORMERS])
        generation = Generation(model or "llama-1b", overrides, seconds)
        _require_roofline(needs_roofline, generation.device)
        return _generation(generation, chosen)
    if model is not None:
        raise StokerError(f"--model goes with the benchmarks '{GENERATE}' and '{QUANTIZED}'.")
    if name in GROUPS:
        if overrides:
            raise StokerError("--set changes a training workload. The kernels' sizes are fixed.")
        return _kernels(name, peers)
    if name not in WORKLOADS:
        known = ", ".join([*WORKLOADS, *GROUPS, GENERATE, QUANTIZED])
        raise StokerError(f"There is no benchmark '{name}'. Choose from: {known}.")
    chosen = choose(peers, EVERYWHERE)
    workload = Workload(name, overrides, seconds)
    _require_roofline(needs_roofline, workload.device)
    return _steps(workload, chosen)


def _require_roofline(needed: bool, device: torch.device) -> None:
    if needed and device.type != "cuda":
        raise StokerError("A roofline is measured only on a CUDA GPU. Leave out --chart.")


def _generation(generation: Generation, peers: list[str]) -> Report:
    from stoker.bench.latency import measure_latency  # no other benchmark needs the server's packages

    def peer(load: Load) -> Result | Untimed:
        reason = generation.obstacle()
        return Untimed(str(load), generation.peer, reason) if reason else generation.transformers(load)

    report = Report(hardware.describe(generation.device))
    with hardware.current(generation.device):
        for load in generation.loads:
            _record(report, str(load), STOKER, partial(generation.stoker, load))
        requests, concurrency = (256, 32) if generation.on_gpu else (16, 4)
        latency = measure_latency(generation.engine, requests, concurrency)
        report.serving = {"ready_seconds": generation.ready_seconds} | latency
        del generation.engine  # its cache would crowd the peer
        if generation.on_gpu:
            _free_memory()
            report.roofline = measure_roofline()
        if peers:
            for load in generation.loads:
                _record(report, str(load), generation.peer, partial(peer, load))
    _group_by_case(report)
    return report


def _quantized(preset: str, overrides: Table, forms: list[str], seconds: float, needs_roofline: bool) -> Report:
    """The peers are the same model in each packed form. The memory is that of the weights."""
    if preset not in WORKLOADS:
        raise StokerError(
            f"This benchmark packs a preset's random weights: {', '.join(WORKLOADS)}. "
            f"To time a model of your own, quantised or not, use: stoker bench {GENERATE} --model MODEL"
        )
    device = hardware.pick_device(str(overrides.get("device", "auto")))
    _require_roofline(needs_roofline, device)
    report = Report(hardware.describe(device))
    overrides = merge({"engine": {"max_sequences": max(load.requests for load in PACKED_LOADS)}}, overrides)

    def run(form: str | None) -> None:
        generation = Generation(preset, overrides, seconds, form)
        eight_bit = form is not None and FORMS[form].activations  # int8 multiplies at FP8's rate
        for load in generation.fitted(PACKED_LOADS):
            result = generation.stoker(load, form or STOKER)
            log.info("%s, %s: %.3f ms", load, result.by, result.milliseconds)
            report.results.append(replace(result, memory_gib=generation.weight_bytes / 2**30, fp8=eight_bit))

    with hardware.current(device):
        report.roofline = measure_roofline(hardware.has_fp8(device)) if device.type == "cuda" else None
        for form in (None, *forms):
            _free_memory()
            if form == "fp8" and report.roofline and not hardware.has_fp8(device):
                report.untimed.append(Untimed(preset, form, "this card has no FP8 arithmetic"))
            else:
                run(form)
    _group_by_case(report)
    return report


def _steps(workload: Workload, peers: list[str]) -> Report:
    def run(peer: str) -> Result | Untimed:
        reason = workload.obstacle(peer)
        return Untimed(workload.name, workload.label(peer), reason) if reason else workload.peer(peer)

    report = Report(hardware.describe(workload.device))
    with hardware.current(workload.device):
        _record(report, workload.name, STOKER, workload.stoker)
        if workload.device.type == "cuda":  # before the peers, since a fault in one can leave the GPU unusable
            _free_memory()
            report.roofline = measure_roofline(workload.fp8)
        for peer in peers:
            _record(report, workload.name, workload.label(peer), partial(run, peer))
    return report


def _kernels(name: str, asked: Sequence[str] | None) -> Report:
    def run(case: Case, by: str) -> Result | Untimed:
        if by not in case.runs:
            return Untimed(case.name, by, _WHY_ABSENT[by])
        reason = not_installed(by)
        if reason:
            return Untimed(case.name, by, reason)
        if by == COMPILE:
            torch.compiler.reset()  # the cases share code, and past a few variants of it compilation silently stops
        time, memory, waits = measure(case.runs[by])
        return Result(case.name, by, time, case.flops, case.bytes, memory, waits_for_gpu=waits)

    group = GROUPS[name]
    peers = choose(asked, (*group.libraries, *group.common))
    device = hardware.pick_device("cuda")
    backend.require_triton(device)
    hardware.pick_dtype("bf16", device)
    with device:
        cases = list(group.cases())
    report = Report(hardware.describe(device), measure_roofline())
    for case in cases:
        for by in (STOKER, *peers):
            if by in case.runs or by in group.common:
                _record(report, case.name, by, partial(run, case, by))
    return report


def _group_by_case(report: Report) -> None:
    """Puts the results of each case together, in the order in which the cases first ran."""
    cases = [result.case for result in report.results]
    report.results.sort(key=lambda result: cases.index(result.case))


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _record(report: Report, case: str, by: str, run: Run) -> None:
    """Adds to the report what `run` measured, or why it could not."""
    try:
        _free_memory()
        outcome = run()
    except Exception as error:
        # Stoker's own failure is an error, unless an earlier failure of a peer may have caused it.
        if by == STOKER and not any(entry.failed for entry in report.untimed):
            raise
        outcome = Untimed(case, by, _failure(error), failed=True)
        log.warning("%s, %s: %s.", case, by, outcome.reason)
    if isinstance(outcome, Untimed):
        report.untimed.append(outcome)
    else:
        log.info("%s, %s: %.3f ms", case, by, outcome.milliseconds)
        report.results.append(outcome)


def _failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "it ran out of memory"
    return f"it failed with {type(error).__name__}: {textwrap.shorten(str(error), 300, placeholder=' …').rstrip('.')}"
