import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT


@pytest.mark.triton
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture, tmp_path):
    """The compiler rejects code that the interpreter accepts, and it needs a process without it."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = [sys.executable, Path(__file__).with_name("compile_all.py"), str(architecture)]
    done = subprocess.run(script, env=env | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    launched = {
        f"stoker.kernels.gpu.{path.stem}.{name}"
        for path in (ROOT / "src/stoker/kernels/gpu").glob("*.py")
        for name in re.findall(r"launch\(\s*(_\w+)", path.read_text())
    }
    assert len(launched) > 10
    assert set(done.stdout.split()) == launched
