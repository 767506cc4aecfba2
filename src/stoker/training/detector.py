"""Notices spikes, slow divergence and non-finite values in the loss and the gradient norm."""

import math
import struct
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

LAG = 5  # a step's limit comes from the steps at least this far before it, so nobody waits for the latest
CALM = 4  # usual steps in a row that end an episode
_WINDOW = 64  # the steps that say what is usual
_RECENT = 24  # those of them that say where the loss stands
_REFRESH = 4  # steps between estimates
_FEWEST = 12  # steps that an estimate needs
_LEAD = 4  # a step's loss shows the harm of the updates before it
_OVERFLOWS = 32  # in a row, each of which halves fp16's loss scale: beyond them, no scale helps
_NORMAL_MAD = 0.6745
_NORMAL_95 = 1.96

Kind = Literal["spike", "divergence", "non-finite"]


class Alarm(NamedTuple):
    kind: Kind
    step: int  # at which it was certain
    shown: int  # the first step that looked wrong
    loss: float
    grad_norm: float | None
    usual_loss: float | None

    @property
    def sound(self) -> int:
        """The last step whose weights are above suspicion."""
        return max(0, self.shown - 1 - _LEAD)


def _noise(values: list[float]) -> float:
    """A robust standard deviation, from the changes between steps, so that a trend does not count.

    The median change misses a source that turns up in one batch of twenty, so the 95th percentile has a say.
    """
    changes = sorted(abs(after - before) for before, after in pairwise(values))
    middle, tail = changes[len(changes) // 2], changes[int(0.95 * (len(changes) - 1))]
    return max(middle / _NORMAL_MAD, tail / _NORMAL_95) / math.sqrt(2)


def _cliff(loss: float, reach: float) -> float:
    """How low the loss after this one may be. Learning can be fast, but it is never a cliff."""
    return max(0.0, loss - max(reach, 0.4 * loss, 0.5))


def _float32(value: float) -> float:
    """As the device will see it."""
    return float(struct.unpack("f", struct.pack("f", min(value, 1e38)))[0])


@dataclass
class Detector:
    """A pure function of the steps that it has seen. Its fields are JSON, so that a checkpoint can hold them."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    episode: list[list[float]] = field(default_factory=list)  # the step, loss and norm of unusual steps; -1: not finite
    limits: list[float | None] = field(default_factory=lambda: [None] * LAG)  # of the next steps
    level: float | None = None
    low: float = 0.0
    high: float | None = None
    norm_limit: float | None = None
    best: float | None = None  # the lowest level so far
    best_noise: float = 0.0
    last_good: int = 0  # the last step at which the level was near the best
    overflows: int = 0  # in a row

    def limit(self, step: int) -> float:
        """The gradient norm from which the update of one of the next LAG steps is skipped."""
        return self.limits[min(step - self.step, LAG) - 1] or math.inf

    def surely_sound(self) -> int:
        """No later alarm will suspect the weights of this step."""
        sudden = int(self.episode[0][0]) if self.episode else self.step
        slow = self.step if self.best is None else self.last_good
        return min(sudden, slow - _RECENT) - 1 - _LEAD

    def unusual(self, loss: float, norm: float | None) -> bool:
        """Whether a batch stands out. A loss that collapses is as suspect as one that jumps."""
        usual_loss = self.low <= loss < (self.high or math.inf)
        return not (usual_loss and (norm is None or norm < (self.norm_limit or math.inf)))

    def observe(self, loss: float, norm: float | None, tolerance: float, patience: int) -> Alarm | None:
        """Take the next step. `norm` is None after an overflow in fp16, which is routine until it lasts."""
        self.step += 1
        self.overflows = self.overflows + 1 if norm is None else 0
        if self.overflows > _OVERFLOWS:
            norm = math.inf
        alarm = None
        if self.unusual(loss, norm):
            self.episode.append([self.step, *(x if math.isfinite(x) else -1 for x in (loss, norm or 0))])
            alarm = self.sudden_alarm() if len(self.episode) >= patience else None
        else:
            if self.episode and self.step - self.episode[-1][0] >= CALM:
                for _, odd_loss, odd_norm in self.episode:  # what recurs and does no harm becomes usual
                    self._remember(odd_loss, odd_norm)
                self.episode = []
            self._remember(loss, norm or 0)
            if self.step % _REFRESH == 0 and len(self.losses) >= _FEWEST:
                self._estimate(tolerance)
                alarm = self._slow_alarm(tolerance, norm)
            elif self.high is None:
                self.high = 1.5 * loss + 1  # a new model guesses evenly, and no healthy one does much worse
            # An easy text is learnt faster than the estimates follow.
            fall = self.losses[-2] - loss if len(self.losses) > 1 else 0.0
            self.low = min(self.low, _cliff(loss, 2 * fall))
        self.limits = [*self.limits[1:], self.norm_limit]
        return alarm

    def sudden_alarm(self) -> Alarm:
        """For the open episode, or else for something that is not finite after the latest step."""
        episode = self.episode or [[self.step, -1, -1]]
        broken = [each for each in episode if min(each) < 0]
        loss, norm = (math.nan if x < 0 else x for x in (broken or episode)[0][1:])
        return Alarm("non-finite" if broken else "spike", self.step, int(episode[0][0]), loss, norm or None, self.level)

    def _remember(self, loss: float, norm: float) -> None:
        if loss >= 0:
            self.losses.append(loss)
        if norm > 0:
            self.log_norms.append(math.log(norm))
        del self.losses[:-_WINDOW], self.log_norms[:-_WINDOW]

    def _estimate(self, tolerance: float) -> None:
        self.level = level = median(self.losses[-_RECENT:])
        reach = tolerance * _noise(self.losses)
        self.high = level + max(reach, 0.1 * level, 0.2)
        self.low = _cliff(min(level, median(self.losses[-3:])), reach)
        if len(self.log_norms) >= _FEWEST:
            usual = median(self.log_norms[-_RECENT:])
            known = min(max(self.log_norms) + math.log(2) - usual, math.log(20))  # a rare source must not lose updates
            rise = max(tolerance * _noise(self.log_norms), math.log(4), known)
            self.norm_limit = _float32(math.exp(min(usual + rise, 100)))

    def _slow_alarm(self, tolerance: float, norm: float | None) -> Alarm | None:
        """The level has climbed from its best by more than noise explains."""
        level = self.level
        if level is None or len(self.losses) < _RECENT:
            return None
        if self.best is None or level < self.best:
            self.best, self.best_noise = level, _noise(self.losses)
        margin = max(tolerance / 2 * self.best_noise, 0.05 * self.best, 0.15)
        if level <= self.best + margin / 4:
            self.last_good = self.step
        if level <= self.best + margin:
            return None
        return Alarm("divergence", self.step, max(1, self.last_good - _RECENT), level, norm, self.best)
