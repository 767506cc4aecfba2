"""What each method of quantisation costs one model.

    python benchmarks/measure_quality.py MODEL TEXT CALIBRATION [ROW...]

A row is a method and its options, such as `rtn,bits=8`; `calibration=no` leaves the text out. The steps are those of
`stoker quantize`, but the original runs only once for all the rows.
"""

import argparse
import time
from itertools import chain
from pathlib import Path

from stoker import hardware
from stoker.checkpoint.bundle import write_bundle
from stoker.engine.loading import placement
from stoker.interop import open_model
from stoker.quantizer.api import parse_settings, sizes
from stoker.quantizer.calibration_data import choose_texts
from stoker.quantizer.kl_eval import Predictions
from stoker.quantizer.layerwise import Placement
from stoker.quantizer.methods import quantized
from stoker.scoring.held_out import read_text
from stoker.scoring.perplexity import Windows

ROWS = [
    *("rtn,bits=8", "gptq,bits=8", "awq,bits=8", "smoothquant", "llm-int8", "fp8", "fp8,calibration=no"),
    *("none,cache_bits=8", "rtn", "gptq", "awq", "nf4"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--skip", type=int, default=0, help="windows, so as to tune on others than the table's")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--keep", type=Path, help="a folder for the models")
    given = parser.parse_intermixed_args()

    hardware.keep_freed_memory()
    source, place = open_model(given.model), Placement(*placement("auto", given.precision, "auto")[:2])
    ids = source.tokenizer.encode_array("".join(read_text(given.text, None, None)))[given.skip * given.context :]
    first = source.tokenizer.begin_id is None
    scored = Windows([ids[: given.windows * given.context + first]], 0, source.tokenizer, given.context)
    original, losses = Predictions(source, scored, place, "the original"), {}
    print(f"{scored.tokens:,} tokens in {place.dtype}")
    print("| Row | Calibration | Matrices' bytes | MB | Perplexity | Change | KL | Same top token | Quantising |")
    for row in given.rows:
        method, *pairs = row.split(",")
        options = {key: int(text) if text.isdigit() else text for key, text in (pair.split("=") for pair in pairs)}
        calibration = [given.calibration] * (options.pop("calibration", "") != "no")
        quantization, settings = parse_settings(method, options | {"context": given.context})
        text = choose_texts(source, Path(given.model), method, calibration, [given.text], settings).calibration
        start = time.process_time()
        result = quantized(source, quantization, text, settings, place)
        seconds, size = time.process_time() - start, sizes(source, result)
        if given.keep:
            write_bundle(result, given.keep / row)
        cost = Predictions(result, scored, place, row).against(original)
        losses[row], ratio = cost.loss_after - cost.loss_before, cost.perplexity_after / cost.perplexity_before
        cells = (
            *(row, f"{text.tokens if text else 0:,}", f"{size.matrix_bytes_after / size.matrix_bytes_bf16:.3f}"),
            *(f"{size.bytes_after / 1e6:.0f}", f"{cost.perplexity_before:.3f} → {cost.perplexity_after:.3f}"),
            f"{ratio - 1:+.2%} ± {100 * ratio * (cost.loss_change_stderr or 0):.2f}",
            *(f"{cost.kl_divergence:.4f}", f"{cost.top_token_agreement:.1%}", f"{seconds:.0f} CPU-s"),
        )
        print(" | ".join(chain([""], cells, [""])).strip(), flush=True)
    for row, loss in losses.items():
        if row.startswith(("gptq", "awq")) and (plain := ",".join(["rtn", *row.split(",")[1:]])) in losses:
            print(f"{row} removes {1 - loss / losses[plain]:.1%} of the {losses[plain]:.4f} nats that {plain} adds")


if __name__ == "__main__":
    main()
