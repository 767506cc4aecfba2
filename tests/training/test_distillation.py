"""`--teacher`: soft targets, and a student cut from the teacher's layers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import stoker
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.interop import open_model
from stoker.model import CausalLM, ForwardContext
from stoker.training.methods.distill import DistillationLoss, keep_layers, spaced_layers
from stoker.training.objective import Batch, CausalLMLoss
from support import assert_near, exhaustive, outcome, random_model, read_jsonl, run_cli, small_spec, write_jsonl

QUICK = {"train.device": "cpu", "train.batch_size": 4, "eval.samples": 0, "report.tensorboard": False}
QUICK |= {"data.val_max_bytes": 400, "checkpoint.keep_every": 2, "distill.temperature": 2}
STUDENT = {"model.width": 32, "model.context": 16, "model.dropout": 0.1}


def distil(story, out, teacher, more=None, **options):
    options = {"preset": "tiny", "steps": 4, "teacher": teacher} | options
    settings = QUICK | (STUDENT if options["preset"] else {"train.context": 16}) | (more or {})
    return stoker.train(story, out, settings=settings, **options)


def losses(run):
    return torch.tensor([[line["loss"], line["grad_norm"]] for line in read_jsonl(Path(run, "metrics.jsonl"))])


@pytest.fixture(scope="module")
def student(story, trained, tmp_path_factory):
    return Path(distil(story, tmp_path_factory.mktemp("student") / "run", trained))


@pytest.mark.parametrize(("small", "large"), [("gpt2", "llama"), ("llama", "gpt2")])
def test_the_objective_is_the_papers_on_whole_logits(small, large):
    """The teacher reads each document as if it were alone, and its spare rows do not count."""
    student = random_model(small_spec(small, logit_cap=3.0), dtype=torch.float64)
    teacher = random_model(small_spec(large, width=48, vocab_size=70, logit_cap=2.0), dtype=torch.float64)
    tokens, targets = torch.randint(2, 67, (2, 3, 12))
    tokens[:, 5], targets[:, 2] = 1, -1
    objective = DistillationLoss(CausalLMLoss(separator=1, begin=1), teacher, 67, share=0.7, temperature=3.0)
    batch = Batch(tokens, targets, torch.zeros(3, dtype=torch.int32))
    loss, count = objective.loss(student, student(*objective.inputs(batch)), batch)

    tokens[:, 0] = 1
    z = CausalLM(student)(tokens, ForwardContext(opens_document=tokens == 1))[targets >= 0]
    u = torch.cat([CausalLM(teacher)(part) for part in tokens.split([5, 7], 1)], 1)[targets >= 0][:, :67]
    soft = F.kl_div((z / 3).log_softmax(1), (u.detach() / 3).softmax(1), reduction="sum")
    expected = 0.3 * F.cross_entropy(z, targets[targets >= 0], reduction="sum") + 0.7 * 9 * soft
    assert count == 33
    assert_near(loss, expected, 1e-6)  # rotary angles are fp32
    ours, theirs = (torch.autograd.grad(each, list(student.parameters())) for each in (loss, expected))
    assert_near(torch.cat([each.flatten() for each in ours]), torch.cat([each.flatten() for each in theirs]), 1e-6)


def test_the_student_takes_the_teachers_tokenizer_over_the_presets(student, trained):
    assert open_model(student).tokenizer.definition == open_model(trained).tokenizer.definition


def test_a_run_resumes_with_its_teacher_wherever_that_lies_and_with_no_other(student, story, trained, tmp_path):
    run = shutil.copytree(student, tmp_path / "run", symlinks=True)
    RunFolder(run).discard_after(2)
    with pytest.raises(stoker.StokerError, match="another teacher"):
        distil(story, run, student)
    with pytest.raises(stoker.StokerError, match="holds a run with the method distill"):
        distil(story, run, None, {"distill.temperature": 1})
    distil(story, run, shutil.copytree(trained.path, tmp_path / "moved", symlinks=True))
    assert outcome(run) == outcome(student)


@pytest.mark.parametrize("more", [{"train.micro_batch_size": 3, "train.recompute": "full"}, {"parallel.offload": True}])
def test_how_it_runs_changes_nothing(student, story, trained, tmp_path, more):
    assert_near(losses(distil(story, tmp_path / "run", trained, more)), losses(student), 1e-4)


def on_two(ranks, story, folder, teacher, layouts):
    for layout in layouts:
        key, value = layout.split("=")
        distil(story, Path(folder, layout), teacher, {f"parallel.{key}": int(value)})


@pytest.mark.parametrize("layouts", [["pipeline=2"], exhaustive(["zero=1", "zero=3"])], ids=str)
def test_two_ranks_train_as_one_does(student, story, trained, tmp_path, layouts):
    on_ranks(2, on_two, story, tmp_path, trained.path, layouts)
    for layout in layouts:
        assert_near(losses(tmp_path / layout), losses(student), 1e-4, layout)


def test_kept_layers_are_spread_and_renumbered(trained):
    assert [spaced_layers(*each) for each in ((1, 6), (3, 12), (4, 4))] == [[0], [0, 6, 11], [0, 1, 2, 3]]
    spec = small_spec("gpt2", layers=12)
    whole = type(open_model(trained))(spec, random_model(spec).state_dict(), None)
    cut, smaller = keep_layers(whole, 3), random_model(small_spec("gpt2", layers=3))
    assert cut.spec == smaller.spec
    assert cut.weights.keys() == smaller.state_dict().keys()
    for ours, theirs in (("blocks.2.mixer.qkv.bias", "blocks.11.mixer.qkv.bias"), ("norm.weight", "norm.weight")):
        assert cut.weights[ours] is whole.weights[theirs]


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_kept_layers_keep_their_kinds(trained, layers):
    spec = small_spec("switch", layers=4, mixers="mamba,attention,latent", window=8)
    cut = keep_layers(type(open_model(trained))(spec, random_model(spec).state_dict(), None), layers)
    student = random_model(type(spec).parse(cut.spec.model_dump())).state_dict()
    assert {name: weight.shape for name, weight in cut.weights.items()} == {n: w.shape for n, w in student.items()}


def test_a_student_starts_from_the_teachers_layers(story, trained, tmp_path):
    flags = [f"--set={key}={value}" for key, value in (QUICK | {"distill.layers": 1, "optimizer.lr": 1e-9}).items()]
    done = run_cli("train", story, "--out", tmp_path / "run", "--teacher", trained.path, "--steps=1", "--json", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["parameters"] < trained.parameters
    theirs = open_model(trained).weights
    for name, weight in load_file(tmp_path / "run/latest/model.safetensors").items():
        assert_near(weight, theirs[name], 1e-5, name)


def test_a_student_that_is_its_teacher_has_no_soft_loss(story, trained, tmp_path):
    run = distil(story, tmp_path / "run", trained, {"distill.soft": 1}, preset=None, base=trained, steps=1)
    assert losses(run).abs().max() < 1e-4


def test_the_context_follows_a_shorter_teacher(student, story, tmp_path):
    run = stoker.train(story, tmp_path / "run", preset="tiny", teacher=student, steps=1, settings=QUICK)
    assert open_model(run).spec.context == 16


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"tokenizer": "bpe", "vocab_size": 300}, {}, "has another vocabulary than the student: token"),
        ({"devices": 2}, {"parallel.tensor": 2}, "parallel.tensor splits it"),
        ({}, {"model.context": 128}, "has a context of 64 tokens"),
        ({}, {"distill.layers": 1}, "distill.layers and --preset"),
        ({"preset": None}, {"distill.layers": 3}, "more than the teacher's 2"),
        ({}, {"distill.soft": 0}, "the teacher has no part"),
        ({}, {"distill.answer_tokens": 9}, "Set distill.answers=1"),
        ({"teacher": None}, {}, "distill.temperature needs a teacher"),
        ({"teacher": "./nowhere"}, {}, "does not exist"),
    ],
)
def test_refusals_leave_nothing(story, trained, tmp_path, options, more, message):
    with pytest.raises(stoker.StokerError, match=message):
        distil(story, tmp_path / "run", **{"teacher": trained, "more": more} | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("learned", [False, True], ids=["rotary", "learned positions in packed documents"])
def test_a_graphed_step_is_the_eager_one_and_the_references(story, trained, tmp_path, capsys, learned):
    ways = {"graph": {}, "eager": {"train.cuda_graph": False}, "reference": {"kernels": "reference"}}
    on_gpu = {"train.device": "cuda", "train.micro_batch_size": 2, "model.width": 64, "model.dropout": 0.0}
    if learned:
        story = write_jsonl(tmp_path / "lines.jsonl", story.read_text().splitlines())
        settings = {"train.device": "cpu", "model.positions": "learned", "eval.samples": 0}
        trained = stoker.train(story, tmp_path / "teacher", preset="tiny", steps=10, settings=settings)
        on_gpu["train.mask_documents"] = True
    runs = {name: losses(distil(story, tmp_path / name, trained, on_gpu | way, steps=8)) for name, way in ways.items()}
    assert "in a CUDA graph" in capsys.readouterr().err
    assert_near(runs["graph"], runs["eager"], 1e-3)
    assert_near(runs["graph"][:, 0], runs["reference"][:, 0], 3e-2)
