"""How a run's method is chosen, and methods from plug-ins, against plain PyTorch."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stoker
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import nest
from stoker.data import Dataset
from stoker.model import CausalLM
from stoker.plugin import Batch, Section, TrainingMethod
from stoker.registry import METHODS
from stoker.training.methods.base import create_method
from stoker.training.settings import RunSettings
from support import ROOT, assert_near, exhaustive, outcome, prose, random_model, read_jsonl, run_cli, write_rows

EXAMPLE = ROOT / "examples" / "method.py"
CPU = torch.device("cpu")
QUICK = {"train.device": "cpu", "train.batch_size": 4, "eval.samples": 0, "report.tensorboard": False}
QUICK |= {"model.width": 32, "model.context": 96, "data.val_max_bytes": 400, "checkpoint.keep_every": 2}
OPTIONS = {"focal": {"focal.gamma": 1.5}, "label_smoothing": {"label_smoothing.share": 0.3}}


def focal(logits, targets):
    probabilities = logits.softmax(1).gather(1, targets[:, None])
    return -((1 - probabilities) ** 1.5 * probabilities.log()).sum()


def label_smoothing(logits, targets):
    return F.cross_entropy(logits, targets, label_smoothing=0.3, reduction="sum")


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    """The example's methods, and any that a test registers, last for that test alone."""
    monkeypatch.setattr(METHODS, "_parts", dict(METHODS))
    runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    turns = ([("user", prose(seed, 1)[:12]), ("assistant", prose(-seed, 1)[: 5 + seed])] for seed in range(1, 25))
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    return write_rows(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


def train(source, out, method=None, more=None, **options):
    options = {"preset": "tiny", "tokenizer": "char", "steps": 4, "method": method} | options
    return Path(stoker.train(source, out, settings=QUICK | OPTIONS.get(method, {}) | (more or {}), **options))


def curves(run):
    return torch.tensor([[line["loss"], line["grad_norm"]] for line in read_jsonl(run / "metrics.jsonl")])


def stored_settings(run):
    return RunFolder(run).read()["settings"]


@pytest.mark.parametrize("oracle", [focal, label_smoothing])
@pytest.mark.parametrize("kind", ["story", "chats"])
def test_an_example_has_pytorchs_loss_and_gradient_however_the_batch_is_cut(request, tmp_path, kind, oracle):
    source, name, more = request.getfixturevalue(kind), oracle.__name__, {"train.z_loss": 0.01}
    run = train(source, tmp_path / "run", name, more, steps=2)
    accumulated = train(source, tmp_path / "cut", name, more | {"train.micro_batch_size": 3}, steps=2)
    assert_near(curves(accumulated), curves(run), 1e-4)

    settings, folder = RunSettings.parse(stored_settings(run)), RunFolder(run)
    method = create_method(settings, Dataset(folder.data), folder, CPU, {})
    model, batch = random_model(settings.model, dtype=torch.float64), Batch(*map(torch.tensor, method.rows.rows(0, 3)))
    loss, count = method.loss(model, model(*method.inputs(batch)), batch)
    labelled = batch.targets >= 0
    logits = CausalLM(model)(*method.inputs(batch))[labelled]
    expected = oracle(logits, batch.targets[labelled]) + 0.01 * logits.logsumexp(1).square().sum()
    assert labelled.all() == (kind == "story")
    assert count == len(logits)
    assert_near(loss, expected, 1e-6)
    ours, theirs = (torch.autograd.grad(each, list(model.parameters())) for each in (loss, expected))
    assert_near(torch.cat([each.flatten() for each in ours]), torch.cat([each.flatten() for each in theirs]), 1e-6)


def test_a_run_stores_its_options_and_resumes_only_with_its_method(story, tmp_path, monkeypatch):
    run = train(story, tmp_path / "run", "focal")
    assert stored_settings(run)["focal"] == {"gamma": 1.5}
    assert "label_smoothing" not in stored_settings(run)
    broken = shutil.copytree(run, tmp_path / "broken", symlinks=True)
    RunFolder(broken).discard_after(2)
    with pytest.raises(stoker.StokerError, match=r"focal\.gamma = 1\.5, and this command has 3"):
        train(story, broken, "focal", {"focal.gamma": 3})
    with pytest.raises(stoker.StokerError, match="holds a run with the method focal"):
        train(story, broken, "label_smoothing")
    assert outcome(train(story, broken, "focal")) == outcome(run)

    monkeypatch.delitem(METHODS._parts, "focal")
    with pytest.raises(stoker.StokerError, match=r"no method 'focal'.*--plugin"):
        train(story, run, "focal", steps=6)
    with pytest.raises(stoker.StokerError, match=r"the method focal, from .*--plugin"):
        train(story, run, steps=6)
    assert stoker.load(run, device="cpu").generate("The", max_tokens=3, temperature=0)
    assert stoker.evaluate(run, story, context=32, device="cpu").loss > 0
    stoker.export(run, tmp_path / "exported")
    continued = train(story, tmp_path / "next", base=run, preset=None, tokenizer=None, steps=1)
    assert stored_settings(continued)["train"]["method"] == "pretrain"


def test_the_command_line_takes_a_method_and_reports_without_it(story, tmp_path):
    flags = [f"--set={key}={value}" for key, value in (QUICK | OPTIONS["focal"]).items()]
    flags += ["--preset=tiny", "--tokenizer=char", "--steps=2", "--json"]
    done = run_cli("train", story, "--out", tmp_path / "run", "--plugin", EXAMPLE, "--method=focal", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 2
    assert stored_settings(tmp_path / "run")["train"]["method"] == "focal"
    assert run_cli("report", tmp_path / "run", "--out", tmp_path / "page.html").returncode == 0


def on_two(ranks, source, folder, name, layouts):
    runpy.run_path(str(EXAMPLE))
    for layout in layouts:
        key, value = layout.split("=")
        train(source, Path(folder, layout), name, {f"parallel.{key}": int(value)})


@pytest.mark.parametrize(
    ("name", "layouts"),
    [("focal", ["zero=3"]), *(exhaustive(name, ["zero=0", "zero=2", "zero=3", "pipeline=2"]) for name in OPTIONS)],
    ids=str,
)
def test_two_ranks_train_as_one_does(chats, tmp_path, name, layouts):
    on_ranks(2, on_two, chats, tmp_path, name, layouts)
    alone = curves(train(chats, tmp_path / "alone", name))
    for layout in layouts:
        assert_near(curves(tmp_path / layout), alone, 1e-4, layout)


@pytest.mark.parametrize(("kind", "name", "other"), [("story", "pretrain", "sft"), ("chats", "sft", "pretrain")])
def test_the_data_chooses_a_built_in_method(request, tmp_path, kind, name, other):
    source = request.getfixturevalue(kind)
    run = train(source, tmp_path / "run", steps=1)
    assert stored_settings(run)["train"]["method"] == name
    assert train(source, run, name, steps=1) == run
    with pytest.raises(stoker.StokerError, match=f"holds a run with the method {name}"):
        train(source, run, "focal", steps=1)
    with pytest.raises(
        stoker.StokerError, match=f"The method {other} cannot learn from this data, which is for {name}"
    ):
        train(source, tmp_path / "other", other)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("method", "more", "message"),
    [
        ("focal", {"parallel.devices": 2, "parallel.tensor": 2}, "parallel.tensor splits each token's logits"),
        ("label_smoothing", {"model.logit_cap": 5}, "no model.logit_cap"),
        ("focal", {"focal.gamma": 0}, "focal.gamma=0 is not valid"),
        ("focal", {"focal.gama": 2}, "Did you mean 'focal.gamma'"),
        (None, {"focal.gamma": 3}, "give --method focal"),
        ("focal", {"distill.teacher": "model"}, "distill.teacher is a setting of the method distill"),
        ("distill", {}, "needs a teacher"),
        ("grpo", {}, "needs a reward"),
        ("fokal", {}, "no method 'fokal'.*distill, ensemble, focal, grpo, label_smoothing, pretrain, sft"),
    ],
)
def test_refusals_leave_nothing(story, tmp_path, method, more, message):
    with pytest.raises(stoker.StokerError, match=message):
        train(story, tmp_path / "run", method, more)
    assert not (tmp_path / "run").exists()


class Gain(Section):
    gain: float = 2.0


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda self, model, hidden, batch: hidden.mean()}, "must return a pair"),
        ({"loss": lambda self, model, hidden, batch: (hidden.sum(-1), 1)}, "must return a pair"),
        ({"loss": lambda self, model, hidden, batch: (hidden.detach().sum(), 1)}, "has no gradient"),
        ({"token_loss": lambda self, logits, targets: F.cross_entropy(logits, targets)}, "one loss for each token"),
        ({"Options": dict}, "must be a subclass of stoker.plugin.Section"),
        ({"Options": Gain, "section": "model"}, "cannot go by that name"),
        ({"Options": Gain, "section": "reinforce"}, "shares the section 'reinforce'"),
    ],
)
def test_a_method_that_breaks_the_contract_is_told_how(story, tmp_path, members, message):
    stoker.register("method", "mine")(type("Mine", (TrainingMethod,), members))
    with pytest.raises(stoker.StokerError, match=message):
        train(story, tmp_path / "run", "mine")


