"""The logits of quantised models in Stoker, against those of their exports in transformers. Both compute in fp32.

python benchmarks/measure_compressed.py TEXT MODEL... [--tokens N]
"""

import argparse
import tempfile
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import stoker
from stoker.interop.families import choose_family
from stoker.model import parameter_table
from stoker.scoring.held_out import read_text


def watch(ours, theirs):
    """A list that fills with each matrix's relative error on transformers' own inputs, where errors cannot add up."""
    errors, spec = [], ours.spec

    def compare(linear, rows, _, inputs, output):
        errors.append(((linear(inputs[0])[..., rows] - output).norm() / output.norm()).item())

    for name, info in parameter_table(spec).items():
        spans = pairwise(accumulate(info.segments, initial=0))
        for key, span in zip(choose_family(spec).tensor_names(name, spec), spans, strict=True) if info.packing else ():
            hook = partial(compare, ours.get_submodule(name.removesuffix(".weight")), slice(*span))
            theirs.get_submodule(key.removesuffix(".weight")).register_forward_hook(hook)
    return errors


@torch.no_grad()
def compared(model, text, tokens):
    ours = stoker.load(model, device="cpu", precision="fp32")
    ids = torch.tensor(ours.tokenizer.encode(text[: 16 * tokens])[: tokens + 1])
    with tempfile.TemporaryDirectory() as folder:
        out = stoker.export(model, Path(folder, "hf"))
        size = (out / "model.safetensors").stat().st_size
        theirs = AutoModelForCausalLM.from_pretrained(out, dtype="float32")
        errors = watch(ours.network, theirs)
        one, other = ours.logits(ids[:-1].tolist()), theirs(ids[None, :-1]).logits[0]
        again = stoker.load(out, device="cpu", precision="fp32").logits(ids[:-1].tolist())
    here, there = (F.cross_entropy(logits, ids[1:]).exp() for logits in (one, other))
    return (
        f"{size / 1e6:.1f} MB; largest difference {(one - other).abs().max():.2g}; same top token "
        f"{(one.argmax(1) == other.argmax(1)).float().mean():.1%}; perplexity {here:.3f} and {there:.3f}; "
        f"a matrix's error: median {torch.tensor(errors).median():.2g}, worst {max(errors):.2g}; "
        f"read back, largest difference {(one - again).abs().max():.2g}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    (text,) = read_text(options.text, 1, None)
    for model in options.models:
        print(f"{model}: {compared(model, text, options.tokens)}", flush=True)


if __name__ == "__main__":
    main()
