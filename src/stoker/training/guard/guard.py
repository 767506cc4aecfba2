"""Answers trouble: check for harm, roll back and skip the batches, go further back at a lower rate, or stop."""

from dataclasses import asdict, replace
from typing import NoReturn

from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.saving import Saver
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.report.words import rate_cut
from stoker.training.callback import NotFiniteError, Pilot, State, StepRecord
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.callbacks.checkpoint import restore
from stoker.training.guard.bad_batches import BadBatchWriter
from stoker.training.guard.rollback_log import Rollback, RollbackLog
from stoker.training.guard.spike_detector import CALM, Anomaly, SpikeDetector
from stoker.training.trainer import Trainer

_FURTHER = 50  # steps that the second try goes back beyond the first; it doubles with each try
_PROBATION = 200  # steps past an alarm, or a twentieth of the run, in which another counts as the same trouble
_BLAMED = 16  # the most batches of one alarm that are written out, and that are judged one by one
_LONGEST_BLOCK = 10  # times the samples of the whole run


class Guard(Pilot):
    """Every rank has one. They see the same records, so they decide alike without a word."""

    def __init__(
        self,
        trainer: Trainer,
        steps: int,
        run: RunFolder,
        saver: Saver,
        logger: EventLogger,
        blame: BadBatchWriter,
        detector: type[SpikeDetector] = SpikeDetector,
    ) -> None:
        self._trainer, self._steps, self._run = trainer, steps, run
        self._saver, self._logger, self._blame = saver, logger, blame
        self._settings = trainer.settings.guard
        self._rollback_log = RollbackLog(run.rollback_log, trainer.settings.train, trainer.ranks)
        self._detector = detector()
        self._anomaly: Anomaly | None = None
        self._deadline: int | None = None  # by which the records must show that the weights are not finite
        # A run was finished from the step at which it was extended, and may have kept no checkpoint before it.
        self._floor: int = trainer.ranks.broadcast_object(
            run.last_event("extend").get("step", 0) if trainer.ranks.is_main else None
        )

    def resume(self) -> None:
        """Go to the latest checkpoint that no retry has undone. A kill may have cut a rollback short."""
        trainer, retries = self._trainer, self._rollback_log.retries
        restore(trainer, self._run)
        kept = min((each.kept for each in retries[trainer.state.retries :]), default=trainer.state.step)
        if kept < trainer.state.step:
            self._roll_back(kept)
        self._take_over()

    def _roll_back(self, at_most: int) -> None:
        retry = self._rollback_log.retries[-1]
        self._log_rollback(retry.step, at_most, [[retry.first, retry.end]])
        if not restore(self._trainer, self._run, at_most):
            self._trainer.initialise()
        self._logger.tracker.rewind(self._trainer.state.step)

    def _log_rollback(self, step: int, at_most: int, skipped: list[list[int]]) -> None:
        """Before any checkpoint goes: the event tells the next job why there may be none."""
        self._saver.wait()
        states = self._run.checkpoints().values() if self._trainer.ranks.is_main else []
        target = [asdict(State()), *(state for state in states if state["step"] <= at_most)][-1]
        lost = round(self._trainer.state.train_seconds - target["train_seconds"], 3)
        outcome = {"lr_factor": self._rollback_log.lr_factor(step), "skipped": skipped, "lost_seconds": lost}
        self._logger.event("rollback", step=step, to_step=target["step"], **outcome)

    def _take_over(self) -> None:
        state, kind = self._trainer.state, type(self._detector)
        self._detector = kind.from_state(state.detector) if state.detector else kind(state.step)
        if state.step == self._floor:  # the steps under suspicion can no longer be undone
            self._detector.suspicion = None
        self._anomaly = self._deadline = state.detector = None
        state.retries = len(self._rollback_log.retries)

    def earliest_return(self) -> int:
        """How far back the coming rollbacks may go. The deepest are rare, so a tenth of the run limits them."""
        deepest = _depth(self._settings.retries - 1)
        return self._detector.surely_sound() - min(deepest, self._steps // 10)

    def steer(self, state: State) -> tuple[int, float]:
        step = state.step + 1
        return self._rollback_log.first_sample(step), self._rollback_log.lr_factor(step)

    def observe(self, record: StepRecord) -> bool:
        if not self._settings.enabled:
            return super().observe(record)
        if self._anomaly:  # how many steps follow it depends on the lag, so they must not count
            return True
        loss, norm = record.loss, record.grad_norm
        self._anomaly = self._detector.observe(loss, norm, self._settings.tolerance, self._settings.patience)
        if record.skipped and not self._anomaly:
            skip = Anomaly("non-finite", record.step, record.step, loss, norm, self._detector.level)
            self._tell(skip, "skip", "The update was skipped.")
        return True

    def should_sync(self, step: int) -> bool:
        return (
            self._anomaly is not None or step == self._deadline or self._due_to_check(step) or self._due_to_judge(step)
        )

    def _due_to_check(self, step: int) -> bool:
        suspicion = self._detector.suspicion
        return self._settings.enabled and suspicion is not None and step >= min(suspicion.due, self._steps)

    def _due_to_judge(self, step: int) -> bool:
        last = self._rollback_log.retries[-1] if self._rollback_log.retries and self._settings.enabled else None
        return last is not None and last.bad_data is None and last.skip_after == step

    def review(self, finite: bool) -> bool:
        state = self._trainer.state
        if not self._settings.enabled:
            return True
        if not (finite or self._anomaly):
            # When a pause falls is chance, so the records get the time to raise the alarm themselves.
            self._deadline = self._deadline or state.step + self._settings.patience
            if state.step < min(self._deadline, self._steps):
                return False
            self._anomaly = self._detector.non_finite_alarm()
        if not self._anomaly and self._due_to_check(state.step):
            self._anomaly = self._check_for_harm()
        if self._anomaly:
            self._answer(self._anomaly)
            return False
        state.detector = asdict(self._detector)
        return True

    def _check_for_harm(self) -> Anomaly | None:
        """Score the batches from before the trouble again, without learning from them."""
        trainer, settings, suspicion = self._trainer, self._settings, self._detector.suspicion
        assert suspicion is not None
        batches = [self._rollback_log.samples(step, step) for step in suspicion.steps]
        losses = [trainer.try_batch(first, end - first)[0] for first, end in batches]
        last = trainer.state.step == self._steps
        return self._detector.check(losses, settings.tolerance, settings.patience, last)

    def rescue(self, error: NotFiniteError) -> None:
        if not self._settings.enabled:
            raise error
        self._answer(self._detector.non_finite_alarm())

    def _answer(self, anomaly: Anomaly) -> None:
        trainer, rollback_log = self._trainer, self._rollback_log
        probation = max(_PROBATION, self._steps // 20)
        # Bad data explains an alarm, so the trouble is over as soon as the run has passed it.
        failed = [
            each for each in rollback_log.retries if anomaly.step <= each.step + (0 if each.bad_data else probation)
        ]
        if len(failed) >= self._settings.retries:
            self._stop(anomaly, failed)
        sound = self._sound(anomaly)
        kept = max(self._floor, sound - _depth(len(failed)))
        factor = self._cut(anomaly) if failed else 1.0
        first, end = rollback_log.samples(sound + 1, anomaly.step)
        cut = rate_cut(factor, factor * rollback_log.lr_factor(anomaly.step))
        lower = "" if factor == 1 else f", and from step {kept + 1} the rate is {cut}"
        self._tell(anomaly, "rollback", f"Rolling back: samples {first:,} to {end - 1:,} are left out{lower}.")
        rollback_log.store(
            [*rollback_log.retries, Rollback(anomaly.kind, anomaly.step, kept, factor, sound, first, end)]
        )
        self._roll_back(kept)
        self._take_over()
        log.info("Continuing from step %d.", trainer.state.step)

    def _sound(self, anomaly: Anomaly) -> int:
        return max(anomaly.sound, self._floor)

    def _cut(self, anomaly: Anomaly) -> float:
        """The best rate is several times below the one that just holds. A warm-up that fails shows where that is."""
        factor, warmup = self._settings.lr_factor, self._trainer.settings.schedule.warmup_steps(self._steps)
        return factor * max(anomaly.shown / warmup, 0.1) if anomaly.shown < warmup and factor < 1 else factor

    def prepare(self) -> None:
        """Back at the last sound weights, try the blamed batches and those after them, to find where bad data ends."""
        trainer, rollback_log = self._trainer, self._rollback_log
        if not self._due_to_judge(trainer.state.step):
            return
        retry, size = rollback_log.retries[-1], trainer.settings.train.batch_at(trainer.state.step + 1)
        horizon = retry.end + _LONGEST_BLOCK * trainer.settings.train.samples_by(self._steps)
        at = end = max(retry.first, retry.end - _BLAMED * size)
        bad_data, bounds = False, self._detector.bounds._replace(norm=None)  # a large gradient is no sign of bad data
        while at < max(retry.end, end + CALM * size) and at < horizon:
            if not bounds.hold(*trainer.try_batch(at, size)):
                at += max(0, at - retry.end) // 8  # longer strides through a long block
                bad_data, end = True, at + size
            at += size
        if at >= horizon:  # if all the data looks wrong, the weights are
            bad_data, end = False, retry.end
        rollback_log.store([*rollback_log.retries[:-1], replace(retry, end=max(end, retry.end), bad_data=bad_data)])
        if end > retry.end and trainer.ranks.is_main:
            path = self._blame.write([(retry.end, min(end, retry.end + _BLAMED * size))])
            text, step = self._blame.excerpt(retry.end, end), trainer.state.step + 1
            self._logger.event("spike", step=step, kind="spike", action="skip", samples=[retry.end, end], text=text)
            log.warning("The bad data goes on to sample %s, and is all left out. See %s.", f"{end - 1:,}", path)

    def _tell(self, anomaly: Anomaly, action: str, outcome: str) -> None:
        if not self._trainer.ranks.is_main:
            return
        steps = range(anomaly.shown, anomaly.step + 1)[:_BLAMED]
        batches = [self._rollback_log.samples(step, step) for step in steps]
        path, text = self._blame.write(batches), self._blame.excerpt(*batches[min(1, len(batches) - 1)])
        seen: dict[str, object] = {"loss": anomaly.loss, "grad_norm": anomaly.grad_norm, "harm": anomaly.harm}
        seen |= {"samples": [batches[0][0], batches[-1][1]]}
        self._logger.event("spike", step=anomaly.shown, kind=anomaly.kind, action=action, **seen, text=text)
        log.warning("%s %s The text is in %s.", _seen(anomaly), outcome, path)

    def _stop(self, anomaly: Anomaly, failed: list[Rollback]) -> NoReturn:
        trainer, factor, sound = self._trainer, self._rollback_log.lr_factor(anomaly.step), self._sound(anomaly)
        self._tell(anomaly, "stop", "Stopping.")
        self._saver.wait()
        if trainer.ranks.is_main and any(state["step"] > sound for state in self._run.checkpoints().values()):
            self._log_rollback(anomaly.step, sound, [])
            self._run.discard_after(sound)
        tried = "guard.retries=0 allows no rollback."
        if failed:
            lower = f" and at {factor:.3g} times the rate" if factor != 1 else ""
            tried = f"{plural(len(failed), 'rollback')} did not help, with other batches{lower}."
        if (total := len(self._rollback_log.retries)) > len(failed):
            tried += f" The run has had {plural(total, 'rollback')} in all."
        cure = f"train into a new --out with {trainer.settings.lower_rates()}, or a longer schedule.warmup"
        cure += ", or model.qk_norm=true" if not trainer.settings.model.qk_norm else ""
        trainer.ranks.barrier()
        raise StokerError(
            f"Training diverged. {_seen(anomaly)} {tried} Read the batches in {self._run.blamed}. If they are "
            f"bad, clean the data. If not, {cure}. To keep trying, run this command with a higher guard.retries."
        )


def _depth(failed: int) -> int:
    """The steps that a rollback goes back beyond the last sound one, after this many have not helped."""
    return _FURTHER << (failed - 1) if failed > 0 else 0


def _seen(anomaly: Anomaly) -> str:
    steps = f"step {anomaly.step}" if anomaly.shown == anomaly.step else f"steps {anomaly.shown} to {anomaly.step}"
    if anomaly.kind == "non-finite":
        return f"In {steps}, the loss, its gradient or the weights were not finite."
    harm = "" if anomaly.harm is None else f" The loss on earlier batches rose by {anomaly.harm:.3g}."
    if anomaly.kind == "divergence":
        return f"In {steps}, the loss climbed from {anomaly.usual_loss:.4g} to {anomaly.loss:.4g}.{harm}"
    usual = "" if anomaly.usual_loss is None else f" (usually {anomaly.usual_loss:.4g})"
    norm = "" if anomaly.grad_norm is None else f", and a gradient norm of {anomaly.grad_norm:.4g}"
    return f"In {steps}, there was a spike with a loss of {anomaly.loss:.4g}{usual}{norm}.{harm}"
