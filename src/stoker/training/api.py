"""`stoker.train`: it resolves a request into a run, trains that here or on several ranks, and returns the result."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from stoker import config as layers
from stoker import hardware
from stoker.checkpoint.run_folder import RunFolder, read_log_backwards
from stoker.corpus import Source, Sources, Workers, as_paths, local_path
from stoker.corpus.tasks import stop_spare_workers
from stoker.data.inputs import listed, one_source, with_weight
from stoker.data.settings import data_flags, field_flags
from stoker.errors import StokerError
from stoker.interop import Model
from stoker.kernels.backend import triton_obstacle
from stoker.messages import log
from stoker.model import parameter_count, trained_count
from stoker.outputs import is_report
from stoker.parallel import ParallelSettings
from stoker.parallel.context import join_ranks, world_size
from stoker.parallel.heartbeat import RankFailure
from stoker.records import Roles
from stoker.report import update_report
from stoker.training.budget import Budget, Epochs
from stoker.training.callback import check_callbacks
from stoker.training.checkpointer import require_disk
from stoker.training.data_source import SourcePaths
from stoker.training.methods.forgetting import DOMAIN
from stoker.training.plan import Plan
from stoker.training.pretrained import InMemoryModels
from stoker.training.resolve import ResolvedRun, RunRequest, function_name, resolve_run
from stoker.training.settings import RunSettings, section, stack
from stoker.training.worker import Job


@dataclass(frozen=True)
class TrainResult:
    """What a run has achieved.

    The validation figures are those of the best checkpoint, which is the one that `load` opens.
    If nothing was held out they are None, and the best checkpoint is the last.
    """

    path: str
    parameters: int
    steps: int
    tokens: int
    train_seconds: float
    tokens_per_second: float
    val_loss: float | None
    val_bits_per_byte: float | None
    best_step: int
    val_reward: float | None = None  # the mean on the held-out prompts, if the run has a reward
    chats: bool = False  # it learnt from chats
    # With a base: on each text, the bits per byte `before` and `after`, and the losses and the tokens.
    changes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    trained_parameters: int = 0  # fewer than `parameters` with an adapter
    passes: float = 0.0  # over the run's own data
    teachers: int = 0  # of an ensemble. `tokens` and `train_seconds` count them, and `steps` and `passes` do not.
    best_teacher: int | None = None  # the one that `load` opens and `best_step` is of, if the student is no better

    def __fspath__(self) -> str:
        """A result can stand for its run folder: `stoker.load(stoker.train(...))`."""
        return self.path


def train(
    sources: Sources,
    out: Source,
    *,
    preset: str | None = None,
    recipe: str | None = None,
    base: Model | None = None,
    replay: Sources | None = None,
    replay_share: float | None = None,
    general: Sources | None = None,
    teacher: Model | None = None,
    reward: str | Callable[..., Any] | None = None,
    method: str | None = None,
    time: str | float | None = None,
    tokens: str | int | None = None,
    steps: int | str | None = None,
    epochs: float | None = None,
    val: Sources | None = None,
    task: Sources | None = None,
    seed: int | None = None,
    devices: int | None = None,
    tokenizer: str | None = None,
    vocab_size: int | str | None = None,
    new_tokens: int | str | None = None,
    chat_template: str | None = None,
    text_field: str | None = None,
    field: Roles | None = None,
    ignore_field: Sequence[str] | None = None,
    clean: str | None = None,
    language: str | None = None,
    repeats: int | None = None,
    quality: Sources | None = None,
    exclude: Sources | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    config: Source | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Sequence[Any] = (),
) -> TrainResult:
    """Train a model on `sources` in the run folder `out`, or continue the run that is there.

    The budget is one of `time`, `tokens`, `steps` and `epochs`, which counts passes over the data.
    Without `preset` or `base`, the `recipe` chooses the model: 'portable', or 'fast', which may not export.
    A larger budget extends a finished run. With `base`, which is any MODEL, the run starts from its weights.
    `replay` is then general text to mix in, and `general` is text on which to measure what it forgets.
    With `teacher`, another MODEL, it learns from that model's probabilities too.
    `base` and `teacher` may be models that `load` returned. The run then keeps a copy of their present weights.
    With `reward`, a function or 'FILE.py:NAME', the sources are prompts, and the base learns to earn more of it.
    `method` names the training method. By default the data and the settings choose it.
    Settings come from `preset`, then the TOML file `config`, then the other arguments, then
    `settings`, whose keys are as in `--set`: `{"optimizer.lr": 0.01}`. `time` is '5m' or seconds.
    The arguments from `tokenizer` to `cluster` are those of `prepare`. Of them, `field` and `ignore_field` also apply
    to the records of `replay`, `general` and `task`.
    Each of `callbacks` may have `on_step_end(record)`, where the record has `step`, `loss`, `lr` and `grad_norm`.
    `devices` starts that many ranks on this machine. Under torchrun, all ranks call this alike and get the result.
    """
    check_callbacks(callbacks)
    run = RunFolder(local_path(out))
    in_memory = InMemoryModels(run, base, teacher)
    if replay is not None:
        replay, weight = with_weight(one_source(replay, "--replay"))
        replay_share = weight if replay_share is None else replay_share
    if general is not None:
        general = one_source(general, "--general")
    paths = {
        "base.model": in_memory.base,
        "base.replay": replay,
        "base.general": general,
        "distill.teacher": in_memory.teacher,
    }
    flags = {
        "base.replay_share": replay_share,
        "tasks.files": [str(path) for path in as_paths(task)] or None,
        "reinforce.reward": None if reward is None else function_name(reward, "--reward"),
        "train.method": method,
        "train.recipe": recipe,
        "train.time": time,
        "train.tokens": tokens,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.seed": seed,
        "parallel.devices": devices,
    }
    given: dict[str, Any] = {key: os.fspath(path) for key, path in paths.items() if path is not None}
    given |= {key: value for key, value in flags.items() if value is not None}
    given |= data_flags(tokenizer, vocab_size, new_tokens, chat_template, text_field, clean, language, repeats)
    given |= field_flags(field, ignore_field)
    given |= settings or {}
    from_file = layers.read_toml(local_path(config)) if config else {}
    asked = _with_started_ranks(stack([from_file, layers.nest(given)]))
    if section(asked, "train").get("recipe") and (preset or section(asked, "base").get("model")):
        other = "--preset" if preset else "--from"
        raise StokerError(f"--recipe chooses the model, and so does {other}. Leave one of them out.")
    from_preset = layers.preset(preset) if preset else {}
    functions = {"reinforce.reward": reward} if callable(reward) else {}
    parallel = ParallelSettings.parse(section(stack([from_preset, asked]), "parallel"), "parallel.")

    with join_ranks(parallel.patience) as dist:
        if not dist.is_main:  # under torchrun, the main rank resolves the run for all
            if job := dist.broadcast_object():
                Job(**job).execute(dist, functions, callbacks)
            return TrainResult(**dist.broadcast_object())

        execute: Callable[[Job], None]
        if parallel.devices > dist.world_size:
            from stoker.training.local_ranks import LocalRanks  # one device need not import PyTorch's launcher

            ranks = LocalRanks([from_preset, asked], functions, callbacks)
            execute = partial(ranks.train, progress=partial(_saved_step, run), on_restart=partial(_log_restart, run))
        else:
            execute = partial(Job.execute, dist=dist, functions=functions, callbacks=callbacks)

        request = RunRequest(
            sources=SourcePaths(listed(sources), listed(val), listed(quality), listed(exclude)),
            out=run.path,
            preset=from_preset,
            asked=asked,
            workers=Workers(workers, cluster),
            local_ranks=dist.local_size if world_size() else None,
            functions=functions,
        )
        device = section(stack([from_preset, asked]), "train").get("device", "auto")
        starting = _start_gpu(device) if parallel.devices == 1 else None
        with in_memory.readable(), resolve_run(request) as resolved:
            if starting:
                wait([starting])
            stop_spare_workers()
            in_memory.save()
            if _is_finished(run, resolved):
                dist.broadcast_object(None)
                _complete_finished_run(run, resolved)
            else:
                job = _new_job(run, resolved)
                dist.broadcast_object(asdict(job))
                with _recording_the_end(run):
                    execute(job)
            return TrainResult(**dist.broadcast_object(asdict(_result(run, resolved))))


def _start_gpu(name: Any) -> Future[None] | None:
    """Start CUDA and Triton on a thread, while the run is resolved and its text is prepared.

    Errors are left for those who use the device, and who can say more about them.
    """
    try:
        device = hardware.pick_device(str(name))
    except StokerError:
        return None
    if device.type != "cuda" or triton_obstacle(device):
        return None
    import triton.runtime.cache  # on this thread, because two that import one package can deadlock

    def start() -> None:
        with hardware.current(device):
            torch.zeros(1, device=device)
            triton.runtime.driver.active.get_current_target()  # the first time, this compiles a module in C
            triton.runtime.cache.triton_key()  # a hash of all of Triton, which is part of each kernel's key

    thread = ThreadPoolExecutor(1)
    future = thread.submit(start)
    thread.shutdown(wait=False)
    return future


def _with_started_ranks(asked: layers.Table) -> layers.Table:
    """Under torchrun, `parallel.devices` is the number of ranks that it has started."""
    started = world_size()
    if not started:
        return asked
    wanted = section(asked, "parallel").get("devices") or started
    if wanted != started:
        raise StokerError(f"--devices is {wanted}, and torchrun started {started} ranks. Leave --devices out.")
    return stack([asked, {"parallel": {"devices": started}}])


def _is_finished(run: RunFolder, resolved: ResolvedRun) -> bool:
    if not resolved.steps:
        return False
    last = run.checkpoint(resolved.steps)
    # Verifying comes second, because it reads the whole checkpoint, and a job that continues does so itself.
    return run.latest() == last and run.latest_intact() == last


def _complete_finished_run(run: RunFolder, resolved: ResolvedRun) -> None:
    """Do what was left undone if the job was killed after its last save."""
    log.info("The run in %s is already finished.", run.path)
    if resolved.steps and _last_job_event(run) != "finish":
        settings = resolved.settings
        run.prune(settings.checkpoint.keep, [Plan.from_record(run.read()).plateau_end(settings.schedule)])
        run.event("finish", step=resolved.steps)
        _write_report(run)


def _new_job(run: RunFolder, resolved: ResolvedRun) -> Job:
    """Make the folder ready for a job, and return what its ranks need to know."""
    settings, record = resolved.settings, run.read()
    require_disk(settings, resolved.steps, run, written=len(run.folders()))
    _remove_report(run)
    if RunSettings.parse(record["settings"]) != settings:  # some may change as a run continues
        run.write(record | {"settings": settings.model_dump()})
    return Job(str(run.path), str(resolved.data.folder), settings.model_dump())


@contextmanager
def _recording_the_end(run: RunFolder) -> Iterator[None]:
    """However the job ends, the run's events say so, and its report is written."""
    try:
        yield
    except RankFailure as failure:
        _record_failure(run, str(failure))
        raise
    except KeyboardInterrupt:
        if _last_job_event(run) in ("teacher", "start"):  # a second Ctrl-C does not wait for the job to say so
            run.event("stop", step=run.status().step, reason="SIGINT")
        raise
    finally:
        _write_report(run)


