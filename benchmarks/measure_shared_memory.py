"""The shared memory that each kernel needs at its widest shapes, with no GPU.

    python benchmarks/measure_shared_memory.py ARCHITECTURE [PART...]

ARCHITECTURE is a compute capability, such as 89. The parts are in tests/kernels/shared_memory.py.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "kernels"))

from shared_memory import main

if __name__ == "__main__":
    main()
