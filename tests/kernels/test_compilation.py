import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, exhaustive


@pytest.mark.triton
@pytest.mark.parametrize("architecture", [exhaustive(80), 90])
def test_every_kernel_compiles(architecture, tmp_path):
    """The compiler rejects code that the interpreter accepts, and it needs a process without it."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = [sys.executable, Path(__file__).with_name("compile_all.py"), str(architecture)]
    done = subprocess.run(script, env=env | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sources = "".join(path.read_text() for path in (ROOT / "src/stoker/kernels/gpu").glob("*.py"))
    defined, called = (set(re.findall(p, sources)) for p in (r"def (\w+)", r"(?:launch|_run)\(\s*(?:flash\.)?(\w+),"))
    launched = {name for name in defined & called if architecture >= 89 or not name.startswith("_cast")}
    assert len(launched) > 15
    assert {line.rsplit(".", 1)[1] for line in done.stdout.split()} >= launched