def test_a_method_builds_on_another_and_keeps_its_settings(story, trained, tmp_path):
    @stoker.register("method", "louder")
    class Louder(METHODS["distill"]):
        Options = Gain

        def loss(self, model, hidden, batch):
            total, _ = super().loss(model, hidden, batch)
            return self.options.gain * total, batch.targets.numel()

    options = {"teacher": trained, "tokenizer": None, "steps": 1, "more": {"model.context": 16}}
    louder, plain = (train(story, tmp_path / name, name, **options) for name in ("louder", "distill"))
    assert_near(curves(louder), 2 * curves(plain), 1e-5)
    settings = RunSettings.parse(stored_settings(louder))
    assert pickle.loads(pickle.dumps(settings)) == settings
    with pytest.raises(stoker.StokerError, match="`token_loss` cannot replace"):
        type("Lost", (METHODS["distill"],), {"token_loss": lambda *_: 0})


def test_a_loss_from_a_mixin_is_not_trusted_with_a_split_vocabulary():
    class Mixin:
        def loss(self, model, hidden, batch):
            return model.logits(hidden).sum(), 1

    stoker.register("method", "mixed")(type("Mixed", (Mixin, TrainingMethod), {}))
    with pytest.raises(stoker.StokerError, match=r"parallel\.tensor splits"):
        RunSettings.parse(nest({"train.method": "mixed", "parallel.devices": 2, "parallel.tensor": 2}))


