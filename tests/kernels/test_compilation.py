import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, exhaustive, only_in_test_all


def compile_for(architecture, script, cache):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name(script), str(architecture)]
    done = subprocess.run(command, env=env | {"TRITON_CACHE_DIR": str(cache)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.triton
@pytest.mark.parametrize("architecture", [exhaustive(80), 90])
def test_every_kernel_compiles(architecture, tmp_path):
    """The compiler rejects code that the interpreter accepts, and it needs a process without it."""
    done = compile_for(architecture, "compile_all.py", tmp_path)
    sources = "".join(path.read_text() for path in (ROOT / "src/stoker/kernels/gpu").glob("*.py"))
    defined = re.findall(r"def (\w+_kernel)\(", sources)
    launched = {name for name in defined if architecture >= 89 or not name.startswith("_cast")}
    assert len(launched) > 40
    assert {line.rsplit(".", 1)[1] for line in done.stdout.split()} >= launched


@only_in_test_all
@pytest.mark.triton
@pytest.mark.parametrize("architecture", [86, 89, 120])
def test_the_widest_shapes_fit_the_shared_memory_of_small_cards(architecture, tmp_path):
    assert "paged._paged_attention_kernel" in compile_for(architecture, "shared_memory.py", tmp_path).stdout
