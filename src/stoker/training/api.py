"""`stoker train`: prepare, plan, train, and report."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from stoker import config as layers
from stoker.checkpoint import logs
from stoker.checkpoint.run_folder import RunFolder
from stoker.corpus import Source, Sources, Workers, as_paths, local_path
from stoker.data.inputs import listed, one_source, with_weight
from stoker.data.preparation import data_flags, field_flags
from stoker.errors import StokerError
from stoker.interop.models import reopening
from stoker.messages import log
from stoker.model import parameter_count, trained_count
from stoker.outputs import is_report
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext, join_ranks, world_size
from stoker.parallel.heartbeat import RankFailure
from stoker.records import Roles
from stoker.report import update_report
from stoker.report.gains import changes
from stoker.report.logs import Event, read_lines
from stoker.training.callbacks.checkpoint import require_disk
from stoker.training.callbacks.forgetting import DOMAIN
from stoker.training.data_source import SourcePaths
from stoker.training.epochs import Budget, Epochs
from stoker.training.methods.grpo.rewards import Function, name_of
from stoker.training.resolve import Request, ResolvedRun
from stoker.training.settings import RunSettings, section, stack
from stoker.training.worker import Job


@dataclass(frozen=True)
class TrainResult:
    """The validation figures are those of the best checkpoint, which is the one that `load` opens.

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

    def __fspath__(self) -> str:
        """A result can stand for its run folder: `stoker.load(stoker.train(...))`."""
        return self.path


