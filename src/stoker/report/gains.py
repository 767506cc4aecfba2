"""A continued model before and after its run, on the run's own text and on general text."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.report.history import surviving_events
from stoker.report.logs import Event
from stoker.report.words import Table

_TITLES = {"validation": "Validation text", "replay": "Replayed text, held out", "general": "General text"}


@dataclass(frozen=True)
class Change:
    """`before` and `after` are in bits per byte, which stay comparable when the vocabulary grows."""

    before: float
    after: float
    loss_before: float
    loss_after: float
    tokens_before: int
    tokens_after: int

    @property
    def percent(self) -> str:
        return f"{self.after / self.before - 1:+.1%}" if self.before else ""


def changes(events: Sequence[Event], step: int) -> dict[str, Change]:
    """Return each text's change from the base to the checkpoint of `step`."""
    before = next((event.texts for event in reversed(events) if event.event == "before"), {})
    after = next((event.texts for event in surviving_events(events, "after") if event.step == step), {})
    found = {}
    for name, old in before.items():
        new = after.get(name)
        if new is None:
            continue
        if name == "general" and abs(new.bytes - old.bytes) > 0.01 * old.bytes:  # it was swapped during the run
            continue
        found[name] = Change(old.bits_per_byte, new.bits_per_byte, old.loss, new.loss, old.tokens, new.tokens)
    return found


def title(text: str) -> str:
    return _TITLES.get(text, text)


def as_table(found: dict[str, Change]) -> Table:
    header = ["Text", "Bits per byte before", "After", "Change", "Loss before", "After", "Tokens before", "After"]
    rows = []
    for name, change in found.items():
        bits = [f"{change.before:.4f}", f"{change.after:.4f}", change.percent]
        losses = [f"{change.loss_before:.4f}", f"{change.loss_after:.4f}"]
        tokens = [f"{change.tokens_before:,}", f"{change.tokens_after:,}"]
        rows.append([title(name), *bits, *losses, *tokens])
    return Table("", header, rows)
