"""The GPU memory and the time that quantising and scoring take, on a preset with random weights.

    python benchmarks/measure_quantize_memory.py ROW... [--preset NAME] [--tokens N]

The weights are made when they are asked for, as a stored model's are read. A row is METHOD or METHOD:LAYERS.
"""

import argparse
import time
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch

from stoker.checkpoint.bundle import Bundle
from stoker.config import preset
from stoker.model import ModelSpec, initial_weights, parameter_count, parameter_table
from stoker.quantizer.api import parse_settings
from stoker.quantizer.kl_eval import Predictions
from stoker.quantizer.layerwise import Placement
from stoker.quantizer.methods import quantized
from stoker.scoring import Windows


class Random(Mapping):
    def __init__(self, spec, device):
        self.spec, self.device, self.table = spec, device, parameter_table(spec)

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, name):
        return next(initial_weights(self.spec, 0, self.device, [name]))[1].bfloat16().cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--preset", default="llama-8b")
    parser.add_argument("--tokens", type=int, default=2**15, help="of calibration; 8,192 are scored")
    given = parser.parse_args()

    place, shape = Placement(torch.device("cuda"), torch.bfloat16), preset(given.preset)["model"] | {"init": "gpt2"}
    full, tokenizer = ModelSpec.parse(shape), SimpleNamespace(begin_id=0)
    ids = np.random.default_rng(0).integers(full.vocab_size, size=given.tokens)
    calibration, scored = (Windows([each], 0, tokenizer, 1024) for each in (ids, ids[:8192]))
    print(f"{given.preset}: {2 * parameter_count(full) / 1e9:.1f} GB in bf16; {torch.cuda.get_device_name()}")
    for row in given.rows:
        method, _, layers = row.partition(":")
        spec = ModelSpec.parse(shape | {"layers": int(layers or full.layers)})
        source, (quantization, settings) = (
            Bundle(spec, Random(spec, place.device), tokenizer),
            parse_settings(method, {}),
        )
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        result = quantized(source, quantization, calibration, settings, place)
        seconds = time.perf_counter() - start
        cost = Predictions(result, scored, place, row).against(Predictions(source, scored, place, "the original"))
        print(
            f"{method}, {spec.layers} layers: peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB, "
            f"{seconds:.1f} s to quantise, KL {cost.kl_divergence:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