def _saved_step(run: RunFolder) -> int:
    own = max((state["step"] for state in run.checkpoints().values()), default=0)
    return own + sum(map(_saved_step, run.teacher_runs()))


def _log_restart(run: RunFolder, cause: str) -> None:
    log.warning("%s Restarting from the last checkpoint.", cause)
    _record_failure(run, cause)


def _last_job_event(run: RunFolder) -> str | None:
    return run.last_event("teacher", "start", "finish", "stop", "failure").get("event")


def _record_failure(run: RunFolder, cause: str) -> None:
    """Add a failure to the run's events, unless the main rank lived to do so."""
    with suppress(OSError):  # a full disk may be the failure
        if _last_job_event(run) != "failure" and _has_trained(run):
            last_metrics = next(read_log_backwards(run.metrics), {})
            run.event("failure", step=last_metrics.get("step", 0), message=cause)


def _has_trained(run: RunFolder) -> bool:
    return any(each.metrics.exists() for each in (run, *run.teacher_runs()))


def _write_report(run: RunFolder) -> None:
    if _has_trained(run):
        update_report(run.path)


def _remove_report(run: RunFolder) -> None:
    """The old report tells how the last job ended, and this job may be killed before it writes its own."""
    page = run.path / "report.html"
    with suppress(OSError):
        with page.open("rb") as file:
            is_ours = is_report(file)
        if is_ours:
            page.unlink()


