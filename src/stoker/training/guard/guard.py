"""Decides what to do about a loss spike, a divergence or a value that is not finite.

The guard is given numbers and returns decisions, which the trainer carries out. It first has earlier batches scored
again, to see whether the model was harmed. If so, it rolls back and skips the suspect batches. If the trouble returns,
it goes further back at a lower rate, and in the end it gives up. Every rank has a guard. They see the same numbers, so
they decide alike without any message.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from stoker.errors import StokerError
from stoker.messages import plural
from stoker.report.words import rate_cut
from stoker.training.callback import StepRecord
from stoker.training.guard.reporter import AnomalyReporter, describe
from stoker.training.guard.rollback_log import Rollback, RollbackLog
from stoker.training.guard.spike_detector import CALM, Anomaly, SpikeDetector
from stoker.training.plan import Plan
from stoker.training.settings import RunSettings

_EXTRA_DEPTH = 50  # steps that the second rollback goes back beyond the first; it doubles with each one
_PROBATION = 200  # steps past an anomaly, or a twentieth of the run, in which another counts as the same trouble
_MAX_BATCHES = 16  # the most batches of one anomaly that are written out, and that are probed one by one
_LONGEST_SCAN = 10  # times the samples of the whole run


@dataclass(frozen=True)
class Continue:
    """Go on with these weights."""


@dataclass(frozen=True)
class SkipSync:
    """Go on for now, but let no callback score or save these weights."""


@dataclass(frozen=True)
class Probe:
    """Compute the loss and the gradient norm of these batches without an update, and pass them to `after_probe`."""

    batches: list[tuple[int, int]]  # the first sample of each, and its end


@dataclass(frozen=True)
class RollBack:
    """Continue from the latest checkpoint up to step `at_most`. The other fields are for the run's events."""

    at_most: int
    step: int  # of the anomaly
    lr_factor: float  # with those of the earlier rollbacks
    skipped: list[tuple[int, int]]  # the ranges of samples that are left out


@dataclass(frozen=True)
class GiveUp:
    """Delete the checkpoints that `rollback` would undo, and raise `error`."""

    rollback: RollBack
    error: StokerError


Decision = Continue | SkipSync | Probe | RollBack | GiveUp


@dataclass
class _Scan:
    """A search through the batches that a rollback skips, and those after them, for the end of the bad data."""

    batch_size: int
    position: int  # the first sample of the batch that is being probed
    end: int  # of the last bad batch so far
    found_bad_data: bool = False


