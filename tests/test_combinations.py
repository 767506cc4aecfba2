"""Every cell of the tables of what combines, in docs/reference/compatibility.md."""

from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from gguf import GGUFReader

import stoker
from engine.small import engine_of, greedy, logprobs_of
from parallel.starting import on_ranks
from stoker import StokerError
from stoker.training.pretrained import Base
from support import DEVICE, GPU, ROOT, assert_near, only_in_test_all, prose, read_jsonl, write_rows

EXPERTS = {"experts": {"count": 4, "hidden": 32}}
MODELS = {
    "Dense": {},
    "Experts": EXPERTS,
    "Latent": {"mixers": "latent"},
    "Recurrent": {"mixers": "mamba2", "feed_forwards": "none", "positions": "none", "ssm": {"modes": 16}},
}
SETTINGS = {name: {"adapter.kind": name.lower()} for name in ("LoRA", "QLoRA", "Bottleneck", "Prefix")}
SETTINGS |= {"FP8": {"train.precision": "fp8"}, "Reward": {"reinforce.group": 4, "reinforce.max_tokens": 4}}
ON_ONE_DEVICE = {
    "Recomputation": {"train.recompute": "full"},
    "Offload": {"parallel.offload": True},
    "ZeRO 2": {"parallel.zero": 2},
    "ZeRO 3": {"parallel.zero": 3},
}
LAYOUTS = ON_ONE_DEVICE | {
    "Pipeline": {"parallel.pipeline": 2},
    "Tensor parallel": {"parallel.tensor": 2},
    "Expert parallel": {"parallel.expert": 2},
}
QUICK = {"train.batch_size": 8, "eval.samples": 0, "report.tensorboard": False, "train.device": "cpu"}
TEXT = "The stoker feeds the boiler. The stoker feeds"


