"""OLD FORM."""

from stoker.checkpoint.run_folder import append_to_log as append
from stoker.checkpoint.run_folder import read_log_backwards as newest_first

__all__ = ["append", "newest_first"]
