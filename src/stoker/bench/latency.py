"""Latency as clients see it: the engine behind the real server, under requests of mixed lengths."""

import json
import math
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine import Engine
from stoker.errors import StokerError
from stoker.server import Server, ServerSettings

_PROMPT_TOKENS = (32, 1024)  # the fewest and the most
_OUTPUT_TOKENS = (16, 256)


def measure_latency(engine: Engine, requests: int = 256, concurrency: int = 32, seed: int = 0) -> dict[str, Any]:
    """Each of `concurrency` clients sends its next streaming request as soon as its last one ends.

    Lengths are log-uniform, and shrink to fit a short context. Prompts are random ids, so none shares a prefix,
    and the end token is ignored. A few requests go first, uncounted, to warm up. Tokens that arrive together share
    the time since the one before them, and `between_reads` is that time unshared.
    """
    if requests < 1 or concurrency < 1:
        raise StokerError("Measuring latency needs at least one request and one client.")
    rng = random.Random(seed)
    concurrency = min(concurrency, requests)
    warm_up = [_request(engine, rng, max_tokens=4) for _ in range(min(concurrency, 8))]
    bodies = [_request(engine, rng) for _ in range(requests)]
    # The clients have a process of their own, so they take none of the server's GIL. Run by path, they skip PyTorch.
    command = [sys.executable, "-I", str(Path(__file__).with_name("latency_client.py"))]
    with Server(engine, settings=ServerSettings(max_queue=concurrency, patience=3600)) as server:
        job = {"url": server.url, "concurrency": concurrency, "warm_up": warm_up, "bodies": bodies}
        clients = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    if clients.returncode:
        raise StokerError(f"A request failed while latency was measured: {clients.stderr.strip()[-600:]}")
    timings = json.loads(clients.stdout)
    return {
        "requests": requests,
        "concurrency": concurrency,
        "prompt_tokens": sum(len(body["prompt"]) for body in bodies),
        "output_tokens": timings["tokens"],
        "seconds": timings["seconds"],
        "output_tokens_per_second": timings["tokens"] / timings["seconds"],
        **_percentiles("first_token", timings["first"]),
        **_percentiles("between_tokens", timings["between"]),
        **_percentiles("between_reads", timings["pauses"]),
    }


def _request(engine: Engine, rng: random.Random, max_tokens: int = sys.maxsize) -> dict[str, Any]:
    scale = min(1.0, engine.context / (_PROMPT_TOKENS[1] + _OUTPUT_TOKENS[1]))

    def length(bounds: tuple[int, int], least: int) -> int:
        low, high = bounds
        return max(least, int(scale * math.exp(rng.uniform(math.log(low), math.log(high)))))

    return {
        "prompt": rng.choices(range(engine.tokenizer.vocab_size), k=length(_PROMPT_TOKENS, least=1)),
        "max_tokens": min(max_tokens, length(_OUTPUT_TOKENS, least=2)),
        "seed": rng.getrandbits(32),
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _percentiles(name: str, seconds: list[float]) -> dict[str, float]:
    median, tail = np.percentile(seconds or [0.0], [50, 99]) * 1000
    return {f"{name}_median_ms": float(median), f"{name}_p99_ms": float(tail)}
