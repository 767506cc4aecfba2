import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from stoker.cli import demo
from support import ROOT


@pytest.fixture
def listener(tmp_path, monkeypatch):
    """A loopback port that refuses connections, or, once it listens, accepts them and says nothing."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("STOKER_DEMO_URL", f"http://127.0.0.1:{port.getsockname()[1]}/input.txt")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield port


def test_the_download_is_checked_and_cached(listener, story, monkeypatch, capsys):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=story.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("STOKER_DEMO_URL", f"http://127.0.0.1:{server.server_port}/{story.name}")
        assert demo.demo_text().name == "python-manual.txt"
        assert "does not match its checksum" in capsys.readouterr().err
        monkeypatch.setattr(demo, "SHA256", hashlib.sha256(story.read_bytes()).hexdigest())
        assert demo.demo_text().read_bytes() == story.read_bytes()
        server.shutdown()
    assert demo.demo_text().read_bytes() == story.read_bytes()


def test_a_silent_network_is_given_up_on(listener, monkeypatch, capsys):
    listener.listen()
    monkeypatch.setattr(demo, "_ANSWER_SECONDS", 0.1)
    assert demo.demo_text().stat().st_size > 200_000
    assert "did not answer" in capsys.readouterr().err


def test_the_checksum_is_tiny_shakespeares(shared_data):
    assert hashlib.sha256((shared_data / "tinyshakespeare.txt").read_bytes()).hexdigest() == demo.SHA256


def test_the_demo_runs_offline_from_an_installed_wheel(listener, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", tmp_path, ROOT], check=True)
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--no-index", "--target", site, *tmp_path.glob("*.whl")], check=True)
    assert (site / "stoker/config/presets/tiny.toml").is_file()
    arguments = [sys.executable, site / "bin/stoker", "demo", "--time", "2s", "--json"]
    others = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != str(ROOT / "src")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *others])}
    done = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith(b"warning: Cannot download Tiny Shakespeare")
    assert json.loads(done.stdout)["sample"]
    assert (tmp_path / "stoker-demo" / "run.json").is_file()
