"""Notices spikes, slow divergence and non-finite values, and decides whether they have harmed the model.

A loss or a gradient that stands out proves nothing: the batch may be rare or hard, and then it is the one to learn
from. So it only raises a suspicion. The guard then scores batches from before the trouble again, and it becomes an
anomaly only if the model has become worse on those very batches and stays worse, or if it has stopped improving on them
because a block of other data, which shuffling cannot produce, is using up the steps.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple, Self

LAG = 5  # steps within which a step's loss reaches the host, so a check this far ahead falls on the same step anywhere
CALM = 4  # usual steps in a row that end an episode
_WINDOW = 64  # the steps that say what is usual
_RECENT = 24  # those of them that say where the loss stands
_REFRESH = 4  # steps between estimates
_MIN_STEPS = 12  # steps that an estimate needs
_LEAD = 4  # a step's loss shows the harm of the updates before it
_OVERFLOWS = 32  # in a row, each of which halves fp16's loss scale: beyond them, no scale helps
_REFERENCES = 7  # the batches that a check scores again
_HEALING = 0.5  # harm that falls below this share of itself between two checks is passing by itself
_NORMAL_MAD = 0.6745
_NORMAL_95 = 1.96

Kind = Literal["spike", "divergence", "non-finite"]


class Anomaly(NamedTuple):
    """A checkpoint stores it as a list, so the order of its fields is fixed."""

    kind: Kind
    step: int  # at which the signs were complete
    first_step: int  # the first step that looked wrong
    loss: float
    grad_norm: float | None
    usual_loss: float | None
    harm: float | None = None  # by how much the loss on earlier batches has risen, if a check showed it

    @property
    def last_good_step(self) -> int:
        """The last step whose weights are above suspicion."""
        return max(0, self.first_step - 1 - _LEAD)


class Bounds(NamedTuple):
    """The range of a usual step's loss, and the limit of its gradient norm. None: there is no such bound yet."""

    low: float
    high: float | None
    norm: float | None

    def hold(self, loss: float, norm: float | None = None) -> bool:
        """Return whether a step is usual, which one with a value that is not finite never is."""
        return self.low <= loss < (self.high or math.inf) and (norm or 0) < (self.norm or math.inf)


@dataclass
class Suspicion:
    """Unusual steps that have yet to be shown harmful or harmless."""

    anomaly: Anomaly  # which is reported if harm is shown
    references: list[list[float]]  # the step and loss of batches from before the trouble
    bounds: Bounds  # from before the trouble too, since the detector's own may follow bad data
    noise: float  # of the loss, at that time
    due: int  # the step after which the next check falls
    harm: float = 0.0  # what the last check found
    latest: list[bool] = field(default_factory=list)  # for the latest steps, whether each was within the bounds
    streak: int = 0  # the steps in a row whose loss was out of bounds
    block: list[int] = field(default_factory=list)  # steps of a streak that is too long for chance

    @property
    def steps(self) -> list[int]:
        """The steps whose batches a check scores."""
        return [*(int(step) for step, _ in self.references), *self.block]

    def observe(self, step: int, loss: float, norm: float | None, patience: int) -> None:
        self.latest = [*self.latest, self.bounds.hold(loss, norm)][-_MIN_STEPS:]
        self.streak = 0 if self.bounds.hold(loss) else self.streak + 1
        if self.streak >= 2 * patience and self.anomaly.kind == "spike" and self.anomaly.usual_loss is not None:
            self.block = list(range(step - patience + 1, step + 1))

    def has_passed(self) -> bool:
        """Whether most steps are usual again. It takes more than a few, which a falling loss may just pass through."""
        return len(self.latest) > LAG and 2 * sum(self.latest) > len(self.latest)

    def measure_harm(self, losses: Sequence[float]) -> tuple[float, bool]:
        """Given the present losses on `steps`, return the harm, and whether a block of other data stops all progress.

        The harm is the rise that all the references but one share, or 0 if it is too small to matter. Each batch is
        compared with itself, so it does not matter how hard it is.
        """
        before = [loss for _, loss in self.references]
        in_block = losses[len(self.references) :]
        rises = sorted(now - then for now, then in zip(losses, before, strict=False))
        exceptions = len(rises) // _REFERENCES
        margin = max(0.1, 0.03 * median(before), self.noise)
        harm = rises[exceptions] if rises[exceptions] > margin else 0.0
        improved = rises[-1 - exceptions] < -margin
        # If it was the model that changed, and not the data, the references have moved along with the block.
        other_data = bool(in_block) and not self.bounds.hold(max(0.0, median(in_block) - median(rises)))
        return harm, other_data and not improved


