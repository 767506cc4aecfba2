"""What happened in a run: as one HTML page, and in the trackers that people watch. It imports without PyTorch."""

from stoker.report.page import update_report, write_report

__all__ = ["update_report", "write_report"]
