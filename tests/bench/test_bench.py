import json
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from stoker import StokerError
from stoker.bench import bench, measure, peers
from stoker.bench.measure import Result, Roofline
from stoker.bench.report import Report, Untimed
from stoker.bench.workloads import Workload
from stoker.model import trained_count
from support import GPU, run_cli

SMALL = {"train": {"batch_size": 2, "device": "cpu"}}


def test_a_workload_is_timed_beside_transformers():
    done = run_cli(
        "bench", "tiny", "--seconds", 0, "--set", "train.batch_size=2", "--set", "train.device=cpu", "--json"
    )
    report = json.loads(done.stdout)
    ours, theirs = report["results"]
    assert (ours["by"], theirs["by"]) == ("stoker", "transformers")
    for result in (ours, theirs):
        assert result["tokens_per_second"] * result["milliseconds"] / 1000 == pytest.approx(2 * 64)
    assert [(entry["by"], entry["reason"]) for entry in report["untimed"]] == [
        ("transformers + torch.compile", "timed only on a CUDA GPU"),
        ("transformers + Liger", "timed only on a CUDA GPU"),
    ]


@pytest.mark.parametrize(
    ("error", "said"),
    [(torch.OutOfMemoryError("CUDA"), "it ran out of memory"), (KeyError("x"), "it failed with KeyError: 'x'")],
)
def test_a_peer_that_fails_costs_only_its_own_result(monkeypatch, error, said):
    real = Workload.peer

    def peer(self, name):
        if name == peers.COMPILE:
            raise error
        return real(self, name)

    monkeypatch.setattr(Workload, "peer", peer)
    monkeypatch.setattr(Workload, "obstacle", lambda self, name: None)
    report = bench("tiny", SMALL, ["torch.compile", "transformers"], seconds=0)
    assert [result.by for result in report.results] == ["stoker", "transformers"]
    assert f"No result for transformers + torch.compile (tiny): {said}." in report.as_table()


@pytest.mark.parametrize("window", [0, 16])
def test_the_compiled_peer_has_a_mask_only_for_a_window(monkeypatch, window):
    """Any mask keeps PyTorch from its flash attention, which would flatter Stoker."""
    calls = []

    def record(graph, _):
        calls.extend(node.kwargs for node in graph.graph.nodes if "scaled_dot_product_attention" in str(node.target))
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record))
    Workload("tiny", SMALL | {"model": {"window": window, "layers": 1}}, 0).peer(peers.COMPILE)
    assert {(call["attn_mask"] is None, call["is_causal"]) for call in calls} == {(not window, not window)}


