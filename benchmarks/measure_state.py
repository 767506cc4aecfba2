"""Each rank's bytes for each parameter in bf16 with AdamW.

python benchmarks/measure_state.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from parallel.census import all_stages, paper
from parallel.starting import on_ranks
from stoker.model import parameter_count
from stoker.training.settings import RunSettings

if __name__ == "__main__":
    model = {"vocab_size": 1024, "layers": 8, "width": 256, "context": 8}
    print(f"{parameter_count(RunSettings.parse({'model': model}).model):,} parameters; the fullest rank")
    for count in (2, 4):
        for stage, each in enumerate(zip(*on_ranks(count, all_stages, model), strict=True)):
            figures = ", ".join(f"{key} {max(rank[key] for rank in each):.3f}" for key in each[0])
            print(f"{count} ranks, ZeRO {stage}: paper {paper(stage, count):.3f}, {figures}")
