"""Training, generation, scoring and quantising use nothing that Apple's GPU lacks. See apple_gpu.py."""

from pathlib import Path

import pytest
import torch

import stoker
from apple_gpu import is_on_device, pretended
from stoker.engine import Engine, Sampling, search
from support import GPU, KINDS, exhaustive, only_in_test_all, prose, read_jsonl, write_rows

pytestmark = pytest.mark.skipif(GPU, reason="`auto` would pick the CUDA GPU")
SMALL = {"layers": 1, "width": 32, "heads": 2, "context": 48}
QUICK = {"train.batch_size": 4, "eval.samples": 0, "report.tensorboard": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apple")
    (folder / "text.txt").write_text(prose(0, 60), encoding="utf-8")
    (folder / "other.txt").write_text(prose(1, 60), encoding="utf-8")
    asked = [(prose(seed, 1)[:12], prose(-seed, 1)[:9]) for seed in range(30)]
    write_rows(folder / "pairs.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in asked])
    write_rows(
        folder / "quiz.jsonl", [{"query": prompt, "choices": [reply, "coal"], "gold": 0} for prompt, reply in asked]
    )
    write_rows(folder / "words.jsonl", [{"context": prompt, "continuation": reply} for prompt, reply in asked])
    pretrain(folder, folder / "base", {"train.device": "cpu"})
    return folder


def pretrain(folder, out, settings, **model):
    settings = QUICK | {"model": SMALL | model} | settings
    return stoker.train(folder / "text.txt", out, preset="tiny", steps=2, vocab_size=272, settings=settings)


def losses(result):
    return [line["loss"] for line in read_jsonl(Path(result) / "metrics.jsonl")]


def test_the_pretence_refuses_what_the_device_would():
    with pretended():
        x = torch.ones(2, 2, device="mps", requires_grad=True)
        assert (x * 2).device.type == "mps" and x.detach().cpu().double().numpy().sum() == 4
        for mistake in (
            x.double,
            x.detach().numpy,
            lambda: x.to(torch.float8_e4m3fn),
            lambda: x.to("cpu", torch.float64),
        ):
            with pytest.raises(TypeError, match="Apple"):
                mistake()
        with pytest.raises(NotImplementedError, match="no kernel"):
            torch.geqrf(x)
        (y := x * 2).register_hook(lambda grad: grad.double().float())
        with pytest.raises(TypeError, match="float64"):
            torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"optimizer.kind": "shampoo"}, KINDS["mixtral"]),
        ({"eval.samples": 1}, {}),
        *(exhaustive({"optimizer.kind": kind}, {}) for kind in ("adamw", "lamb")),
        *(exhaustive({"train.precision": precision}, {}) for precision in ("bf16", "fp16")),
        exhaustive({"train.recompute": "full", "train.micro_batch_size": 2}, {"dropout": 0.1}),
    ],
    ids=str,
)
def test_pretraining_gives_the_cpus_losses(folder, tmp_path, settings, model):
    with pretended():
        found = pretrain(folder, tmp_path / "mps", settings, **model)
    expected = pretrain(folder, tmp_path / "cpu", settings | {"train.device": "cpu"}, **model)
    assert losses(found) == pytest.approx(losses(expected), rel=1e-2)


@only_in_test_all
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer_trains_and_generates(folder, tmp_path, kind):
    with pretended():
        run = pretrain(folder, tmp_path / "run", {}, **{"layers": 2} | KINDS[kind])
        text = stoker.load(run).generate("The stoker", max_tokens=4, temperature=0)
        score = stoker.evaluate(run, task=folder / "quiz.jsonl", limit=2)
    assert text == stoker.load(run, device="cpu").generate("The stoker", max_tokens=4, temperature=0)
    assert score.rows == 2


@only_in_test_all
@pytest.mark.parametrize("way", ["full", "lora", "qlora", "bottleneck", "prefix", "teacher", "reward"])
def test_ways_of_tuning(folder, tmp_path, way):
    options = {
        "full": {},
        "teacher": {"teacher": folder / "base"},
        "reward": {"reward": lambda prompt, completion: sum(map(ord, completion))},
    }.get(way, {})
    settings = {"reinforce.group": 2, "reinforce.max_tokens": 3} if way == "reward" else {}
    if way not in ("full", "teacher", "reward"):
        settings = {"adapter.kind": way}
    with pretended():
        run = stoker.train(
            folder / "pairs.jsonl",
            tmp_path / "run",
            base=folder / "base",
            steps=2,
            settings=QUICK | settings,
            **options,
        )
        stoker.load(run).generate("The", max_tokens=2)
    assert len(losses(run)) == 2


def generations(folder, device):
    model = stoker.load(folder / "base", device=device)
    assert is_on_device(next(model.network.parameters())) == (device == "auto")
    ways = [
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": True},
        {"top_k": 20, "top_p": 0.9, "n": 2},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {70: 2}},
    ]
    ways = [Sampling(max_tokens=4, seed=1, **way) for way in ways]
    engines = [Engine(model), Engine(model, settings={"engine.cache_bits": 8}), Engine(model, draft=model)]
    texts = [delta.text for engine in engines for delta in engine.generate(["The stoker"] * len(ways), ways)]
    for strategy in ("best-of", "beam"):
        texts += [search(engines[0], "The", strategy, 2, max_tokens=4, seed=1).candidates[0].text]
    return texts


def test_generation_gives_the_cpus_text(folder):
    with pretended():
        found = generations(folder, "auto")
    assert found == generations(folder, "cpu")


def test_scoring_gives_the_cpus_figures(folder):
    tasks = [folder / f"{name}.jsonl" for name in ("quiz", "words", "pairs")]
    options = {"text": folder / "text.txt", "task": tasks, "limit": 3, "max_tokens": 2, "vote": 2}
    with pretended():
        found = stoker.evaluate(folder / "base", **options)
    expected = stoker.evaluate(folder / "base", device="cpu", **options)
    assert (found.loss, found.accuracy) == pytest.approx((expected.loss, expected.accuracy), rel=1e-4)


@pytest.mark.parametrize("method", ["gptq", *map(exhaustive, ("rtn", "awq", "smoothquant", "llm-int8", "nf4"))])
def test_quantising(folder, tmp_path, method):
    options = {"text": folder / "text.txt", "text_tokens": 96}
    if method in ("gptq", "awq", "smoothquant", "llm-int8"):
        options |= {"calibration": folder / "other.txt", "calibration_tokens": 288}
    with pretended():
        stoker.quantize(folder / "base", tmp_path / "small", method=method, **options)
        text = stoker.load(tmp_path / "small").generate("The", max_tokens=3, temperature=0)
    assert text == stoker.load(tmp_path / "small", device="cpu").generate("The", max_tokens=3, temperature=0)


def test_fp8_is_refused_up_front(folder, tmp_path):
    stoker.quantize(folder / "base", tmp_path / "fp8", method="fp8", text=folder / "text.txt", text_tokens=96)
    for attempt in (
        lambda: stoker.load(tmp_path / "fp8"),
        lambda: stoker.load(folder / "base", precision="fp8"),
        lambda: stoker.quantize(folder / "base", tmp_path / "again", method="fp8"),
    ):
        with pretended(), pytest.raises(stoker.StokerError, match=r"(?i)fp8"):
            attempt()
