"""What happened in a run: as one HTML page, and in the trackers that people watch. It imports without PyTorch."""

from stoker.report.page import write_report

__all__ = ["write_report"]
