"""What several test modules share."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from forking import run_forked
from stoker.model import ModelSpec, build, parameter_table

ROOT = Path(__file__).parent.parent
# `make test-all` sets this. It adds the sweeps of which CI runs a sample, and starts every command afresh.
EXHAUSTIVE = bool(os.environ.get("STOKER_TEST_ALL"))
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
# Triton's interpreter is wrong in bf16, so fp16 stands in for it on a CPU.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}

GPT2 = {"norm": "layernorm", "positions": "learned", "activation": "gelu", "bias": True, "tied_head": True}
SPECS = {
    "gpt2": GPT2,
    "gpt2-grouped-relu2-untied": GPT2 | {"kv_heads": 2, "activation": "relu2", "bias": False, "tied_head": False},
    "llama": {},
    "llama-grouped-tied-bias": {"kv_heads": 2, "tied_head": True, "bias": True},
    "llama-3": {
        "kv_heads": 1,
        "head_size": 16,
        "rope_base": 500_000.0,
        "rope_scaling": {"factor": 8.0, "original_context": 64},
    },
    "qk-norm": {"qk_norm": True, "kv_heads": 2},
    "window": {"qk_norm": True, "window": 5},
    "relu2": {"activation": "relu2"},
    "mixed": {"positions": "learned", "qk_norm": True, "bias": True},  # which no transformers class computes
}
SWITCH = {"count": 4, "active": 1, "capacity": 1.0}
DEEPSEEK = {"count": 8, "active": 3, "hidden": 16, "shared": 2, "scores": "sigmoid", "scale": 2.5, "bias_step": 0.01}
KINDS = {  # the layers beyond a dense transformer's
    "latent": {"mixers": "latent", "latent": {"q_rank": 12, "kv_rank": 10}},
    "linear": {"mixers": "linear"},
    "s4": {"mixers": "s4", "ssm": {"modes": 4}},
    "mamba": {"mixers": "mamba", "feed_forwards": "none", "positions": "none", "ssm": {"modes": 4}},
    "mamba2": {"mixers": "mamba2", "feed_forwards": "none", "positions": "none", "ssm": {"modes": 4, "groups": 2}},
    "rwkv": {"mixers": "rwkv", "feed_forwards": "rwkv", "embedding_norm": True} | GPT2 | {"positions": "none"},
    "mixtral": {"kv_heads": 2, "experts": {"count": 4, "hidden": 24}},
    "switch": {"activation": "relu2", "feed_forwards": "dense,experts", "experts": SWITCH},
    "deepseek": {"mixers": "latent", "latent": {"q_rank": 12, "kv_rank": 10}, "experts": DEEPSEEK},
    "extras": {"kv_heads": 2, "qk_norm": True, "value_embeddings": True, "head_gates": True, "conv_taps": 4},
    "ngrams": {"value_embeddings": [True], "embedding_skips": True, "ngram_rows": 101, "ngram_order": 3},
    "hybrid": {"layers": 4, "mixers": "mamba2,attention,latent", "feed_forwards": "none,dense", "ssm": {"modes": 4}},
}


only_in_test_all = pytest.mark.skipif(not EXHAUSTIVE, reason="runs in `make test-all`")


def exhaustive(*case):
    """A case for `parametrize` that only `make test-all` runs."""
    return pytest.param(*case, marks=only_in_test_all)


def small_spec(name, **changes):
    sizes = {"vocab_size": 67, "context": 24, "layers": 2, "width": 32, "heads": 4}
    return ModelSpec.parse(sizes | (SPECS | KINDS)[name] | changes)


def random_weights(spec, seed=0):
    """Weights with no zeros or ones, which would hide a misplaced tensor."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(info.shape, generator=generator) * 0.2 + (info.role == "gain")
        for name, info in parameter_table(spec).items()
    }


def random_model(spec, device="cpu", dtype=torch.float32):
    return build(spec, {name: w.to(device, dtype) for name, w in random_weights(spec).items()}).eval()


def assert_near(actual, expected, tolerance, name=""):
    """The error's norm relative to the expected value's. NaN never passes."""
    assert actual.shape == expected.shape, name
    actual, expected = actual.detach().double(), expected.detach().double().to(actual.device)
    error = (actual - expected).norm() / expected.norm().clamp(min=1e-12)
    assert error <= tolerance, f"{name}: relative error {error:.2e}"


def prose(seed, sentences):
    """Text with a little structure to learn."""
    pick = random.Random(seed).choice
    who = ["The stoker", "A fireman", "Old Zoë", "The engine", "Her brother", "Nobody"]
    does = ["feeds", "watches", "forgets", "polishes", "counts", "hears"]
    what = ["the boiler", "a gauge", "the night train", "every valve", "the café lamp", "wet coal"]
    ends = [". ", ". ", ".\n", "!\n", " twice. ", " at dawn.\n\n"]
    return "".join(f"{pick(who)} {pick(does)} {pick(what)}{pick(ends)}" for _ in range(sentences))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_jsonl(path, texts):
    return write_rows(path, [{"text": text} for text in texts])


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}


def outcome(run, *more):
    """The files that a run must end with, however often it was interrupted."""
    names = ["latest/model.safetensors", "latest/optimizer.safetensors", "metrics.jsonl", *more]
    return [(run / name).read_bytes() for name in names]


def events(run, kind):
    return [event for event in read_jsonl(run / "events.jsonl") if event["event"] == kind]


def command(*arguments):
    return [sys.executable, "-m", "stoker", *map(str, arguments)]


def run_cli(*arguments, fresh=False, **options):
    """The command runs in a fork (see forking.py) unless it is to be `fresh` or has options for `subprocess.run`."""
    if not (fresh or options or EXHAUSTIVE or GPU):
        return run_forked(command(*arguments))
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=600, **options)
