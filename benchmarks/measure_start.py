"""Seconds from `stoker serve MODEL` to its first token.

    python benchmarks/measure_start.py MODEL

The first start has empty caches of compiled kernels, and the second finds them filled.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from urllib.request import ProxyHandler, Request, build_opener


def start(model, caches):
    env = os.environ | {"TRITON_CACHE_DIR": f"{caches}/triton", "CUDA_CACHE_PATH": f"{caches}/cuda"}
    command, began = [sys.executable, "-m", "stoker", "serve", model, "--port", "0"], time.perf_counter()
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            url, body = server.stdout.readline().split()[-1], json.dumps({"prompt": [0], "max_tokens": 1})
            request = Request(f"{url}/v1/completions", body.encode(), {"Content-Type": "application/json"})
            assert json.load(build_opener(ProxyHandler({})).open(request))["usage"]["completion_tokens"] == 1
            return time.perf_counter() - began
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"empty caches {start(sys.argv[1], folder):.1f} s, filled {start(sys.argv[1], folder):.1f} s")
