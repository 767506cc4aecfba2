"""Real llama.cpp as an oracle. Its programs score only parts of a text, so its library is called, in a process apart.

python llama_cpp_oracle.py REQUESTS.json ANSWERS.json
"""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path

import numpy as np


def library_path():
    """The library that the programs on the PATH use."""
    if program := shutil.which("llama-perplexity"):
        folder = Path(program).resolve().parent
        found = [*folder.glob("libllama.*"), *folder.parent.glob("lib/libllama.*")]
        return next((path for path in found if path.suffix in (".so", ".dylib")), None)
    return None


def ask(*requests):
    """A request has a `model` file, and `texts` to encode or `windows` of ids to run, with `logits` or without."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("requests.json", "answers.json")]
        files[0].write_text(json.dumps(requests, default=os.fspath))
        done = subprocess.run([sys.executable, __file__, *files], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(files[1].read_text())


@contextmanager
def serving(model):
    """Yields a function that posts to llama-server, which alone runs a chat template as users have it run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with direct.open(request, timeout=120) as reply:
            return json.load(reply)

    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline"]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    post("tokenize", content="")
                    break
                time.sleep(0.05)
            log.seek(0)
            assert server.poll() is None, log.read().decode(errors="replace")[-3000:]
            yield post
        finally:
            server.kill()


class Options(ctypes.Structure):
    """Room for a model's or a context's options, whose fields differ between releases after a context's first three."""

    _fields_ = [("words", ctypes.c_uint32 * 128)]


class Batch(ctypes.Structure):
    _fields_ = [
        ("size", c_int32),
        ("tokens", c_void_p),
        *((name, c_void_p) for name in ("embeddings", "positions", "counts", "sequences", "outputs")),
    ]


SIGNATURES = {
    "model_default_params": [Options],
    "context_default_params": [Options],
    "model_load_from_file": [c_void_p, c_char_p, Options],
    "init_from_model": [c_void_p, c_void_p, Options],
    "model_get_vocab": [c_void_p, c_void_p],
    "vocab_n_tokens": [c_int32, c_void_p],
    "vocab_is_eog": [c_bool, c_void_p, c_int32],
    "tokenize": [c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool],
    "token_to_piece": [c_int32, c_void_p, c_int32, c_char_p, c_int32, c_int32, c_bool],
    "set_n_threads": [None, c_void_p, c_int32, c_int32],
    "get_memory": [c_void_p, c_void_p],
    "memory_clear": [None, c_void_p, c_bool],
    "decode": [c_int32, c_void_p, Batch],
    "get_logits": [POINTER(c_float), c_void_p],
    "free": [None, c_void_p],
    "model_free": [None, c_void_p],
}


def answer(llama, model, texts=(), windows=(), logits=False):
    loaded = llama.llama_model_load_from_file(os.fsencode(model), llama.llama_model_default_params())
    assert loaded, f"llama.cpp did not load {model}"
    vocab = llama.llama_model_get_vocab(loaded)
    size, piece, pieces = llama.llama_vocab_n_tokens(vocab), ctypes.create_string_buffer(4096), []
    for token in range(size):
        length = llama.llama_token_to_piece(vocab, token, piece, len(piece), 0, True)
        pieces.append(piece.raw[:length].hex())
    found = {"pieces": pieces, "stops": [token for token in range(size) if llama.llama_vocab_is_eog(vocab, token)]}
    found |= {"ids": [], "nats": [], "logits": []}
    for data in (text.encode() for text in texts):
        ids = np.empty(3 * len(data) + 8, np.int32)
        count = llama.llama_tokenize(vocab, data, len(data), ids.ctypes.data, len(ids), True, False)
        found["ids"].append(ids[:count].tolist())
    if windows:
        options = llama.llama_context_default_params()
        options.words[:3] = [max(map(len, windows))] * 3  # the context, and the two sizes of a batch
        context = llama.llama_init_from_model(loaded, options)
        llama.llama_set_n_threads(context, 1, 1)
        for window in windows:
            ids, outputs = np.array(window, np.int32), np.ones(len(window), np.int8)
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            batch = Batch(len(ids) - 1, ids.ctypes.data, outputs=outputs.ctypes.data)
            assert llama.llama_decode(context, batch) == 0
            rows = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(ids) - 1, size))
            peaks = rows.max(1)
            totals = peaks + np.log(np.exp(rows - peaks[:, None]).sum(1, dtype=np.float64))
            found["nats"].append((totals - rows[np.arange(len(rows)), ids[1:]]).tolist())
            found["logits"].append(rows.tolist() if logits else None)
        llama.llama_free(context)
    llama.llama_model_free(loaded)
    return found


def main(requests, answers):
    llama = ctypes.CDLL(library_path())
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(llama, f"llama_{name}")
        function.restype, function.argtypes = result, arguments
    llama.llama_backend_init()
    Path(answers).write_text(json.dumps([answer(llama, **each) for each in json.loads(Path(requests).read_text())]))


if __name__ == "__main__":
    main(*sys.argv[1:])