class Guard:
    def __init__(
        self,
        settings: RunSettings,
        plan: Plan,
        rollback_log: RollbackLog,
        reporter: AnomalyReporter,
        detector: type[SpikeDetector] = SpikeDetector,
        floor: int = 0,
        phase_starts: Sequence[float] = (),
    ) -> None:
        """No rollback goes back beyond step `floor`. A guard that is not enabled only follows `rollback_log`.

        The losses of different phases cannot be compared, so it watches each phase as it would a run of its own.
        """
        self.enabled = settings.guard.enabled
        self._settings = settings
        self._plan = plan
        self._phase_starts = phase_starts
        self._log = rollback_log
        self._reporter = reporter
        self._floor = floor
        self._detector = detector()
        self._anomaly: Anomaly | None = None  # it is answered at the next sync
        self._deadline: int | None = None  # by which the records must show that the weights are not finite
        self._scan: _Scan | None = None

    @property
    def _steps(self) -> int:
        return self._plan.steps

    def _ends_a_phase(self, step: int) -> bool:
        return step in self._plan.phase_ends(self._phase_starts)

    # What the rollbacks so far mean for the run.

    @property
    def num_rollbacks(self) -> int:
        return len(self._log.rollbacks)

    def first_sample(self, step: int) -> int:
        return self._log.first_sample(step)

    def lr_factor(self, step: int) -> float:
        return self._log.lr_factor(step)

    def unfinished_rollback(self, step: int, followed: int) -> RollBack | None:
        """Return what undoes a checkpoint of `step`, whose weights follow only the first `followed` rollbacks."""
        at_most = min((rollback.kept for rollback in self._log.rollbacks[followed:]), default=step)
        return self._latest_rollback(at_most) if at_most < step else None

    def _latest_rollback(self, at_most: int) -> RollBack:
        latest = self._log.rollbacks[-1]
        return RollBack(at_most, latest.step, self.lr_factor(latest.step), [(latest.first, latest.end)])

    def earliest_rollback_step(self) -> int:
        """Return how far back the coming rollbacks may go. The deepest are rare, so a tenth of the run limits them."""
        deepest = _depth(self._settings.guard.retries - 1)
        return self._detector.last_safe_step() - min(deepest, self._steps // 10)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._detector)

    def restart(self, step: int, state: dict[str, Any] | None) -> None:
        """Watch from the weights of `step`, with the `state_dict` that their checkpoint holds."""
        kind = type(self._detector)
        self._detector = kind.from_state(state) if state else kind(step)
        if step == self._floor:  # the steps under suspicion can no longer be undone
            self._detector.suspicion = None
            if self._phase_starts:  # an extension moves the phases
                self._detector = kind(step)
        self._anomaly = None
        self._deadline = None

    # Watching the steps.

    def observe(self, record: StepRecord) -> None:
        if self._anomaly:  # how many steps follow it depends on the device's lag, so they must not count
            return
        if self._ends_a_phase(record.step - 1):
            self._detector = type(self._detector)(record.step - 1)
        guard = self._settings.guard
        self._anomaly = self._detector.observe(record.loss, record.grad_norm, guard.tolerance, guard.patience)
        if record.skipped and not self._anomaly:
            step = record.step
            skip = Anomaly("non-finite", step, step, record.loss, record.grad_norm, self._detector.level)
            self._report(skip, "skip", "The update was skipped.")

    def should_sync(self, step: int) -> bool:
        if self._anomaly or step == self._deadline or (self.enabled and self._ends_a_phase(step)):
            return True
        return self._check_is_due(step) or self._scan_is_due(step)

    def _check_is_due(self, step: int) -> bool:
        suspicion = self._detector.suspicion
        return self.enabled and suspicion is not None and (step >= suspicion.due or self._ends_a_phase(step))

    def _scan_is_due(self, step: int) -> bool:
        if not (self.enabled and self._log.rollbacks):
            return False
        latest = self._log.rollbacks[-1]
        return latest.bad_data is None and latest.skip_after == step

    # Deciding.

    def review(self, step: int, weights_are_finite: bool) -> Decision:
        """Decide at a sync, when all the steps up to `step` have been observed."""
        if self._anomaly:
            return self._roll_back_or_give_up(self._anomaly)
        if not weights_are_finite:
            # When a sync falls is chance, so the records get the time to show the anomaly themselves.
            self._deadline = self._deadline or step + self._settings.guard.patience
            return SkipSync() if step < min(self._deadline, self._steps) else self.after_non_finite()
        suspicion = self._detector.suspicion
        if suspicion and self._check_is_due(step):
            return Probe([self._log.samples(each, each) for each in suspicion.steps])
        return Continue()

    def after_probe(self, results: Sequence[tuple[float, float | None]]) -> Decision:
        """Decide from the loss and the gradient norm of each batch of the last `Probe`."""
        if self._scan:
            return self._continue_scan(self._scan, *results[0])
        guard = self._settings.guard
        is_last_step = self._ends_a_phase(self._detector.step)
        anomaly = self._detector.check([loss for loss, _ in results], guard.tolerance, guard.patience, is_last_step)
        return self._roll_back_or_give_up(anomaly) if anomaly else Continue()

    def after_non_finite(self) -> Decision:
        """Decide when something other than a step's record, such as a validation loss, was not finite."""
        return self._roll_back_or_give_up(self._detector.non_finite_anomaly())

    def _roll_back_or_give_up(self, anomaly: Anomaly) -> RollBack | GiveUp:
        # Bad data explains an anomaly, so that trouble is over as soon as the run has passed it.
        probation = max(_PROBATION, self._steps // 20)
        failed = sum(anomaly.step <= each.step + (0 if each.bad_data else probation) for each in self._log.rollbacks)
        last_good = max(anomaly.last_good_step, self._floor)
        if failed >= self._settings.guard.retries:
            self._report(anomaly, "stop", "Stopping.")
            rollback = RollBack(last_good, anomaly.step, self.lr_factor(anomaly.step), [])
            return GiveUp(rollback, self._divergence_error(anomaly, failed))

        kept = max(self._floor, last_good - _depth(failed))
        factor = self._lr_cut(anomaly) if failed else 1.0
        first, end = self._log.samples(last_good + 1, anomaly.step)
        outcome = f"Rolling back: samples {first:,} to {end - 1:,} are left out"
        if factor != 1:
            outcome += (
                f", and from step {kept + 1} the rate is {rate_cut(factor, factor * self.lr_factor(anomaly.step))}"
            )
        self._report(anomaly, "rollback", f"{outcome}.")
        self._log.store(
            [*self._log.rollbacks, Rollback(anomaly.kind, anomaly.step, kept, factor, last_good, first, end)]
        )
        return self._latest_rollback(kept)

    def _lr_cut(self, anomaly: Anomaly) -> float:
        """The best rate is several times below the one that just holds. A warm-up that fails shows where that is."""
        factor = self._settings.guard.lr_factor
        warmup = self._plan.warmup_end(self._settings.schedule)
        if anomaly.first_step < warmup and factor < 1:
            factor *= max(anomaly.first_step / warmup, 0.1)
        return factor

    # Finding where bad data ends, once the run is back at the last good weights.

    def before_steps(self, step: int) -> Decision:
        """Decide before the first step, and after each sync."""
        if not self._scan_is_due(step):
            return Continue()
        rollback = self._log.rollbacks[-1]
        batch_size = self._settings.train.batch_at(step + 1)
        first = max(rollback.first, rollback.end - _MAX_BATCHES * batch_size)
        self._scan = _Scan(batch_size, position=first, end=first)
        return Probe([(first, first + batch_size)])

    def _continue_scan(self, scan: _Scan, loss: float, grad_norm: float | None) -> Decision:
        rollback = self._log.rollbacks[-1]
        bounds = self._detector.bounds._replace(norm=None)  # a large gradient is no sign of bad data
        if not bounds.hold(loss, grad_norm):
            scan.position += max(0, scan.position - rollback.end) // 8  # longer strides through a long block
            scan.end = scan.position + scan.batch_size
            scan.found_bad_data = True
        scan.position += scan.batch_size

        horizon = rollback.end + _LONGEST_SCAN * self._settings.train.samples_by(self._steps)
        if scan.position >= horizon:  # if all the data looks wrong, the weights are
            scanned = replace(rollback, bad_data=False)
        elif scan.position >= max(rollback.end, scan.end + CALM * scan.batch_size):
            scanned = replace(rollback, end=max(scan.end, rollback.end), bad_data=scan.found_bad_data)
        else:
            return Probe([(scan.position, scan.position + scan.batch_size)])
        self._scan = None
        self._log.store([*self._log.rollbacks[:-1], scanned])
        if scanned.end > rollback.end:
            self._reporter.bad_data(rollback.skip_after + 1, rollback.end, scanned.end, _MAX_BATCHES * scan.batch_size)
        return Continue()

    # Telling the user.

    def _report(self, anomaly: Anomaly, action: str, outcome: str) -> None:
        steps = range(anomaly.first_step, anomaly.step + 1)[:_MAX_BATCHES]
        self._reporter.anomaly(anomaly, [self._log.samples(step, step) for step in steps], action, outcome)

    def _divergence_error(self, anomaly: Anomaly, failed: int) -> StokerError:
        tried = "guard.retries=0 allows no rollback."
        if failed:
            factor = self.lr_factor(anomaly.step)
            lower = f" and at {factor:.3g} times the rate" if factor != 1 else ""
            tried = f"{plural(failed, 'rollback')} did not help, with other batches{lower}."
        if self.num_rollbacks > failed:
            tried += f" The run has had {plural(self.num_rollbacks, 'rollback')} in all."
        remedy = f"train into a new --out with {self._settings.lower_rates()}, or a longer schedule.warmup"
        if not self._settings.model.qk_norm:
            remedy += ", or model.qk_norm=true"
        return StokerError(
            f"Training diverged. {describe(anomaly)} {tried} Read the batches in {self._reporter.folder}. If they are "
            f"bad, clean the data. If not, {remedy}. To keep trying, run this command with a higher guard.retries."
        )


def _depth(failed: int) -> int:
    """Return the steps that a rollback goes back beyond the last good one, after `failed` have not helped."""
    return _EXTRA_DEPTH * 2 ** (failed - 1) if failed > 0 else 0
