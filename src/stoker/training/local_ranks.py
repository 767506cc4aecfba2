"""Trains on the ranks that `--devices` starts, and connects them with the user's code in the calling process.

Plug-in files are run again by each rank. Parts that the calling program has registered, and functions that it has
given, reach the ranks by cloudpickle. Callback objects stay where they are, and get rank 0's step records.
"""

import pickle
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from stoker.config import Table
from stoker.errors import StokerError
from stoker.parallel import ParallelSettings
from stoker.parallel.context import DistContext
from stoker.parallel.launch import launch, send_to_launcher
from stoker.registry import REGISTRIES, load_plugins, plugin_files
from stoker.training.callback import StepRecord, own_hooks
from stoker.training.methods.base import Functions
from stoker.training.worker import Job

_REMEDY = "Define it in a module that can be imported, or train on one device."


class _PickledPart(NamedTuple):
    kind: str
    name: str
    pickled: bytes
    required: bool  # the run is known to use it


class LocalRanks:
    """Making one refuses what cannot reach the ranks, before the run writes anything."""

    def __init__(self, settings: Sequence[Table], functions: Functions, callbacks: Sequence[Any]) -> None:
        for callback in callbacks:
            if hooks := [hook for hook in own_hooks(callback) if hook != "on_step_end"]:
                raise StokerError(
                    f"The callback {type(callback).__name__} has {hooks[0]}, which needs the trainer, and with several "
                    'devices that is in other processes. Register its class with @stoker.register("callback", NAME), '
                    "so that the ranks make their own. An object in `callbacks` may have only on_step_end."
                )
        self._callbacks = callbacks
        self._functions = {key: _pickle(function, f"The function for {key}") for key, function in functions.items()}
        self._parts = _pickle_parts(set(re.findall(r"\w+", str(settings))))
        self._last_step = 0
        self._restarted = False

    def train(self, job: Job, progress: Callable[[], int], on_restart: Callable[[str], None]) -> None:
        """Run the job on its ranks. `progress` and `on_restart` are those of `launch`."""
        parallel = ParallelSettings.parse(job.settings["parallel"])

        def restarting(cause: str) -> None:
            self._restarted = True
            on_restart(cause)

        launch(
            partial(_train_on_rank, job, plugin_files(), self._parts, self._functions, bool(self._callbacks)),
            parallel.devices,
            patience=parallel.patience,
            restarts=parallel.restarts,
            progress=progress,
            on_restart=restarting,
            on_message=self._deliver,
        )

    def _deliver(self, fields: dict[str, Any]) -> None:
        record = StepRecord(**fields)
        if self._restarted and record.step <= self._last_step:  # the steps since the checkpoint are taken again
            return
        self._last_step, self._restarted = record.step, False
        for callback in self._callbacks:
            callback.on_step_end(record)


class _RecordSender:
    """Rank 0's callback, in place of the caller's objects."""

    def on_step_end(self, record: StepRecord) -> None:
        send_to_launcher(asdict(record))


def _train_on_rank(
    job: Job,
    files: list[str],
    parts: list[_PickledPart],
    functions: dict[str, bytes],
    send_records: bool,
    dist: DistContext,
) -> None:
    load_plugins(files)
    for part in parts:
        try:
            REGISTRIES[part.kind].add(part.name, _unpickle(part.pickled, f"The {part.kind} '{part.name}'"))
        except StokerError:
            if part.required:
                raise
    loaded = {key: _unpickle(pickled, f"The function for {key}") for key, pickled in functions.items()}
    job.execute(dist, loaded, [_RecordSender()] if send_records else [])


def _pickle_parts(words_in_settings: set[str]) -> list[_PickledPart]:
    """The users' parts that no plug-in file holds. One that the run does not name need not survive pickling."""
    parts = []
    for kind, registry in REGISTRIES.items():
        for name, part in registry.plugins().items():
            if getattr(_module_of(part), "__file__", None) in plugin_files():
                continue
            required = kind == "callback" or name in words_in_settings  # registering a callback turns it on
            try:
                parts.append(_PickledPart(kind, name, _pickle(part, f"The {kind} '{name}'"), required))
            except StokerError:
                if required:
                    raise
    return parts


def _pickle(value: Any, what: str) -> bytes:
    """By name if a rank can import its module, and otherwise with its code, as for a script or a notebook."""
    module = _module_of(value)
    spec = getattr(module, "__spec__", None)
    # A module that calls `train` while it is being imported would do so again in each rank.
    by_value = spec and (getattr(spec, "_initializing", False) or not _importable(spec.name))
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise StokerError(f"{what} cannot be sent to the ranks: {error}. {_REMEDY}") from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _unpickle(pickled: bytes, what: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise StokerError(f"{what} cannot be loaded by the ranks: {error}. {_REMEDY}") from None


def _module_of(value: Any) -> Any:
    return sys.modules.get(getattr(value, "__module__", ""))


def _importable(module: str) -> bool:
    """Whether a new process would find the module, which one that was loaded from a path may not be."""
    package = module.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
