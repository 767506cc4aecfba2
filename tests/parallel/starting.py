"""Runs a function of a module in this folder on real ranks, and brings back what each rank returns."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from stoker.parallel.launch import launch, run_rank

HERE = Path(__file__).parent


def on_ranks(count, function, *arguments):
    """`function(ranks, *arguments)` on each rank. Arguments and results are JSON."""
    path = os.pathsep.join(map(str, [HERE, HERE.parent, HERE.parent.parent / "src"]))
    environment = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as folder, patch.dict(os.environ, environment):
        call = [Path(function.__code__.co_filename).stem, function.__name__, arguments, folder]
        launch("starting", [json.dumps(call, default=str)], count, 0, print, patience=300)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]


def main(ranks):
    module, name, arguments, folder = json.loads(sys.argv[1])
    result = getattr(import_module(module), name)(ranks, *arguments)
    Path(folder, str(ranks.rank)).write_text(json.dumps(result))


if __name__ == "__main__":
    run_rank(main, patience=300)
