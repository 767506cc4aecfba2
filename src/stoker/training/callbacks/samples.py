"""Text that the model writes during its run."""

import torch

from stoker import kernels
from stoker.messages import log
from stoker.registry import register
from stoker.training.callback import Callback, RunContext, affordable_times
from stoker.training.checkpointer import Checkpoint
from stoker.training.trainer import Trainer

_TEMPERATURE = 0.8
_MOST_SAMPLES = 4
_SAMPLE_SECONDS = 0.75


@register("callback", "samples")
class Samples(Callback):
    """All ranks write the same sample together. It answers the method's prompt, if there is one."""

    order = 80

    def __init__(self, run: RunContext) -> None:
        self._run = run
        asked = run.settings.eval.samples
        self._times = affordable_times(run, _SAMPLE_SECONDS, _MOST_SAMPLES) if asked is None else asked

    def should_sync(self, step: int) -> bool:
        return step in self._run.plan.spread(self._times)

    def on_sync(self, trainer: Trainer) -> None:
        step = trainer.state.step
        if self.should_sync(step):
            text = self._generate(trainer)
            self._run.logger.event("sample", step=step, text=text)
            self._run.logger.tracker.text(step, "sample", text)
            log.info("step %d: sample\n%s", step, _quoted(text))

    def on_train_end(self, trainer: Trainer) -> None:
        """If a finished run has passed its best, say so, and show what the model that it keeps writes.

        The trainer is left with that model's weights.
        """
        final = trainer.state
        if final.step < self._run.steps:
            return
        best = trainer.dist.broadcast_object(self._best_to_show() if trainer.dist.is_main else None)
        if not best:
            return
        trainer.restore(Checkpoint(*best))
        trainer.model.eval()  # a sharded model gathers the restored weights
        text = self._generate(trainer)
        self._run.logger.event("best_sample", step=trainer.state.step, text=text)
        log.info("step %d, the best: sample\n%s", trainer.state.step, _quoted(text))
        trainer.state = final

    def _best_to_show(self) -> Checkpoint | None:
        # Nothing needs these before the run's end.
        from stoker.report.history import History
        from stoker.report.outcome import decline

        folder = self._run.folder
        history = History(folder.path, folder.path.name)
        declined = decline(history)
        if not declined:
            return None
        log.warning("%s", declined.describe())
        best = folder.checkpoint(declined.best.step)
        if (
            self._times
            and not history.best_sample
            and best.exists()
            and folder.latest_intact(declined.best.step) == best
        ):
            return Checkpoint(str(best), folder.checkpoints()[best])
        return None

    @torch.no_grad()
    def _generate(self, trainer: Trainer) -> str:
        """Sample without a cache, which a split model does not have, and which so few tokens hardly need."""
        tokenizer = self._run.method.tokenizer
        prompt = self._run.method.prompt
        opening = prompt or tokenizer.opening()
        generator = torch.Generator().manual_seed(trainer.state.step)
        written: list[int] = []
        for _ in range(160 if tokenizer.kind == "char" else 64):
            with kernels.use("reference"):  # so few tokens would not repay compiling
                logits = trainer.model.next_logits([*opening, *written][-trainer.settings.model.context :])
            logits = logits[: tokenizer.vocab_size].cpu().double()  # a preset's vocabulary may be larger
            trainer.require_finite(logits.sum().item(), trainer.state.step)
            token = int(torch.multinomial((logits / _TEMPERATURE).softmax(0), 1, generator=generator))
            if token in tokenizer.stop_ids:
                break
            written.append(token)
        return tokenizer.decode([*prompt, *written])


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.strip().split("\n"))
