"""From the time of the steps to that of the run, with its saves and failures, and to dollars and kWh."""

from dataclasses import dataclass

from stoker.cost_model.workload import Workload
from stoker.hardware.cards import Card
from stoker.model import parameter_count
from stoker.report.words import duration
from stoker.training.callbacks.checkpoint import daly_interval

FAILURE_TIME = 16384 * 54 * 86400 / 419  # of one GPU: Llama 3's training had 419 in 54 days (Grattafiori et al. 2024)
_RESTART = 300.0  # seconds
_HOLDING, _WRITING = 10e9, 1e9  # bytes each second: from a card to its host, and from a node to the disk
_DRAW, _SERVER, _BUILDING = 0.85, 1.4, 1.2  # a card's share of its rated power; the rest of its server; cooling


@dataclass(frozen=True)
class CostEstimate:
    work: Workload
    card: Card
    failure_time: float  # of one device

    @property
    def between_failures(self) -> float:
        return self.failure_time / self.work.parallel.devices

    @property
    def _saved_bytes(self) -> float:
        """By each device."""
        return (4 + self.work.held.moment_bytes) * parameter_count(self.work.spec) / self.work.parallel.devices

    @property
    def _held(self) -> float:
        return 0.1 + self._saved_bytes / _HOLDING

    @property
    def interval(self) -> float:
        """As the trainer chooses it. A save is written in the background, and has to end before the next."""
        writing = self._saved_bytes * min(self.card.node, self.work.parallel.devices) / _WRITING
        return max(daly_interval(self._held, self.between_failures), 2 * writing, 30.0)

    @property
    def stretch(self) -> float:
        """The run's time over that of its steps. A failure loses half an interval and a restart."""
        return 1 + self._held / self.interval + (self.interval / 2 + _RESTART) / self.between_failures

    def dollars(self, hours: float) -> float:
        return hours * self.work.parallel.devices * self.card.price

    def kwh(self, hours: float) -> float:
        return hours * self.work.parallel.devices * self.card.watts * _DRAW * _SERVER * _BUILDING / 1000

    def assumptions(self) -> list[str]:
        card = self.card
        links = f" Links carry {card.link / 1e9:g} GB/s in a node of {card.node}, and {card.network / 1e9:g} beyond."
        return [
            f"A device costs ${card.price:g} an hour (--price), and draws {_DRAW:.0%} of {card.watts:g} W. Its server "
            f"adds {_SERVER - 1:.0%}, and the building {_BUILDING - 1:.0%}." + links * (self.work.parallel.devices > 1),
            f"A device fails once in {self.failure_time / 3600:,.0f} hours (checkpoint.failure_time), and a restart "
            f"takes {duration(_RESTART)}. Preparing data, start-up and validation are not counted.",
        ]
