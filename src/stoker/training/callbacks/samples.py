"""Text that the model writes during its run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker import kernels
from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.run_folder import RunFolder
from stoker.messages import log
from stoker.model import Transformer
from stoker.parallel.assembly import Assembly
from stoker.report.history import History
from stoker.report.outcome import decline
from stoker.tokenizer import Tokenizer
from stoker.training.callbacks.builtin import EventLogger, spread
from stoker.training.callbacks.checkpoint import read_state
from stoker.training.trainer import Callback, Trainer

_TEMPERATURE = 0.8
_LENGTH_MULTIPLE = 32  # a GPU's libraries plan anew for each shape


@torch.no_grad()
def _next_logits(model: Transformer | Assembly, ids: Sequence[int]) -> Tensor:
    """Without a cache, which a split model does not have, and which so few tokens hardly need."""
    with kernels.use("reference"):  # nor would they repay compiling
        if isinstance(model, Assembly):
            return model.next_logits(ids)
        padding = min(-len(ids) % _LENGTH_MULTIPLE, model.spec.context - len(ids)) * (model.device.type != "cpu")
        hidden = model(torch.tensor([[*ids, *[0] * padding]], device=model.device))
        return model.logits(hidden[:, len(ids) - 1 : len(ids)])[0, 0]


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.strip().split("\n"))


class Samples(Callback):
    """All ranks write the same sample together. It answers `prompt`, if there is one."""

    def __init__(
        self, tokenizer: Tokenizer, times: int, steps: int, logger: EventLogger, prompt: Sequence[int] = ()
    ) -> None:
        self._tokenizer, self._logger, self._prompt = tokenizer, logger, prompt
        self._at = spread(min(times, steps), steps)

    def should_sync(self, step: int) -> bool:
        return step in self._at

    def on_sync(self, trainer: Trainer) -> None:
        step = trainer.state.step
        if self.should_sync(step):
            text = self._write(trainer)
            self._logger.event("sample", step=step, text=text)
            self._logger.tracker.text(step, "sample", text)
            log.info("step %d: sample\n%s", step, _quoted(text))

    def after_the_run(self, trainer: Trainer, run: RunFolder) -> None:
        """If the run has passed its best, say so, and show what the model that it keeps writes.

        The trainer is left with that model's weights. No save may be in flight.
        """
        found = trainer.ranks.broadcast_object(self._best_to_show(run) if trainer.ranks.is_main else None)
        if not found:
            return
        final, (path, state) = trainer.state, found
        weights, moments = open_checkpoint(Path(path))
        trainer.restore(weights.trusted(), moments.trusted(), read_state(state))  # `sound` has just verified them
        with trainer.evaluating():
            text = self._write(trainer)
        self._logger.event("best_sample", step=trainer.state.step, text=text)
        log.info("step %d, the best: sample\n%s", trainer.state.step, _quoted(text))
        trainer.state = final

    def _best_to_show(self, run: RunFolder) -> tuple[str, dict[str, Any]] | None:
        history = History(run.path, run.path.name)
        if not (found := decline(history)):
            return None
        log.warning("%s", found.describe())
        best = run.checkpoint(found.best.step)
        if self._at and not history.best_sample and best.exists() and run.sound(found.best.step) == best:
            return str(best), run.checkpoints()[best]
        return None

    def _write(self, trainer: Trainer) -> str:
        tokenizer, step, context = self._tokenizer, trainer.state.step, trainer.settings.model.context
        opening = self._prompt or tokenizer.opening()
        written, generator = list[int](), torch.Generator().manual_seed(step)
        for _ in range(160 if tokenizer.kind == "char" else 64):
            logits = _next_logits(trainer.model, [*opening, *written][-context:])
            logits = logits[: tokenizer.vocab_size].cpu().double()  # a preset's vocabulary may be larger
            trainer.require_finite(logits.sum().item(), step)
            token = int(torch.multinomial((logits / _TEMPERATURE).softmax(0), 1, generator=generator))
            if token in tokenizer.stop_ids:
                break
            written.append(token)
        return tokenizer.decode([*self._prompt, *written])
