"""What FSDP costs on one GPU: the step of each ZeRO stage, with one rank over NCCL, beside the unsharded step.

python benchmarks/measure_sharding.py [WORKLOAD] [SECONDS]

WORKLOAD is one of `stoker bench`'s, by default llama-1b. Each layout is timed for SECONDS, by default 2.
"""

import gc
import sys

import torch

from stoker.bench.workloads import Workload


def main(name="llama-1b", seconds="2"):
    unsharded = None
    for stage in range(4):  # on one device, stage 0 is the unsharded step
        result = Workload(name, {"parallel": {"zero": stage}}, float(seconds)).stoker()
        unsharded = unsharded or result
        layout = f"ZeRO {stage}" if stage else "Unsharded"
        memory = f", {result.memory_gib:.1f} GiB" if result.memory_gib else ""
        speed = unsharded.milliseconds / result.milliseconds
        print(f"{layout}: {result.milliseconds:.1f} ms a step, {speed:.1%} of the unsharded speed{memory}", flush=True)
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main(*sys.argv[1:])