def _result(run: RunFolder, resolved: ResolvedRun) -> TrainResult:
    settings, states, latest, best = resolved.settings, run.checkpoints(), run.latest(), run.best()
    best_teacher = None
    for teacher in run.teacher_runs():
        if best in teacher.folders():
            states |= teacher.checkpoints()
            best_teacher = int(teacher.path.name)
    if settings.checkpoint.save and latest and best:
        last = states[latest]
        chosen = (states[best]["val"] or {}) | {"step": states[best]["step"]}
    else:  # a run that saves nothing has only its events to go by
        last = run.last_event("finish", "stop")
        chosen = last | run.last_event("reward") | run.last_event("validation")
    teachers = run.read().get("teachers", {})
    tokens = settings.tokens_by(last["step"]) + teachers.get("tokens", 0)
    train_seconds = last["train_seconds"] + teachers.get("train_seconds", 0)

    changed = {}
    if settings.base.model:
        from stoker.report.gains import changes
        from stoker.report.logs import Event, read_lines

        events, _ = read_lines(run.path / "events.jsonl", Event)
        changed = changes(events, chosen["step"])
    if DOMAIN in changed and changed[DOMAIN].after > changed[DOMAIN].before and "reward" not in chosen:
        log.warning("The base was better on the validation text. Train for longer, or with %s.", settings.lower_rates())
    if best and states[best]["val"]:
        best_ever = run.ranked_with_earlier_ends()[0]
        if best_ever != best:
            earlier_run = best_ever.parent.parent
            log.warning("The run did better in validation before it was extended. That model is %s.", earlier_run)

    passes = run.last_event("start", "plan").get("passes")
    return TrainResult(
        path=str(run.path),
        parameters=parameter_count(settings.model),
        steps=last["step"],
        tokens=tokens,
        train_seconds=train_seconds,
        tokens_per_second=tokens / train_seconds,
        val_loss=chosen.get("loss"),
        val_bits_per_byte=chosen.get("bits_per_byte"),
        best_step=chosen["step"],
        val_reward=chosen.get("reward"),
        chats=resolved.data.manifest.get("chats", False),
        changes={text: asdict(change) for text, change in changed.items()},
        trained_parameters=trained_count(settings.model),
        passes=passes or Epochs(resolved.data, settings).passes(Budget(last["step"], resolved.samples)),
        teachers=len(teachers.get("used", [])),
        best_teacher=best_teacher,
    )
