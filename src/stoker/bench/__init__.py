"""`stoker bench`: Stoker beside its peers, and beside what the card can do at best."""

from stoker.bench.report import Chart, Report
from stoker.bench.runner import bench

__all__ = ["Chart", "Report", "bench"]
