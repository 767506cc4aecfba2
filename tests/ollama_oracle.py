"""Real Ollama as an oracle, on loopback, with its cloud features off and a home of its own."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress


class Ollama:
    def __init__(self, address, environment):
        self._address, self._environment = address, environment

    def post(self, path, **body):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(f"http://{self._address}/api/{path}", json.dumps(body).encode())
        with direct.open(request, timeout=120) as reply:
            return json.load(reply)

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", modelfile]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr[-3000:]


@contextmanager
def running(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            assert server.poll() is None, (home / "log").read_text(errors="replace")[-3000:]
            yield Ollama(address, environment)
        finally:
            server.terminate()  # which lets it stop the processes that run its models
