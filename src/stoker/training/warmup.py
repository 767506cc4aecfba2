"""Steps that are no part of the run: they compile the kernels, fit the micro-batch to memory, and time or profile."""

import gc
import math
import re
import statistics
import time
import warnings
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from stoker import hardware
from stoker.errors import StokerError
from stoker.messages import log
from stoker.training.cuda_graph import CudaGraph, is_on_one_gpu
from stoker.training.trainer import Trainer

_PROFILED_STEPS = 3
# By the name of a GPU kernel or a CPU operator. The first match wins.
_PARTS = {
    "experts": r"^_(grouped_\w+|route|count_choices|assign_positions|permute|unpermute)_kernel",
    "attention": r"attention|sdpa|flash|fmha|cudnn",
    "matmul + activation": r"^_(up_activation|down_backward)_kernel",
    "head + exponential": r"^_exp_matmul_kernel",
    "matmul": r"nvjet|gemm|cutlass|cublas|matmul_kernel|aten::(add|badd|b)?b?mm",
    "loss": r"cross_entropy|log_softmax|nll_loss|_target_logits|_finish_rows|_scale_rows|_candidate_rows|_distillation",
    "casts to FP8": r"^_cast_kernel",
    "residual + dropout + norm": r"add_norm|layer_norm|rms_norm",
    "activation": r"activation_kernel|gelu|silu",
    "rotary positions": r"^_rotate",
    "embedding": r"embedding|_block_sums|index_select|RadixSort",
    "sums over rows": r"^_sum_rows",
    "clip + update": r"adamw|muon|neuron|_sum_squares|_clip_scale|multi_tensor|foreach",
}


def warm_up(trainer: Trainer, timed_seconds: float = 0.0) -> float:
    """Compile and record each phase of the step, time them for about `timed_seconds` in all, and reset the trainer.

    If memory runs out, the micro-batch shrinks. What was done for this trainer before is not done again. Returns the
    seconds of a step in the first phase, or 0 if it was not timed, and leaves all in `trainer.step_seconds`.
    """
    if trainer.step_seconds is None:
        while not _fits(trainer):
            _shrink_micro_batch(trainer)
        trainer.step_seconds = []
    if timed_seconds and not trainer.step_seconds:
        each = timed_seconds / len(trainer.phases)
        trainer.step_seconds = [_time_phase(trainer, phase, each) for phase in trainer.phases]
    if trainer.state.step:
        trainer.reset()
    return trainer.step_seconds[0] if trainer.step_seconds else 0.0


def _time_phase(trainer: Trainer, phase: int, seconds: float) -> float:
    trainer.phases.enter(phase)
    timings = [time_steps(trainer, 1)]
    spent = timings[0]
    while spent < seconds:
        steps = max(1, int(seconds / 4 / timings[-1]))
        timings.append(time_steps(trainer, steps))
        spent += steps * timings[-1]
    return statistics.median(timings[len(timings) // 2 :])  # the first steps still grow the heap


def time_steps(trainer: Trainer, steps: int) -> float:
    """Return the mean seconds of some steps, on the slowest rank. They change the weights, so reset afterwards."""
    start = time.perf_counter()
    for _ in range(steps):
        # The updates are real, because matmuls of a new model's zeros run faster.
        trainer.next_step(0.1, trainer.settings.train.batch_size)
    hardware.synchronize(trainer.device)
    return max(trainer.dist.gather([time.perf_counter() - start]))[0] / steps


def _fits(trainer: Trainer) -> bool:
    """Take a first step in each phase, and score a micro-batch beside it. Return whether memory sufficed."""
    device = trainer.device
    rows = [torch.from_numpy(array) for array in trainer.sampler.rows(0, trainer.micro_batch_size)]

    def score() -> None:
        with trainer.evaluating(), torch.no_grad():
            trainer.model.loss_sum(rows[0].to(device), rows[1].to(device))

    try:
        if is_on_one_gpu(trainer.settings, device):
            from stoker.kernels.gpu.common import compiling_ahead

            # The step's lr_scale, step and skip_above_norm.
            scalars = [torch.tensor(value, dtype=torch.float32) for value in (0, 1, math.inf)]
            with compiling_ahead():
                for phase in trainer.phases:
                    trainer.phases.enter(phase)
                    inputs = [*scalars, *trainer.step_inputs(0, trainer.micro_batch_size)]
                    trainer.train_step(*(tensor.contiguous().to(device) for tensor in inputs))
                score()
            trainer.reset()  # the kernels did not run, which left garbage in the optimizer
        if trainer.graph:
            _record_phases(trainer, trainer.graph)
        for phase in trainer.phases:
            trainer.phases.enter(phase)
            time_steps(trainer, 1)
        score()
    except torch.OutOfMemoryError:
        if trainer.micro_batch_size == 1 or trainer.settings.parallel.distributed:  # other ranks are mid-step
            raise
        return False
    return True


def _record_phases(trainer: Trainer, graph: CudaGraph) -> None:
    calls = []
    for form in trainer.phases.all_forms():
        trainer.phases.take_form(form)
        batch = trainer.step_inputs(0, trainer.settings.train.batch_size)
        calls.append(trainer.step_call(batch, lr_scale=0.0, step=1))
    graph.record(calls)


def _shrink_micro_batch(trainer: Trainer) -> None:
    batch_size = trainer.settings.train.batch_size
    count = math.ceil(batch_size / trainer.micro_batch_size)
    count += max(1, count // 2)
    trainer.micro_batch_size = min(trainer.micro_batch_size - 1, math.ceil(batch_size / count))
    log.warning("Out of memory. Trying %d sequences at a time; the batch stays the same.", trainer.micro_batch_size)
    trainer.model.zero_grad()  # of the pass that failed
    if trainer.graph:
        trainer.graph.release()
    gc.collect()
    torch.cuda.empty_cache()


def profile_step(trainer: Trainer) -> dict[str, float]:
    """Log and return the milliseconds of one step by part, largest first. The trainer is reset."""
    if trainer.device.type == "mps":
        raise StokerError("PyTorch's profiler cannot time an Apple GPU. Leave out --profile.")
    on_gpu = trainer.device.type == "cuda"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recording:
            time_steps(trainer, _PROFILED_STEPS)
        events = recording.key_averages()
    trainer.reset()

    microseconds: Counter[str] = Counter()
    for event in events:
        part = next((part for part, pattern in _PARTS.items() if re.search(pattern, event.key)), "other")
        if not on_gpu and part not in ("attention", "matmul", "loss"):
            part = "other"  # the references make the other parts out of the same few operators
        microseconds[part] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    milliseconds = {part: total / _PROFILED_STEPS / 1000 for part, total in microseconds.most_common() if total}
    whole = sum(milliseconds.values())
    rows = [*milliseconds.items(), ("one step", whole)]
    log.info("Profile:\n%s", "\n".join(f"  {part:<28}{time:>9.2f} ms {time / whole:>5.0%}" for part, time in rows))
    return milliseconds
