"""`stoker quantize`, and what the other commands make of its result."""

import json
import math
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.interop import open_model
from stoker.model import AdapterSettings, parameter_table
from stoker.quantizer import calibration_data
from stoker.quantizer.calibration_data import Calibration, choose_texts
from support import DEVICE, exhaustive, prose, random_weights, run_cli, small_spec, snapshot, write_rows

METHODS = {
    "rtn-8": {"method": "rtn", "bits": 8},
    "rtn-symmetric": {"method": "rtn", "symmetric": True, "group": 32},
    **{method: {"method": method} for method in ("rtn", "gptq", "awq", "smoothquant", "llm-int8", "nf4", "fp8")},
    "cache": {"method": "none", "cache_bits": 8},
}
PLACED = {"device": DEVICE.type, "precision": "fp32"}
QUICK = PLACED | {"calibration_tokens": 1024}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "page.txt"
    path.write_text(prose(seed=5, sentences=20), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def made(trained, page, tmp_path_factory):
    """Of the run, calibrated on its own data. Tests must not change them."""
    folder = tmp_path_factory.mktemp("quantised")
    return cache(lambda name: stoker.quantize(trained, folder / name, text=page, **QUICK, **METHODS[name]))


def write_random(folder, spec, trained):
    write_bundle(Bundle(spec, random_weights(spec), open_model(trained).tokenizer), folder)
    return folder


@pytest.mark.parametrize("name", METHODS)
def test_the_result_scores_as_was_reported_and_generates(name, made, trained, page):
    result = made(name)
    before, after = stoker.evaluate([trained, result], page, **PLACED)
    assert result.perplexity_before == pytest.approx(before.perplexity, rel=1e-4)
    assert result.perplexity_after == pytest.approx(after.perplexity, rel=1e-3)
    assert 0 < result.kl_divergence < (0.03 if result.bits == 4 else 0.003)
    assert result.calibration_tokens == 1024 * (name in ("gptq", "awq", "smoothquant", "llm-int8", "fp8"))
    assert result.bytes_after == pytest.approx((result.path / "model.safetensors").stat().st_size, abs=2500)

    model = stoker.load(result, **PLACED)
    start = model.tokenizer.encode_prompt("The stoker")
    (reply,) = stoker.Engine(model).generate([start], max_tokens=8, temperature=0)
    logits = model.logits([*start, *reply.tokens])[len(start) - 1 : -1].cpu()
    assert (logits.amax(1) - logits[range(8), reply.tokens]).max() < 0.05


def test_the_command_prints_a_table_or_json_and_leaves_the_model_alone(trained, story, tmp_path):
    before = snapshot(Path(trained))
    shown = run_cli("quantize", trained.path, "--out", tmp_path / "a", "--method", "rtn", "--bits", 8).stdout
    assert all(row in shown for row in ("8-bit weights", "size", "perplexity", "KL divergence", "validation text"))
    options = ["--method", "gptq", "--calibration", story, "--calibration-tokens", "1k", "--text-tokens", 500]
    done = run_cli("quantize", trained.path, "--out", tmp_path / "b", *options, "--cache-bits", 8, "--json")
    found = json.loads(done.stdout)
    assert (found["bits"], found["cache_bits"], found["calibration_tokens"]) == (4, 8, 1000)
    assert found["bytes_after"] < found["bytes_before"] / 3
    assert math.log(found["perplexity_after"]) == pytest.approx(found["loss_after"])
    assert snapshot(Path(trained)) == before


@pytest.mark.parametrize("method", ["gptq", "awq", "smoothquant", exhaustive("llm-int8"), exhaustive("fp8")])
@pytest.mark.parametrize(
    ("name", "adapter"), [("gpt2", "none"), ("qk-norm", "prefix"), exhaustive("relu2", "bottleneck"), ("llama", "lora")]
)
def test_any_model_keeps_its_function_in_8_bits(name, adapter, method, trained, story, page, tmp_path):
    spec = small_spec(name).adapted(AdapterSettings.parse({"kind": adapter}))
    source = write_random(tmp_path / "model", spec, trained)
    result = stoker.quantize(source, tmp_path / "out", method=method, bits=8, calibration=story, text=page, **QUICK)
    ids = list(range(20))
    before, after = (stoker.load(each, **PLACED).logits(ids) for each in (source, result))
    assert 0 < (after - before).norm() / before.norm() < (0.25 if method == "fp8" else 0.08)


@pytest.mark.parametrize("name", ["rtn", "rtn-8", "nf4", "llm-int8", exhaustive("fp8"), exhaustive("smoothquant")])
def test_the_bytes_on_disk_at_the_widths_of_smollm2(name, trained, story, tmp_path):
    spec = small_spec("llama", layers=1, width=576, heads=9, kv_heads=3, hidden=1536)
    options = PLACED | METHODS[name] | {"calibration": story, "calibration_tokens": 256, "text_tokens": 4}
    result = stoker.quantize(write_random(tmp_path / "model", spec, trained), tmp_path / "out", **options)
    with safe_open(result.path / "model.safetensors", "pt") as file:
        names = file.keys()
        used = sum(file.get_tensor(key).nbytes for key in names if key.startswith("blocks.") and "norm" not in key)
    in_bf16 = sum(2 * info.size for info in parameter_table(spec).values() if info.role == "matrix")
    assert (result.matrix_bytes_after, result.matrix_bytes_bf16) == (used, in_bf16)
    assert used <= {4: 0.3, 8: 0.53}[result.bits] * in_bf16


def test_it_drafts_and_teaches_but_is_not_trained(made, trained, story, tmp_path):
    plain, drafted = (stoker.Engine(trained, **PLACED, **draft) for draft in ({}, {"draft": made("gptq")}))
    replies = [each.generate(["The"], max_tokens=12, temperature=0)[0].text for each in (plain, drafted)]
    assert replies[0] == replies[1]
    assert drafted.stats().accepted > 0

    small = {"train.batch_size": 2, "train.device": DEVICE.type, "eval.samples": 0}
    taught = stoker.train(
        story, tmp_path / "student", preset="tiny", teacher=made("smoothquant"), steps=2, settings=small
    )
    assert math.isfinite(taught.val_loss)
    for options in (
        {"base": made("rtn")},
        {"base": made("nf4"), "settings": {"adapter.kind": "qlora"}},
        {"teacher": made("rtn"), "settings": {"distill.layers": 1}},
    ):
        with pytest.raises(StokerError, match=r"is quantised, by .* cannot be trained"):
            stoker.train(story, tmp_path / "run", steps=1, **options)
        assert not (tmp_path / "run").exists()


def test_mistakes_are_refused_before_anything_is_written(made, trained, tmp_path):
    run, short, full = Path(trained), tmp_path / "short.txt", tmp_path / "full"
    short.write_text("The stoker feeds the boiler.")
    full.mkdir()
    (full / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(run)
    alone = shutil.copytree(run / "best", tmp_path / "alone")
    broken = open_model(run)
    weights = dict(broken.weights)
    weights["blocks.1.mixer.out.weight"][3, 4] = math.nan
    write_bundle(Bundle(broken.spec, weights, broken.tokenizer), tmp_path / "nan")
    write_random(tmp_path / "mamba", small_spec("llama", mixers=["mamba2"]), trained)
    before = snapshot(run), snapshot(full), sorted(tmp_path.iterdir())
    for options, message in [
        ({"method": "gtpq"}, "Did you mean gptq"),
        ({"bits": 3}, "--bits is 4 or 8"),
        ({"method": "nf4", "bits": 8}, "nf4 has 4 bits"),
        ({"method": "none"}, "--cache-bits 8"),
        ({"group": 0}, "--group 0 does not"),
        ({"group": 48}, "power of two"),
        ({"smoothing": 0.5}, "--smoothing goes with --method smoothquant"),
        ({"calibration": short}, "tokens to calibrate on, and it takes at least 256"),
        ({"calibration_tokens": 100}, "Raise --calibration-tokens"),
        ({"calibration": tmp_path / "absent.txt"}, "does not exist"),
        ({"model": alone}, "gptq needs --calibration"),
        ({"model": made("rtn")}, "already quantised, by rtn to 4 bits"),
        ({"model": tmp_path / "mamba"}, "Only dense transformers can be quantised"),
        ({"model": tmp_path / "mamba", "method": "none", "cache_bits": 8}, "Only dense transformers"),
        ({"model": tmp_path / "nan", "method": "rtn"}, "NaN"),
        ({"out": run}, "which is never changed"),
        ({"out": tmp_path / "link" / "small"}, "which is never changed"),
        ({"out": full}, "already holds other files"),
        ({"out": short / "out"}, "cannot be written"),
    ]:
        with pytest.raises(StokerError, match=message):
            stoker.quantize(**({"model": run, "out": tmp_path / "out", "method": "gptq"} | QUICK | options))
    assert (snapshot(run), snapshot(full), sorted(tmp_path.iterdir())) == before


@pytest.mark.parametrize("during", ["stoker.quantizer.methods.pack_block", "stoker.checkpoint.bundle.seal"])
def test_an_interrupted_run_leaves_nothing_and_is_repeated_to_the_bit(
    during, made, trained, page, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(during, interrupt)
        stoker.quantize(trained, tmp_path / "out", method="awq", text=page, **QUICK)
    assert not list(tmp_path.iterdir())
    stoker.quantize(trained, tmp_path / "out", method="awq", text=page, **QUICK)
    assert snapshot(tmp_path / "out") == snapshot(made("awq").path)


def test_leaving_out_an_8_bit_cache_gets_a_note(made, page, tmp_path, capsys):
    assert stoker.quantize(made("cache"), tmp_path / "out", method="rtn", text=page, **PLACED).cache_bits == 16
    assert "--cache-bits 8 keeps it" in capsys.readouterr().err


def test_a_context_past_the_models_own_gets_a_warning_or_is_refused(trained, page, tmp_path, capsys):
    for name in ("llama", "gpt2"):
        write_random(tmp_path / name, small_spec(name), trained)
    options = {"text": page} | PLACED
    stoker.evaluate(tmp_path / "llama", context=24, **options)
    assert "warning" not in capsys.readouterr().err
    stoker.quantize(tmp_path / "llama", tmp_path / "out", method="rtn", context=25, **options)
    stoker.evaluate(tmp_path / "llama", context=25, **options)
    assert capsys.readouterr().err.count("warning: --context 25 is past the model's own, 24") == 2
    with pytest.raises(StokerError, match="--context 25 is past the 24 positions"):
        stoker.quantize(tmp_path / "gpt2", tmp_path / "refused", method="rtn", context=25, **options)


def test_the_text_that_is_held_out_is_not_calibrated_on(trained, tmp_path):
    """Each document is a different run of one letter."""
    model, letters = open_model(trained), "abcdefghiklmnoprstuvwy"
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": letter * 50} for letter in letters])
    settings = Calibration.parse({"calibration_tokens": 12 * 49, "text_tokens": 4 * 49})
    texts = choose_texts(model, tmp_path, "gptq", [rows], [], settings)
    calibrated, scored = (
        {int(each.tensors(batch, torch.device("cpu"))[1][0, -1]) for batch in each.batches(1)}
        for each in (texts.calibration, texts.scored)
    )
    assert (len(calibrated), len(scored), len(calibrated | scored)) == (12, 4, 16)


@given(st.lists(st.text("ab \n", max_size=30), max_size=5), st.integers(1, 12))
def test_cutting_a_document_into_passages_loses_nothing(blocks, length):
    cut = list(calibration_data._cut(blocks, length))
    assert "".join(cut) == "".join(blocks)
    assert max(map(len, cut)) <= length