def test_stokers_own_failure_is_raised(monkeypatch):
    monkeypatch.setattr(Workload, "stoker", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bench("tiny", SMALL)


def test_a_full_gpu_is_no_traceback(monkeypatch):
    monkeypatch.setattr(Workload, "stoker", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(StokerError, match="too little free memory"):
        bench("tiny", SMALL, [], seconds=0)


def test_a_peer_without_the_model_or_the_package_says_so(monkeypatch):
    pytest.importorskip("liger_kernel")

    def obstacle(name, model, peer):
        workload = Workload(name, SMALL | {"model": model}, 0)
        workload.device = torch.device("cuda")
        return workload.obstacle(peer)

    assert obstacle("tiny", {}, peers.LIGER) is None
    assert obstacle("shakespeare", {}, peers.LIGER) == "Liger has no patch for GPT2LMHeadModel"
    assert "no such model" in obstacle("tiny", {"norm": "layernorm"}, peers.COMPILE)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert obstacle("tiny", {}, peers.LIGER) == "not installed (pip install liger-kernel)"


def test_choosing_peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert peers.choose(None, peers.EVERYWHERE) == ["torch.compile", "transformers", "Liger"]
    assert peers.choose([], peers.EVERYWHERE) == []
    assert peers.choose(["cudnn", "CUDNN"], [peers.FLEX, peers.CUDNN]) == ["cuDNN"]
    with pytest.raises(StokerError, match="pip install liger-kernel"):
        bench("tiny", SMALL, ["liger"])
    with pytest.raises(StokerError, match="no peer 'cudnn'"):
        bench("memory", {}, ["cudnn"])


def test_the_roofline_is_the_slower_of_arithmetic_and_traffic():
    roofline = Roofline(flops=1000, bytes=10, fp8_flops=2000)
    assert roofline.share(Result("a", "b", milliseconds=4000, flops=2000, bytes=10)) == 0.5
    assert roofline.share(Result("a", "b", milliseconds=4000, flops=2000, bytes=30)) == 0.75
    assert roofline.share(Result("a", "b", milliseconds=4000, flops=2000, bytes=1, fp8=True)) == 0.25


def test_the_table_gives_memory_and_what_was_not_timed():
    results = [Result("loss", "stoker", 2, 1e9, 1, 0.5), Result("loss", "Liger", 3, 1e9, 1, 0, waits_for_gpu=True)]
    lines = Report("A card", Roofline(1e12, 1e12), results, [Untimed("GELU", "Liger", "why")]).as_table().splitlines()
    assert " ".join(lines[1].split()) == "loss stoker 2.000 ms 50% of roofline 512 MiB"
    assert " ".join(lines[2].split()) == "Liger * 3.000 ms 33% of roofline 0 MiB 1.50 × Stoker's time"
    assert lines[-2].startswith("* It waits") and lines[-1] == "No result for Liger (GELU): why."


@pytest.mark.gpu
def test_work_that_waits_for_the_gpu_is_measured_without_a_graph():
    x = torch.ones(2**24, device="cuda")
    waiting, recorded = measure.measure(lambda: (2 * x).sum().item()), measure.measure(lambda: 2 * x)
    assert waiting.waits_for_gpu and not recorded.waits_for_gpu
    assert waiting.milliseconds > 0 and recorded.milliseconds > 0
    assert recorded.memory_gib == pytest.approx(x.nbytes / 2**30, rel=0.05)


def test_refusals():
    with pytest.raises(StokerError, match="Choose from"):
        bench("everything", {})
    with pytest.raises(StokerError, match="Leave out --chart"):
        bench("tiny", SMALL, needs_roofline=True)
    done = run_cli("bench", "tiny", "--peer", "liger", "--no-peers")
    assert done.returncode == 2 and "only one of --peer and --no-peers" in done.stderr
    if not GPU:
        with pytest.raises(StokerError, match="not available"):
            bench("attention", {})


def test_a_lora_is_timed_beside_the_same_one_in_peft(monkeypatch):
    pytest.importorskip("peft")
    trained, real, lora = [], Workload._step, {"kind": "lora", "rank": 3, "targets": "q,v,down"}

    def step(self, model):
        trained.append(sum(weight.numel() for weight in model.parameters() if weight.requires_grad))
        trained.append(trained_count(self.settings.model))
        return real(self, model)

    monkeypatch.setattr(Workload, "_step", step)
    report = bench("tiny", SMALL | {"adapter": lora}, ["transformers"], seconds=0)
    assert [result.by for result in report.results] == ["stoker", "transformers + peft"]
    assert trained[0] == trained[1]


@pytest.mark.gpu
@pytest.mark.whole_gpu(gib=12)
def test_qlora_trains_llama_8b_within_12_gib():
    """The allocator is held to what such a card has left beside CUDA's own memory."""
    allowed = torch.cuda.memory_reserved() + 11.25 * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        torch.cuda.reset_peak_memory_stats()
        workload = Workload("llama-8b", {"adapter": {"kind": "qlora"}}, seconds=0)
        result = workload.stoker()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"{result.memory_gib:.2f} GiB allocated, {torch.cuda.max_memory_reserved() / 2**30:.2f} reserved")
    assert workload.settings.context == 2048 and result.memory_gib < 12
