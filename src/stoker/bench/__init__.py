"""`stoker bench`: Stoker beside its peers, and beside what the card can do at best."""

from stoker.bench.report import Report, bench

__all__ = ["Report", "bench"]