def test_whole_logits_and_a_teacher_count_as_memory(story, trained, tmp_path, monkeypatch):
    made = {}
    monkeypatch.setattr(TrainingMethod, "setup", lambda self, _: made.update({self.settings.train.method: self}))
    for name in OPTIONS:
        train(story, tmp_path / name, name, steps=1)
    train(story, tmp_path / "distill", None, {"model.context": 16}, teacher=trained, tokenizer=None, steps=1)
    assert made["focal"].token_bytes >= 8 * made["focal"].settings.model.vocab_size  # fp32 logits, and their gradient
    assert made["label_smoothing"].token_bytes == 0
    assert made["distill"].held_bytes == 4 * trained.parameters


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_a_graphed_step_is_the_eager_one(chats, tmp_path, capsys, name):
    on_gpu = {"train.device": "cuda", "train.micro_batch_size": 2, "model.width": 64, "model.tied_head": True}
    graphed = train(chats, tmp_path / "graph", name, on_gpu, steps=8)
    assert "in a CUDA graph" in capsys.readouterr().err
    eager = train(chats, tmp_path / "eager", name, on_gpu | {"train.cuda_graph": False}, steps=8)
    assert_near(curves(graphed), curves(eager), 1e-3)


@pytest.mark.gpu
def test_a_loss_that_waits_for_the_gpu_is_told_what_to_set(story, tmp_path):
    """In a process of its own, because a failed recording may spoil CUDA for the rest of it."""
    plugin = tmp_path / "waits.py"
    plugin.write_text(EXAMPLE.read_text().replace("return miss**", "return miss.max().item() * miss**"))
    command = ["train", story, "--preset=tiny", "--steps=2", "--plugin", plugin, "--method=focal", "--out"]
    refused = run_cli(*command, tmp_path / "graph")
    assert refused.returncode == 2
    assert "train.cuda_graph=false" in refused.stderr
    assert run_cli(*command, tmp_path / "eager", "--set=train.cuda_graph=false").returncode == 0
