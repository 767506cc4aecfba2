"""Which fields a command used and which it passed over, for the one line that says so."""

from collections.abc import Iterable

from stoker.messages import log
from stoker.records.fields import Row
from stoker.records.names import key_of
from stoker.records.values import well_formed

_MOST_NAMED = 12


class Usage:
    def __init__(self) -> None:
        self.fields: dict[str, bool] = {}  # whether each was used in any record, in the order in which they came
        self._shapes: set[tuple[tuple[str, ...], frozenset[str]]] = set()

    def add(self, row: Row) -> None:
        """Once a reading has taken what it needs."""
        if (shape := (tuple(row.record), frozenset(row.taken))) not in self._shapes:
            self._shapes.add(shape)
            used = {name for key in row.taken for name in row.names.get(key, ())}
            self.update((name, name in used) for name in (*row.record, *row.schema.content))

    def update(self, fields: Iterable[tuple[str, bool]]) -> None:
        for name, is_used in fields:
            self.fields[name] = is_used or self.fields.get(name, False)

    def report(self, source: str) -> None:
        used = [name for name, is_used in self.fields.items() if is_used]
        passed = [name for name, is_used in self.fields.items() if not is_used]
        if used and (passed or [key_of(name) for name in used] != ["text"]):
            rest = f" Passed over: {listed(passed)}." if passed else ""
            log.info("%s: reading %s.%s", source, listed(used), rest)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return well_formed(", ".join(f"'{name[:60]}'" for name in names[:_MOST_NAMED])) + more
