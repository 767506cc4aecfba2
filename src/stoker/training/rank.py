"""The program of each rank that `--devices` starts."""

import json
import sys

from stoker.messages import log
from stoker.parallel.launch import run_rank
from stoker.training.worker import Job

if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    log.setLevel(job.log_level)
    run_rank(job.execute, job.settings["parallel"]["patience"])
