"""`stoker train --from MODEL --set adapter.kind=...`, and the runs that it leaves."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import stoker
from stoker import StokerError
from stoker.checkpoint.run_folder import RunFolder
from stoker.interop import open_model
from stoker.model import frozen_table, trained_count
from support import exhaustive, only_in_test_all, outcome, read_jsonl, run_cli

KINDS = ["lora", "qlora", "bottleneck", "prefix"]


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_leaves_the_base_alone_and_opens_without_it(kind, adapted, base):
    result, before = adapted(kind), open_model(base)
    (change,) = result.changes.values()
    assert change["after"] < change["before"]
    bundle, run = open_model(result, merge=False), RunFolder(Path(result))
    for name, info in frozen_table(bundle.spec).items():
        assert torch.equal(bundle.weights[name], info.stored(before.weights[name], torch.device("cpu"))), name

    assert len(run.folders()) > 1
    for checkpoint in run.folders():
        assert (checkpoint / "base.safetensors").samefile(run.base / "base.safetensors")
        own = sum((checkpoint / f"{name}.safetensors").stat().st_size for name in ("model", "optimizer"))
        assert own < 12 * trained_count(bundle.spec) + 8000
    assert len(stoker.load(result, device="cpu").generate("The", max_tokens=3)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_open_it_computes_what_was_trained(kind, adapted, tmp_path, monkeypatch):
    result, ids = adapted(kind), list(range(20))
    bundle = open_model(result, merge=False)
    expected = stoker.model.CausalLM(stoker.model.build(bundle.spec, bundle.weights))(torch.tensor([ids]))[0]
    ways = [result, shutil.copytree(f"{result.path}/best", tmp_path / "checkpoint")]
    ways.append(stoker.export(result, tmp_path / "own", format="stoker"))
    if bundle.spec.adapter.low_rank:
        ways += [stoker.export(result, tmp_path / form, format=form) for form in ("hf", "peft")]
    else:
        with pytest.raises(StokerError, match=f"has a {kind} adapter.*--format stoker"):
            stoker.export(result, tmp_path / "hf")
    for way in ways:
        torch.testing.assert_close(stoker.load(way, device="cpu").logits(ids), expected, atol=1e-4, rtol=0)

    monkeypatch.setattr("stoker.engine.loading._MEMORY_SHARE", 0)
    crowded = stoker.load(result, device="cpu")
    assert any(weight.dtype == torch.uint8 for weight in crowded.network.parameters()) == (kind == "qlora")
    torch.testing.assert_close(crowded.logits(ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qlora", exhaustive("lora"), exhaustive("bottleneck"), "prefix"])
def test_a_run_that_lost_its_end_and_a_bit_of_its_base_ends_the_same(kind, adapt, adapted, tmp_path):
    run = RunFolder(tmp_path / "run")
    adapt(run.path, kind, checkpoint__every_steps=4)
    run.discard_after(4)
    with (run.base / "base.safetensors").open("r+b") as shared:
        shared.seek(-9, 2)
        shared.write(b"flipped")
    with pytest.raises(StokerError, match=r"base\.safetensors is missing or damaged"):
        open_model(run.path)
    adapt(run.path, kind, checkpoint__every_steps=4)
    assert run.last_event("start")["step"] == 4
    assert outcome(run.path) == outcome(Path(adapted(kind)))


@pytest.mark.parametrize("links", [True, False])
def test_a_finished_run_mends_its_base(links, adapt, adapted, tmp_path):
    """With links, the one file is damaged. Without, the user has deleted what seemed to be spare copies."""
    run = RunFolder(shutil.copytree(adapted("lora"), tmp_path / "run", symlinks=True))
    for checkpoint in run.folders():
        (checkpoint / "base.safetensors").unlink()
        if links:
            (checkpoint / "base.safetensors").hardlink_to(run.base / "base.safetensors")
            (checkpoint / "base.safetensors").write_bytes(b"damaged")
    adapt(run.path, "lora", checkpoint__every_steps=4)
    assert outcome(run.path) == outcome(Path(adapted("lora")))
    assert all(
        (checkpoint / "base.safetensors").samefile(run.base / "base.safetensors") for checkpoint in run.folders()
    )


def test_another_adapter_does_not_continue_a_run(adapt, tmp_path):
    adapt(tmp_path, "lora", steps=1)
    with pytest.raises(StokerError, match=r"adapter\.rank = 16, and this command has 4"):
        adapt(tmp_path, "lora", steps=1, adapter__rank=4)


def test_starting_from_an_adapter(adapt, adapted, tmp_path):
    """The same adapter goes on, and another starts on the merged model. Both start from what was learnt."""
    first, ids = adapted("qlora"), list(range(20))
    learnt = stoker.load(first, device="cpu").logits(ids)
    for kind in ("qlora", "bottleneck", "none"):
        second = adapt(tmp_path / kind, kind, steps=1, model=first, optimizer__lr=1e-12)
        torch.testing.assert_close(stoker.load(second, device="cpu").logits(ids), learnt, atol=1e-4, rtol=0)
    assert open_model(tmp_path / "qlora", merge=False).origin == open_model(first, merge=False).origin
    with pytest.raises(StokerError, match=r"cannot be merged.*--set adapter\.kind=prefix --set adapter\.length=16"):
        adapt(tmp_path / "refused", "lora", model=adapted("prefix"))


@only_in_test_all
def test_two_ranks_shard_it_and_one_continues(adapt, adapted, base, other_text, tmp_path):
    settings = ["adapter.kind=qlora", "train.batch_size=4", "train.device=cpu", "checkpoint.every_steps=4"]
    flags = [f"--set={each}" for each in (*settings, "eval.samples=0", "parallel.zero=3")]
    done = run_cli(
        "train", other_text, "--from", base, "--out", tmp_path, "--steps", 8, "--devices", 2, *flags, "--json"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["val_loss"] == pytest.approx(adapted("qlora").val_loss, rel=1e-5)
    RunFolder(tmp_path).discard_after(4)
    assert adapt(tmp_path, "qlora").val_loss == pytest.approx(adapted("qlora").val_loss, rel=1e-5)


def losses(adapt, out, kind, **settings):
    adapt(out, kind, **settings)
    return torch.tensor([line["loss"] for line in read_jsonl(out / "metrics.jsonl")])


def test_fp16_recomputation_accumulation_and_offload_together(adapt, adapted, tmp_path):
    how = {"train__precision": "fp16", "train__recompute": "full", "train__micro_batch_size": 3}
    plain = [line["loss"] for line in read_jsonl(Path(adapted("qlora")) / "metrics.jsonl")]
    found = losses(adapt, tmp_path, "qlora", parallel__offload=True, **how)
    torch.testing.assert_close(found, torch.tensor(plain), rtol=5e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "precision", "recompute"),
    [*((kind, "bf16", "none") for kind in KINDS), ("qlora", "bf16", "full"), ("lora", "fp16", "selective")],
)
def test_graphed_steps_follow_the_reference(kind, precision, recompute, adapt, tmp_path):
    common = {"train__device": "cuda", "steps": 40, "train__batch_size": 16}
    how = {"train__precision": precision, "train__recompute": recompute, "train__micro_batch_size": 8}
    tuned = losses(adapt, tmp_path / "tuned", kind, **common, **how)
    plain = losses(adapt, tmp_path / "plain", kind, **common, kernels="reference", train__precision="fp32")
    assert plain[-5:].mean() < 0.98 * plain[:5].mean()
    torch.testing.assert_close(tuned, plain, rtol=0.02, atol=0)
    assert len(stoker.load(tmp_path / "tuned").generate("The", max_tokens=3)) == 3
