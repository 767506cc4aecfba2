"""Runs a function of a test module or of a script on real ranks, and brings back what each rank returns."""

import json
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from forking import forked_ranks
from stoker.parallel.launch import launch

TESTS = Path(__file__).resolve().parent.parent


def on_ranks(count, function, *arguments, gpu=False):
    """`function(ranks, *arguments)` on each rank. Arguments and results are JSON."""
    file, name = Path(function.__code__.co_filename).resolve(), function.__name__
    root = TESTS if file.is_relative_to(TESTS) else file.parent
    module = ".".join(file.relative_to(root).with_suffix("").parts)  # pytest's own name for it cannot be imported
    arguments = json.loads(json.dumps(arguments, default=str))
    environment = {"OMP_NUM_THREADS": "1"}
    if not gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    # A fork may inherit from its server that there is no GPU, so ranks that need one start afresh.
    start = nullcontext() if gpu else forked_ranks()
    with TemporaryDirectory() as folder, patch.dict(os.environ, environment), start:

        def call(ranks):
            sys.path[:0] = [str(root), str(TESTS)]
            result = getattr(import_module(module), name)(ranks, *arguments)
            Path(folder, str(ranks.rank)).write_text(json.dumps(result))

        launch(call, count, patience=300)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]