def train(
    sources: Sources,
    out: Source,
    *,
    preset: str | None = None,
    base: Source | None = None,
    replay: Sources | None = None,
    replay_share: float | None = None,
    general: Sources | None = None,
    teacher: Source | None = None,
    reward: str | Function | None = None,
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
) -> TrainResult:
    """Train a model on `sources` in the run folder `out`, or continue the run that is there.

    The budget is one of `time`, `tokens`, `steps` and `epochs`, which counts passes over the data.
    A larger budget extends a finished run. With `base`, which is any MODEL, the run starts from its weights.
    `replay` is then general text to mix in, and `general` is text on which to measure what it forgets.
    With `teacher`, another MODEL, it learns from that model's probabilities too.
    With `reward`, a function or 'FILE.py:NAME', the sources are prompts, and the base learns to earn more of it.
    Settings come from `preset`, then the TOML file `config`, then the other arguments, then
    `settings`, whose keys are as in `--set`: `{"optimizer.lr": 0.01}`. `time` is '5m' or seconds.
    The arguments from `tokenizer` to `cluster` are those of `prepare`. Of them, `field` and `ignore_field` also apply
    to the records of `replay`, `general` and `task`.
    `devices` starts that many ranks on this machine. Under torchrun, all ranks call this alike and get the result.
    """
    replay, weight = (None, None) if replay is None else with_weight(one_source(replay, "--replay"))
    general = None if general is None else one_source(general, "--general")
    paths = {"base.model": base, "base.replay": replay, "base.general": general, "distill.teacher": teacher}
    flags = {
        **{key: os.fspath(path) for key, path in paths.items() if path is not None},
        "base.replay_share": weight if replay_share is None else replay_share,
        "tasks.files": [str(path) for path in as_paths(task)] or None,
        "reinforce.reward": None if reward is None else name_of(reward),
        "train.time": time,
        "train.tokens": tokens,
        "train.steps": steps,
        "train.epochs": epochs,
        "train.seed": seed,
        "parallel.devices": devices,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    given |= data_flags(tokenizer, vocab_size, new_tokens, chat_template, text_field, clean, language, repeats)
    given |= field_flags(field, ignore_field)
    from_file = layers.read_toml(local_path(config)) if config else {}
    asked = stack([from_file, layers.nest(given | dict(settings or {}))])
    run, function = RunFolder(local_path(out)), reward if callable(reward) else None
    texts = SourcePaths(*map(listed, (sources, val, quality, exclude)))
    named, started = layers.preset(preset) if preset else {}, world_size()
    if started:
        if (wanted := section(asked, "parallel").get("devices") or started) != started:
            raise StokerError(f"--devices is {wanted}, and torchrun started {started} ranks. Leave --devices out.")
        asked = stack([asked, {"parallel": {"devices": started}}])
    with join_ranks(ParallelSettings.parse(section(asked, "parallel"), "parallel.").patience) as ranks:
        if not ranks.is_main:
            if job := ranks.broadcast_object():
                Job(**job).execute(ranks, function)
            return TrainResult(**ranks.broadcast_object())
        neighbours = started and ranks.local_size
        request = Request(texts, run.path, named, asked, Workers(workers, cluster), neighbours, function)
        with run.claim(), reopening():
            plan = request.plan(run)
            _lead(plan, run, ranks, function)
            return TrainResult(**ranks.broadcast_object(asdict(_result(run, plan))))


def _lead(plan: ResolvedRun, run: RunFolder, ranks: DistContext, reward: Function | None) -> None:
    """The part of the process that holds the run's lock: the first rank, or the one that starts them all."""
    settings, parallel = plan.settings, plan.settings.parallel
    # Verifying reads the whole checkpoint, and the job does so itself if it continues.
    if plan.steps and run.latest() == (last := run.checkpoint(plan.steps)) and run.sound() == last:
        log.info("The run in %s is already finished.", run.path)
        ranks.broadcast_object(None)
        if _last_word(run) != "finish":  # a kill came after the last save
            run.prune(settings.checkpoint.keep, [settings.schedule.plateau_end(plan.steps)])
            run.event("finish", step=plan.steps)
            _report(run)
        return
    require_disk(settings, plan.steps, run, written=len(run.folders()))
    _remove_report(run)
    if RunSettings.parse((record := run.read())["settings"]) != settings:  # some may change as a run continues
        run.write(record | {"settings": settings.model_dump()})
    job = Job(str(run.path), str(plan.data.folder), settings.model_dump(), log.level)

    def restarting(cause: str) -> None:
        log.warning("%s Restarting from the last checkpoint.", cause)
        _note_failure(run, cause)

    def saved_step() -> int:
        return max((state["step"] for state in run.checkpoints().values()), default=0)

    try:
        if parallel.devices > ranks.world_size:
            from stoker.parallel.launch import launch

            launch(
                job.execute,
                parallel.devices,
                patience=parallel.patience,
                restarts=parallel.restarts,
                progress=saved_step,
                on_restart=restarting,
            )
        else:
            ranks.broadcast_object(asdict(job))
            job.execute(ranks, reward)
    except RankFailure as failure:
        _note_failure(run, str(failure))
        raise
    except KeyboardInterrupt:
        if _last_word(run) == "start":  # a second Ctrl-C does not wait for the job to say so
            run.event("stop", step=run.status().step, reason="SIGINT")
        raise
    finally:
        _report(run)


def _last_word(run: RunFolder) -> str | None:
    return run.last_event("start", "finish", "stop", "failure").get("event")


def _note_failure(run: RunFolder, cause: str) -> None:
    """The first rank has done so, unless it is the one that died."""
    with suppress(OSError):  # a full disk may be the failure
        if _last_word(run) != "failure" and run.metrics.exists():
            run.event("failure", step=next(logs.newest_first(run.metrics), {}).get("step", 0), message=cause)


def _report(run: RunFolder) -> None:
    if run.metrics.exists():
        update_report(run.path)


def _remove_report(run: RunFolder) -> None:
    """It tells how the last job ended, which no longer holds, and this job may be killed before it writes its own."""
    page = run.path / "report.html"
    with suppress(OSError):
        with page.open("rb") as file:
            is_ours = is_report(file)
        if is_ours:
            page.unlink()


def _result(run: RunFolder, plan: ResolvedRun) -> TrainResult:
    """A run that saves nothing has only its events to go by."""
    settings, states, latest, best = plan.settings, run.checkpoints(), run.latest(), run.best()
    if settings.checkpoint.save and latest and best:
        last, chosen = states[latest], (states[best]["val"] or {}) | {"step": states[best]["step"]}
    else:
        last = chosen = run.last_event("finish") | run.last_event("reward") | run.last_event("validation")
    tokens = settings.tokens_by(last["step"])
    changed = changes(read_lines(run.path / "events.jsonl", Event)[0], chosen["step"]) if settings.base.model else {}
    if (own := changed.get(DOMAIN)) and own.after > own.before and "reward" not in chosen:
        log.warning("The base was better on the validation text. Train for longer, or with %s.", settings.lower_rates())
    if best and (better := run.ranked_with_earlier_ends()[0]) != best and states[best]["val"]:
        log.warning("The run did better in validation before it was extended. That model is %s.", better.parent.parent)
    passes = run.last_event("start").get("passes")
    return TrainResult(
        path=str(run.path),
        parameters=parameter_count(settings.model),
        steps=last["step"],
        tokens=tokens,
        train_seconds=last["train_seconds"],
        tokens_per_second=tokens / last["train_seconds"],
        val_loss=chosen.get("loss"),
        val_bits_per_byte=chosen.get("bits_per_byte"),
        best_step=chosen["step"],
        val_reward=chosen.get("reward"),
        chats=plan.data.manifest.get("chats", False),
        changes={text: asdict(change) for text, change in changed.items()},
        trained_parameters=trained_count(settings.model),
        passes=passes or Epochs(plan.data, settings).passes(Budget(last["step"], plan.samples)),
    )