def cells(heading, answer):
    page = (ROOT / "docs/reference/compatibility.md").read_text(encoding="utf-8")
    section = page.split(f"### {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    top, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert {cell for row in rows for cell in row[1:]} <= {"Yes", "No", ""}
    return [(row[0], column) for row in rows for column, cell in zip(top, row, strict=True) if cell == answer]


def base_of(features):
    kind = next((name for name in features if name in MODELS), "Dense")
    return kind + "+" * ("Expert parallel" in features and features != ("Dense", "Expert parallel"))


def train(folder, out, features, more=None):
    """Three steps from a model of the right kind."""
    folder, settings = Path(folder), QUICK.copy()
    for name in features:
        settings |= (SETTINGS | LAYOUTS).get(name, {})
    options = {"base": folder / base_of(features), "settings": settings | {"base.compare": False} | (more or {})}
    options |= {"teacher": folder / "Dense"} if "Teacher" in features else {}
    options |= {"reward": f"{folder}/reward.py:variety"} if "Reward" in features else {}
    source = "chats.jsonl" if "Chats" in features else "prompts.jsonl" if "Reward" in features else "text.txt"
    with patch("stoker.hardware.has_fp8", lambda device: True):  # a CPU has the references
        return Path(stoker.train(folder / source, out, steps=3, **options))


def curves(run):
    return torch.tensor([[line["loss"], line["grad_norm"]] for line in read_jsonl(run / "metrics.jsonl")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("combinations")
    (folder / "text.txt").write_text(prose(0, 150), encoding="utf-8")
    (folder / "reward.py").write_text("def variety(prompt, completion):\n    return sum(map(ord, completion))\n")
    write_rows(folder / "prompts.jsonl", [{"prompt": prose(seed, 1)[:12]} for seed in range(40)])
    turns = [[("user", prose(seed, 1)[:9]), ("assistant", prose(-seed, 1)[:9])] for seed in range(40)]
    write_rows(folder / "chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in each]} for each in turns])
    return folder


@pytest.fixture(scope="module")
def model(folder):
    """The folder of a model of this kind, which is made when it is first asked for. A + adds experts."""

    @cache
    def model(kind):
        if kind == "Quantised":
            stoker.quantize(model("Dense"), folder / kind, method="rtn", bits=8, group=32, device="cpu")
        elif kind in SETTINGS:
            model("Dense")
            train(folder, folder / kind, (kind,), {"optimizer.lr": 0.01})
        else:
            spec = MODELS[kind.rstrip("+")] | (EXPERTS | {"feed_forwards": "experts"} if "+" in kind else {})
            options = {"preset": "tiny", "steps": 10, "vocab_size": 288, "settings": QUICK | {"model": spec}}
            stoker.train(folder / "text.txt", folder / kind, **options)
        return folder / kind

    return model


def refused(action, out):
    with pytest.raises(StokerError) as caught:
        action()
    assert not out.exists()
    return str(caught.value)


@pytest.mark.parametrize("features", cells("Ways of training", "No") + cells("Layouts", "No"), ids="+".join)
def test_what_does_not_train_is_refused_by_name(folder, model, tmp_path, features):
    model("Dense"), model(base_of(features))
    more = {"parallel.devices": 2} if features[1] in LAYOUTS else {}
    said = refused(lambda: train(folder, tmp_path / "run", features, more), tmp_path / "run").lower()
    spellings = {"Recurrent": "mamba2", "Dense": "without experts"}
    assert any(spellings.get(name, name.split()[0].lower()) in said for name in features), said


def test_a_reward_takes_no_capacity(folder, model, tmp_path):
    model("Experts")
    run, more = tmp_path / "run", {"model.experts.capacity": 1.0}
    assert "capacity=0" in refused(lambda: train(folder, run, ("Reward", "Experts"), more), run)


def test_a_base_takes_its_own_pattern_in_any_spelling_and_another_bias_step(folder, tmp_path):
    model = {"mixers": "mamba2,mamba2", "experts": {"count": 2, "bias_step": 0.01}}
    stoker.train(
        folder / "text.txt", tmp_path, preset="tiny", steps=1, tokenizer="char", settings=QUICK | {"model": model}
    )
    spec = Base(tmp_path).spec_for({"model": {"mixers": "Mamba-2 * 2", "experts": {"bias_step": 0.001}}})
    assert spec["experts"]["bias_step"] == 0.001
    with pytest.raises(StokerError, match=r"has model\.experts\.bias_step=0\.01"):
        Base(tmp_path).spec_for({"model": {"experts": {"bias_step": 0}}})


@only_in_test_all
@pytest.mark.parametrize("features", cells("Ways of training", "Yes"), ids="+".join)
def test_ways_of_training(folder, model, tmp_path, features):
    start = stoker.load(model(base_of(features)), device="cpu")
    model("Dense")
    run = train(folder, tmp_path / "run", features)
    assert curves(run).isfinite().all() and curves(run)[:, 1].all()
    end, ids = stoker.load(run / "latest", device="cpu"), start.tokenizer.encode(TEXT)
    assert not torch.allclose(end.logits(ids)[:, :256], start.logits(ids)[:, :256], atol=1e-6, rtol=0)


ON_A_GPU = cells("Ways of training", "Yes") + [cell for cell in cells("Layouts", "Yes") if cell[1] in ON_ONE_DEVICE]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "features",
    [pytest.param(cell, marks=[pytest.mark.fp8] * ("FP8" in cell), id="+".join(cell)) for cell in ON_A_GPU],
)
def test_a_gpu_follows_the_cpu(folder, model, tmp_path, features):
    model("Dense"), model(base_of(features))
    ours = curves(train(folder, tmp_path / "gpu", features, {"train.device": str(DEVICE)}))
    assert ours.isfinite().all() and ours[:, 1].all()
    if "Reward" not in features:  # whose samples differ
        plain = curves(train(folder, tmp_path / "cpu", tuple(name for name in features if name not in LAYOUTS)))
        assert_near(ours[:, 0], plain[:, 0], 0.02, "losses")
        assert_near(ours[:, 1], plain[:, 1], 0.15, "gradient norms")


def in_layouts(ranks, folder, out, row, layouts):
    for layout in layouts:
        train(folder, Path(out, layout), (row, layout))


@only_in_test_all
@pytest.mark.parametrize("row", dict(cells("Layouts", "Yes")))
def test_a_layout_keeps_the_losses(folder, model, tmp_path, row):
    layouts = [column for name, column in cells("Layouts", "Yes") if name == row]
    bases = {layout: model(base_of((row, layout))) for layout in layouts}
    model("Dense")
    on_ranks(2, in_layouts, folder, tmp_path, row, layouts)
    for layout, base in bases.items():
        plain = train(folder, tmp_path / base.name, (row,), {"base.model": str(base)})
        assert_near(curves(tmp_path / layout), curves(plain), 0.02 if row == "FP8" else 1e-3, layout)


def writes(path, out, draft=None, **settings):
    model = stoker.load(path, precision="fp32")
    engine, ids = engine_of(model, draft, **settings), model.tokenizer.encode(TEXT)
    for _ in range(2):
        written = engine.generate([ids], temperature=0, max_tokens=6, ignore_end=True)[0].tokens
        if "cache_bits" in settings:  # each token is then nearly the likeliest
            logits = model.logits(ids + written)[len(ids) - 1 : -1]
            assert (logits.amax(1) - logits[range(6), written]).max() < 0.05
        else:
            assert written == greedy(model, ids, 6)
    assert engine.stats().cached_tokens or "prefix_cache" not in settings


def scores(path, out):
    out.with_suffix(".txt").write_text(TEXT)
    model, score = stoker.load(path, precision="fp32"), stoker.evaluate(path, out.with_suffix(".txt"))
    ids = model.tokenizer.encode(TEXT)  # a model of one long text has no begin token
    loss = F.cross_entropy(model.logits(ids)[:-1].cpu(), torch.tensor(ids[1:]))
    assert score.loss == pytest.approx(loss.item(), rel=0.02 if GPU else 1e-4)


def logprob(model, prompt, ids):
    return logprobs_of(model, prompt + ids)[range(len(prompt) - 1, len(prompt + ids) - 1), ids].sum().item()


def searches(path, out):
    model = stoker.load(path, precision="fp32")
    prompt = model.tokenizer.encode(TEXT)
    found = stoker.search(engine_of(model), prompt, "beam", 4, keep=2, step="e", max_tokens=8, temperature=1, seed=0)
    for each in found.candidates:
        assert each.logprob == pytest.approx(logprob(model, prompt, list(each.tokens)), rel=1e-3)


def chooses(path, out):
    choices, model = ["wet coal", "wet", "the boiler"], stoker.load(path, precision="fp32")
    task = write_rows(out.with_suffix(".jsonl"), [{"query": TEXT, "choices": choices, "gold": 0}])
    stoker.evaluate(path, task=task, records=out)
    prompt = model.tokenizer.encode(TEXT)
    expected = [logprob(model, prompt, model.tokenizer.encode(f"{TEXT} {each}")[len(prompt) :]) for each in choices]
    assert read_jsonl(out)[0]["logprobs"] == pytest.approx(expected, rel=0.02 if GPU else 1e-4)


def trains(path, out, role):
    adapter = SETTINGS[path.name] if role == "base.model" and path.name in ("Bottleneck", "Prefix") else {}
    run = train(path.parent, out, (), {role: str(path), "train.device": str(DEVICE)} | adapter)
    assert curves(run).isfinite().all() and curves(run)[:, 1].all()


def same_logits(path, logits_of, tolerance):
    model = stoker.load(path, device="cpu")
    ids = model.tokenizer.encode(TEXT)
    assert_near(logits_of(ids), model.logits(ids), tolerance)


def quantizes(path, out):
    stoker.quantize(path, out, method="rtn", bits=8, group=32)
    same_logits(path, stoker.load(out, device="cpu").logits, 0.01)


def exports(path, out):
    stoker.export(path, out)
    transformers = pytest.importorskip("transformers")
    if path.name == "Quantised":
        pytest.importorskip("compressed_tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    same_logits(path, lambda ids: theirs(torch.tensor([ids]), use_cache=False).logits[0], 1e-3)


def writes_gguf(path, out):
    stoker.export(path, out, format="gguf")
    weights = stoker.load(path.with_name("Dense"), device="cpu").network.parameters()
    assert sum(each.n_elements for each in GGUFReader(out).tensors) == sum(each.numel() for each in weights)


USES = {
    "`generate`, `chat`, `serve`": writes,
    "The prefix cache": lambda *given: writes(*given, prefix_cache=True),
    "`--draft`": lambda *given: writes(*given, draft="lookup"),
    "`engine.cache_bits=8`": lambda *given: writes(*given, cache_bits=8),
    "`--best-of`, `--vote`, `--beam`": searches,
    "`eval --task`, `harness`": chooses,
    "`eval --text`": scores,
    "`train --from`": lambda *given: trains(*given, "base.model"),
    "`train --teacher`": lambda *given: trains(*given, "distill.teacher"),
    "`quantize`": quantizes,
    "Export to transformers": exports,
    "Export to GGUF": writes_gguf,
}


@pytest.mark.parametrize(("use", "kind"), cells("After training", "No"))
def test_what_a_model_cannot_do_is_refused(model, tmp_path, use, kind):
    path = model(kind)
    refused(lambda: USES[use](path, tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize(
    ("use", "kind"),
    [pytest.param(*cell, marks=[only_in_test_all] * (not GPU)) for cell in cells("After training", "Yes")],
)
def test_after_training(model, tmp_path, use, kind):
    model("Dense")
    USES[use](model(kind), tmp_path / "out")
