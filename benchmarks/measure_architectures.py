"""The speed and the loss of each architecture.

    python benchmarks/measure_architectures.py DATA WORK [TIME [NAME...]]

DATA holds the public test data, and WORK gets the runs. Each architecture trains on the corpus for TIME.
"""

import gc
import sys
import time
from pathlib import Path

import torch

import stoker
from stoker.engine.kv_cache import cache_bytes_per_token, state_bytes_per_sequence

GPU = torch.cuda.is_available()
SIZE = {"layers": 6, "width": 384, "context": 1024} if GPU else {"layers": 2, "width": 64, "context": 64}
SHARED = {"train.batch_size": 32, "eval.samples": 0, "eval.every_steps": "1M", "report.tensorboard": False}
STACKED = {"layers": 2 * SIZE["layers"], "feed_forwards": "none", "positions": "none"}  # about as many weights
RWKV = {"positions": "none", "activation": "relu2", "norm": "layernorm", "bias": True, "embedding_norm": True}
ARCHITECTURES = {
    "attention": {},
    "experts": {"experts": {"count": 8, "hidden": 512}},  # a token uses as many weights as in the dense model
    "latent": {"mixers": "latent", "latent": {"kv_rank": 96, "rope_size": 32}},
    "linear": {"mixers": "linear"},
    "s4": {"mixers": "s4", "positions": "none"},
    "mamba": {"mixers": "mamba"} | STACKED,
    "mamba2": {"mixers": "mamba2"} | STACKED,
    "rwkv": {"mixers": "rwkv", "feed_forwards": "rwkv"} | RWKV,
    "hybrid": {"mixers": "mamba2,attention,mamba2" if GPU else "mamba2,attention"},
}
LENGTHS = (1024, 65536) if GPU else (16, 256)
TOKENS = 256 if GPU else 16


def decode(engine, requests, prompt):
    """Seconds for each step after the first token, and the most memory above the engine's own in those steps."""
    for number in range(requests):
        ids = [(7 * number + at) % 200 for at in range(prompt)]
        engine.add(ids, temperature=0, max_tokens=TOKENS + 8, ignore_end=True)
    started = set()
    while len(started) < requests:
        started |= {delta.request for delta in engine.step() if delta.tokens}
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    for _ in range(TOKENS - 8):
        engine.step()
    seconds = (time.perf_counter() - start) / (TOKENS - 8)
    while engine.busy:
        engine.step()
    return seconds, GPU and torch.cuda.max_memory_allocated() / 2**20


def check(engine, loaded):
    """The engine's steps against one pass over the whole text, with trained weights and in the device's precision."""
    (written,) = engine.generate(
        "The old man said", max_tokens=60, temperature=0.8, seed=0, logprobs=0, ignore_end=True
    )
    ids = engine.encode("The old man said") + written.tokens
    whole = loaded.logits(ids)[-61:-1].float().log_softmax(1).cpu()[range(60), written.tokens]
    worst = (whole - torch.tensor([each.logprob for each in written.logprobs])).abs().max()
    print(f"Log-probabilities differ by at most {worst:.3f} on {written.text!r}", file=sys.stderr)


def measure(name, data, work, budget):
    model = SIZE | {"dropout": 0.0, "tied_head": False} | ARCHITECTURES[name]
    run = stoker.train(work / "data", work / name, time=budget, settings=SHARED | {"model": model})
    score = stoker.evaluate(run.path, text=data / "corpus_heldout.jsonl.xz", context=SIZE["context"])
    loaded = stoker.load(run.path)
    spec, lengths = loaded.transformer.spec, LENGTHS
    # Speed does not depend on what a position means, so attention too is timed past the length that it knows.
    loaded.transformer.spec = spec.model_copy(update={"context": max(lengths) + TOKENS + 8})
    settings = {"max_sequences": 64, "prefix_cache": False, "cache_tokens": 2 * max(lengths) + 64 * (TOKENS + 32)}
    engine = stoker.Engine(loaded, settings={"engine": settings})
    check(engine, loaded)
    batch, _ = decode(engine, 64, 8)
    (near, near_memory), (far, far_memory) = (decode(engine, 1, length) for length in lengths)
    sizes = [(state_bytes_per_sequence(spec) + n * cache_bytes_per_token(loaded.transformer)) / 2**20 for n in lengths]
    cells = [name, f"{run.parameters / 1e6:.1f}M", f"{run.train_seconds:.1f}", f"{score.bits_per_byte:.3f}"]
    cells += [f"{run.tokens_per_second / 1e3:,.0f}k", f"{64 / batch / 1e3:.1f}k", f"{1e3 * near:.3f} / {1e3 * far:.3f}"]
    return [*cells, f"{sizes[0]:.2f} / {sizes[1]:.2f}", f"{near_memory:,.0f} / {far_memory:,.0f}"]


if __name__ == "__main__":
    data, work, budget = Path(sys.argv[1]), Path(sys.argv[2]), (sys.argv[3:] or ["10s"])[0]
    if not (work / "data").exists():
        stoker.prepare(data / "corpus", work / "data", vocab_size=8192)
    print(
        "| Architecture | Parameters | Seconds | Bits per byte | Training, tokens/s | Decoding 64, tokens/s "
        f"| One request, ms a token after {LENGTHS} | Its cache, MiB | The GPU's peak, MiB |\n" + "|---" * 9 + "|"
    )
    for name in sys.argv[4:] or ARCHITECTURES:
        print("|", " | ".join(measure(name, data, work, budget)), "|", flush=True)
        gc.collect()