def _noise(values: Sequence[float]) -> float:
    """A robust standard deviation, from the changes between steps, so that a trend does not count.

    The median change misses a source that turns up in one batch of twenty, so the 95th percentile has a say.
    """
    changes = sorted(abs(after - before) for before, after in pairwise(values))
    if not changes:
        return 0.0
    middle = changes[len(changes) // 2]
    tail = changes[int(0.95 * (len(changes) - 1))]
    return max(middle / _NORMAL_MAD, tail / _NORMAL_95) / math.sqrt(2)


def _lowest_next_loss(loss: float, reach: float) -> float:
    """Return how low the loss after this one may be. Learning can be fast, but it is never a cliff."""
    return max(0.0, loss - max(reach, 0.4 * loss, 0.5))


@dataclass
class SpikeDetector:
    """A pure function of the steps and checks that it has seen. Its fields are JSON, for a checkpoint to hold."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    episode: list[list[float]] = field(default_factory=list)  # the step, loss and norm of unusual steps; -1: not finite
    level: float | None = None
    low: float = 0.0
    high: float | None = None
    norm_limit: float | None = None
    best: float | None = None  # the lowest level so far
    best_noise: float = 0.0
    last_good: int = 0  # the last step at which the level was near the best
    overflows: int = 0  # in a row
    references: list[list[float]] = field(default_factory=list)  # the step and loss of the latest steps above suspicion
    best_references: list[list[float]] = field(default_factory=list)  # as they were when the level was at its best
    suspicion: Suspicion | None = None

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Read the state of a checkpoint, which may also hold statistics that are no longer kept."""
        detector = cls(**{each.name: state[each.name] for each in fields(cls) if each.name in state})
        if stored := state.get("suspicion"):
            named = {"anomaly": Anomaly(*stored["anomaly"]), "bounds": Bounds(*stored["bounds"])}
            detector.suspicion = Suspicion(**stored | named)
        return detector

    def last_safe_step(self) -> int:
        """Return a step whose weights no later anomaly will put under suspicion."""
        sudden = int(self.episode[0][0]) if self.episode else self.step
        slow = self.step if self.best is None else self.last_good
        suspected = self.suspicion.anomaly.first_step if self.suspicion else self.step
        return min(sudden, slow - _RECENT, suspected) - 1 - _LEAD

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.low, self.high, self.norm_limit)

    def observe(self, loss: float, norm: float | None, tolerance: float, patience: int) -> Anomaly | None:
        """Take the next step. Only values that are not finite give an anomaly here; all else waits for `check`.

        `norm` is None after an overflow in fp16, which is routine until it lasts.
        """
        self.step += 1
        self.overflows = self.overflows + 1 if norm is None else 0
        if self.overflows > _OVERFLOWS:
            norm = math.inf
        if self.suspicion:
            self.suspicion.observe(self.step, loss, norm, patience)
        if self.bounds.hold(loss, norm):
            self._observe_usual(loss, norm, tolerance)
            return None
        self.episode.append([self.step, *(x if math.isfinite(x) else -1 for x in (loss, norm or 0))])
        if sum(min(each) < 0 for each in self.episode) >= patience:
            return self.non_finite_anomaly()
        if len(self.episode) >= patience and not self.suspicion:
            self._suspect_episode()
        return None

    def _suspect_episode(self) -> None:
        first_step = int(self.episode[0][0])
        _, loss, norm = next(each for each in self.episode if min(each) >= 0)
        anomaly = Anomaly("spike", self.step, first_step, loss, norm or None, self.level)
        self.suspicion = Suspicion(anomaly, self.references, self.bounds, _noise(self.losses), self.step + LAG)
        odd_losses = sum(loss >= 0 and not self.bounds.hold(loss) for _, loss, _ in self.episode)
        if self.level is not None and odd_losses == self.step + 1 - first_step:
            self.suspicion.block = list(range(first_step, self.step + 1))

    def _observe_usual(self, loss: float, norm: float | None, tolerance: float) -> None:
        if self.episode and self.step - self.episode[-1][0] >= CALM:
            self._accept_episode()
        if not (self.episode or self.suspicion):
            self.references = [*self.references, [self.step, loss]][-_REFERENCES:]
        self._remember(loss, norm or 0)
        if self.step % _REFRESH == 0 and len(self.losses) >= _MIN_STEPS:
            self._estimate(tolerance)
            self._watch_level(tolerance, norm)
        elif self.high is None:
            self.high = 1.5 * loss + 1  # a new model guesses evenly, and no healthy one does much worse
        # An easy text is learnt faster than the estimates follow.
        fall = self.losses[-2] - loss if len(self.losses) > 1 else 0.0
        self.low = min(self.low, _lowest_next_loss(loss, 2 * fall))

    def _accept_episode(self) -> None:
        """What recurs and does no harm becomes usual."""
        for _, loss, norm in self.episode:
            self._remember(loss, norm)
        self.episode = []

    def _remember(self, loss: float, norm: float) -> None:
        if loss >= 0:
            self.losses.append(loss)
        if norm > 0:
            self.log_norms.append(math.log(norm))
        del self.losses[:-_WINDOW], self.log_norms[:-_WINDOW]

    def non_finite_anomaly(self) -> Anomaly:
        """Return the anomaly of a value that is not finite: in the open episode, or else after the latest step."""
        broken = next((each for each in self.episode if min(each) < 0), [self.step, -1, -1])
        loss, norm = (math.nan if x < 0 else x for x in broken[1:])
        first_step = int(self.episode[0][0]) if self.episode else self.step
        if self.suspicion:
            first_step = min(first_step, self.suspicion.anomaly.first_step)
        return Anomaly("non-finite", self.step, first_step, loss, norm or None, self.level)

    def check(self, losses: Sequence[float], tolerance: float, patience: int, last: bool = False) -> Anomaly | None:
        """Take the losses that the model now has on the batches of the suspicion's steps.

        `last` says that the run is at its end, where harm has no more time to pass.
        """
        suspicion = self.suspicion
        assert suspicion is not None
        references = losses[: len(suspicion.references)]
        if not references or not math.isfinite(sum(references)):
            return suspicion.anomaly  # with no good step to compare with, the signs must do
        earlier_harm = suspicion.harm
        watched = self.step - suspicion.anomaly.step
        suspicion.harm, stalled = suspicion.measure_harm(losses)
        persists = 0 < _HEALING * earlier_harm < suspicion.harm
        if stalled or persists or (last and suspicion.harm):
            return suspicion.anomaly._replace(harm=suspicion.harm or None)
        if suspicion.harm:
            suspicion.due = self.step + patience
        elif suspicion.has_passed() or watched >= _WINDOW:
            self._accept_episode()
            self._estimate(tolerance)
            self.suspicion = None
            if suspicion.anomaly.kind == "divergence":  # the best level was a stretch of easy batches
                self.best = None
        else:  # harm may take time to build up, so watch on, at gaps that double
            suspicion.due = self.step + watched + 1
        return None

    def _estimate(self, tolerance: float) -> None:
        self.level = level = median(self.losses[-_RECENT:])
        reach = tolerance * _noise(self.losses)
        self.high = level + max(reach, 0.1 * level, 0.2)
        self.low = _lowest_next_loss(min(level, median(self.losses[-3:])), reach)
        if len(self.log_norms) >= _MIN_STEPS:
            usual = median(self.log_norms[-_RECENT:])
            rise = max(tolerance * _noise(self.log_norms), math.log(4), max(self.log_norms) + math.log(2) - usual)
            self.norm_limit = math.exp(min(usual + rise, 100))

    def _watch_level(self, tolerance: float, norm: float | None) -> None:
        """Suspect a level that has climbed from its best by more than noise explains."""
        level = self.level
        if level is None or len(self.losses) < _RECENT:
            return
        if self.best is None or level < self.best:
            self.best = level
            self.best_noise = _noise(self.losses)
            self.best_references = self.references
        margin = max(tolerance / 2 * self.best_noise, 0.05 * self.best, 0.15)
        if level <= self.best + margin / 4:
            self.last_good = self.step
        if level > self.best + margin and not self.suspicion:
            anomaly = Anomaly("divergence", self.step, max(1, self.last_good - _RECENT), level, norm, self.best)
            bounds = Bounds(0.0, self.best + margin / 2, None)
            self.suspicion = Suspicion(anomaly, self.best_references, bounds, self.best_noise, self.step + LAG)
