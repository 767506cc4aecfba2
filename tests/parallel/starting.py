"""Runs a function of a test module or of a script on real ranks, and brings back what each rank returns."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from forking import forked_ranks
from stoker.parallel.launch import launch, run_rank

TESTS = Path(__file__).resolve().parent.parent


def on_ranks(count, function, *arguments):
    """`function(ranks, *arguments)` on each rank. Arguments and results are JSON."""
    file = Path(function.__code__.co_filename).resolve()
    root = TESTS if file.is_relative_to(TESTS) else file.parent
    path = os.pathsep.join(map(str, [root, TESTS, TESTS.parent / "src"]))
    environment = {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with TemporaryDirectory() as folder, patch.dict(os.environ, environment), forked_ranks():
        module = ".".join(file.relative_to(root).with_suffix("").parts)
        call = [module, function.__name__, arguments, folder]
        launch("parallel.starting", [json.dumps(call, default=str)], count, 0, print, patience=300)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]


def main(ranks):
    module, name, arguments, folder = json.loads(sys.argv[1])
    result = getattr(import_module(module), name)(ranks, *arguments)
    Path(folder, str(ranks.rank)).write_text(json.dumps(result))


if __name__ == "__main__":
    run_rank(main, patience=300)
