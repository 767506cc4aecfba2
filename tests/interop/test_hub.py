"""Hub names, through the real client and a stand-in for the hub on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from stoker import StokerError
from stoker.interop import open_model

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        api, name, rest = re.match(r"(/api/models)?/([^/]+/[^/?]+)/?([^?]*)", self.path).groups()
        folder, self.server.paths = self.server.models.get(name), [*self.server.paths, self.path]
        if name == "owner/gated":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if self.command == "HEAD" and next(self.server.probes) == self.server.busy_at:
            return self.reply(503)
        if self.command == "GET" and self.server.paths.count(self.path) <= self.server.busy_requests:
            return self.reply(503)
        if self.server.fails(self.path):
            return self.reply(403)
        if folder is None:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        tags = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if api:
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": tags[file]} for file in files]
            info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(tree if rest.startswith("tree") else info).encode())
        if (file := rest.split("/")[-1]) not in files:
            return self.reply(404, headers={} if self.server.mirror else {"X-Error-Code": "EntryNotFound"})
        self.server.asked.add(file)
        return self.reply(200, files[file], {"ETag": tags[file]})

    do_HEAD = do_GET

    def log_message(self, *args):
        """Leaves stderr to the client."""

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.asked, server.paths = {}, set(), []
        server.fails, server.mirror = lambda path: False, False
        server.probes, server.busy_at, server.busy_requests = count(), None, 0
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "sharded"), [("owner/model", True), ("gpt2", False)])
def test_a_download_takes_only_what_it_needs_and_serves_offline(name, sharded, hub, edited, monkeypatch, capsys):
    folder = hub.models["owner/model"] = hub.models["openai-community/gpt2"] = edited("qwen3", sharded)
    needed, local = {path.name for path in folder.iterdir()}, open_model(folder)
    for file in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "vocab.json"):
        (folder / file).write_text(file)
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        fetched = open_model(name)
        torch.testing.assert_close(dict(fetched.weights), dict(local.weights), atol=0, rtol=0)
        assert fetched.tokenizer.chat_template == local.tokenizer.chat_template
        assert fetched.tokenizer.stop_ids == local.tokenizer.stop_ids
    assert hub.asked == needed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    capsys.readouterr()
    hub.paths = []
    open_model(name)
    assert not capsys.readouterr().err
    assert all(path.endswith("/config.json") for path in hub.paths)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_partly_filled_cache_is_completed_when_the_listing_fails(mirror, hub, edited):
    folder = hub.models["owner/model"] = edited("qwen3", True)
    hf_hub_download("owner/model", "tokenizer.json")
    hub.fails, hub.mirror = lambda path: "/tree/" in path, mirror
    torch.testing.assert_close(dict(open_model("owner/model").weights), dict(open_model(folder).weights))
    assert hub.asked == {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_file_that_fails_to_download_is_not_taken_for_absent(file, hub, edited):
    folder = hub.models["owner/model"] = edited("llama3")
    for fails in (lambda path: path.endswith(f"/{file}"), lambda path: True):
        hub.fails = fails
        with pytest.raises(StokerError, match=r"hub did not give it: .*403"):
            open_model("owner/model")
    for fails in (lambda path: False, lambda path: True):
        hub.fails = fails
        torch.testing.assert_close(dict(open_model("owner/model").weights), dict(open_model(folder).weights))


def test_a_download_survives_a_503_on_any_one_probe(hub, saved, tmp_path, monkeypatch):
    folder = hub.models["owner/model"] = saved("llama3")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    open_model("owner/model")
    for busy_at in range(next(hub.probes)):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"cache-{busy_at}"))
        hub.probes, hub.asked, hub.busy_at = count(), set(), busy_at
        assert open_model("owner/model").tokenizer.chat_template
        assert hub.asked == {path.name for path in folder.iterdir()}


def test_a_503_on_the_bytes_of_a_file_is_retried_but_not_for_ever(hub, saved, monkeypatch):
    folder = hub.models["owner/model"] = saved("llama3")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.busy_requests = 1000
    with pytest.raises(StokerError, match=r"hub did not give it: .*503"):
        open_model("owner/model")
    hub.paths, hub.busy_requests = [], 4
    torch.testing.assert_close(dict(open_model("owner/model").weights), dict(open_model(folder).weights))


def test_another_architecture_is_refused_before_its_weights_download(hub, edited):
    hub.models["owner/model"] = edited("llama2", config={"model_type": "phi3"})
    with pytest.raises(StokerError, match="owner/model is a model of type 'phi3'"):
        open_model("owner/model")
    assert hub.asked == {"config.json"}


def test_models_that_the_hub_does_not_give(hub, edited, tmp_path, monkeypatch):
    folder = hub.models["owner/pickled"] = edited("llama2")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.models["owner/gguf"] = tmp_path / "gguf"
    hub.models["owner/gguf"].mkdir()
    for name, cause in [
        ("owner/gated", "owner/gated needs a login"),
        ("owner/absent", "no public model of that name"),
        ("owner/pickled", "only as safetensors"),
        ("owner/gguf", "owner/gguf has no config.json"),
    ]:
        with pytest.raises(StokerError, match=cause):
            open_model(name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StokerError, match="owner/other is not a folder here, and the Hugging Face hub did not give it"):
        open_model("owner/other")


def test_a_mistyped_folder_is_not_sought_on_the_hub(hub, tmp_path, monkeypatch):
    (tmp_path / "runs" / "story").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StokerError, match=r"does not exist\. Did you mean runs.story"):
        open_model("runs/stroy")


@pytest.mark.parametrize("left_over", [None, {}, {"quantization_config": {"load_in_4bit": True}}])
def test_an_adapter_on_the_hub_brings_its_base(left_over, hub, edited, tmp_path, monkeypatch):
    hub.models["owner/model"], folder = edited("llama3"), tmp_path / "lora"
    hub.models["owner/lora"] = folder
    folder.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "owner/model", "r": 1, "lora_alpha": 2, "revision": "v2"}
    if left_over is not None:
        (folder / "tokenizer.json").write_bytes((hub.models["owner/model"] / "tokenizer.json").read_bytes())
        of_base = json.loads((hub.models["owner/model"] / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(of_base | left_over))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module, name = "base_model.model.model.layers.0.mlp.down_proj", "blocks.0.feed_forward.down.weight"
    factors = {f"{module}.lora_A.weight": torch.ones(1, 48), f"{module}.lora_B.weight": torch.ones(32, 1)}
    save_file(factors, folder / "adapter_model.safetensors")
    adapted = open_model("owner/lora")
    assert "/owner/model/resolve/v2/config.json" in hub.paths
    assert not any("owner/model" in path and "main" in path for path in hub.paths)
    torch.testing.assert_close(adapted.weights[name], open_model("owner/model").weights[name] + 2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(open_model("owner/lora").weights[name], adapted.weights[name])
