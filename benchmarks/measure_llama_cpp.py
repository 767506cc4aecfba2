"""A model's token ids and perplexity in Stoker and in llama.cpp, whose programs must be on the PATH.

    python benchmarks/measure_llama_cpp.py MODEL TEXT [ROW...] [--context N] [--windows N] [--ids TEXT...]

Every token of each window is scored, in the windows of `stoker eval`. A row is `stoker`; f16, q8_0 or q4_0, as
Stoker exports them; or, in capitals, a type that llama-quantize makes of the F16 file, such as Q4_K_M.
"""

import argparse
import math
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import torch

import stoker
from stoker.scoring.held_out import read_text
from stoker.scoring.perplexity import Windows

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from llama_cpp_oracle import ask


def described(file):
    tensors = gguf.GGUFReader(file).tensors
    matrices = [tensor for tensor in tensors if tensor.name.startswith("blk.") and len(tensor.shape) == 2]
    weights, types = sum(tensor.n_elements for tensor in matrices), Counter()
    for tensor in matrices:
        types[tensor.tensor_type.name] += tensor.n_elements / weights
    embedding = next(tensor for tensor in tensors if tensor.name == "token_embd.weight")
    return (
        f"{file.stat().st_size / 1e6:.1f} MB; blocks {8 * sum(t.n_bytes for t in matrices) / weights:.2f} bits a weight"
        f" ({', '.join(f'{share:.0%} {name}' for name, share in types.most_common())});"
        f" embedding {embedding.tensor_type.name}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("rows", nargs="*", default=["stoker", "f16", "q8_0", "q4_0"])
    parser.add_argument("--context", type=int)
    parser.add_argument("--windows", type=int, help="only the first so many")
    parser.add_argument("--ids", nargs="*", default=[], help="more text, on which only the ids are compared")
    options = parser.parse_intermixed_args()

    model, texts = stoker.load(options.model, device="cpu"), read_text(options.text, None, None)
    tokenizer, context = model.tokenizer, options.context or model.network.spec.context
    windows = Windows.of_texts(texts, tokenizer, context)
    batches = windows.batches(1)[: options.windows]
    pairs = [windows.tensors(batch, torch.device("cpu")) for batch in batches]
    rows = [[tokens[0, 0].item(), *targets[0].tolist()] for tokens, targets in pairs]
    scored = sum(len(row) - 1 for row in rows)
    print(f"{len(rows):,} windows, {scored:,} scored tokens")

    with tempfile.TemporaryDirectory() as folder:
        half = stoker.export(options.model, Path(folder, "half.gguf"), type="f16")
        for source in [options.text, *options.ids]:
            documents = read_text(source, None, None)
            (answer,) = ask({"model": half, "texts": documents})
            ours = [tokenizer.prompt_prefix + tokenizer.encode_array(text).tolist() for text in documents]
            same = sum(one == other for one, other in zip(ours, answer["ids"], strict=True))
            print(f"{Path(source).name}: the same ids in {same:,} of {len(ours):,} documents", end=" ")
            print(f"({sum(map(len, ours)):,} tokens)", flush=True)
        for name in options.rows:
            if name == "stoker":
                nats = windows.nats(model.transformer.summed_loss, torch.device("cpu"), batches)
                print(f"Stoker: {math.exp(nats / scored):.4f}")
                continue
            file = Path(folder, f"{name}-{name.isupper()}.gguf")
            if name.isupper():
                subprocess.run(["llama-quantize", half, file, name, "1"], check=True, capture_output=True)
            else:
                stoker.export(options.model, file, type=name)
            (answer,) = ask({"model": file, "windows": rows})
            print(f"{name}: {math.exp(np.concatenate(answer['nats']).mean()):.4f}; {described(file)}", flush=True)


if __name__ == "__main__":
    main()
