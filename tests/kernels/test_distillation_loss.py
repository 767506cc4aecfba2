"""The fused distillation loss, against its definition in float64."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_checks import dtypes, large, make
from stoker import kernels
from stoker.kernels import SoftTargets, cross_entropy, linear_distillation
from stoker.kernels.backend import forward_only
from support import DEVICE, TOLERANCE, assert_near

OWN = pytest.param("own", marks=pytest.mark.triton)
backends = pytest.mark.parametrize("backend", ["reference", OWN, large("auto")])


def problem(rows, vocab, dtype, their_vocab=None, layout="dense", **how):
    """The models differ in width, and a third of the rows have no label."""
    targets = torch.randint(vocab, (2, rows, 2), device=DEVICE)[..., 0]
    targets[:, 1::3], targets[:, 0] = -100, vocab - 1
    x, head = make((2, rows, 16), dtype, layout), make((vocab, 16), dtype, layout) / 4
    theirs = make((2, rows, 32), dtype, layout), make((their_vocab or vocab, 32), dtype, layout) / 4
    return x.requires_grad_(), head.requires_grad_(), targets, SoftTargets(*theirs, **how)


def definition(x, head, targets, teacher, cap=0.0, z_loss=0.0):
    def logits(rows, weight, cap):
        z = rows[targets >= 0].double() @ weight.double().T
        return cap * (z / cap).tanh() if cap else z

    z, heat = logits(x, head, cap), teacher.temperature
    p = F.pad((logits(teacher.x, teacher.weight, teacher.cap) / heat).softmax(1), (0, len(head) - len(teacher.weight)))
    soft = heat**2 * F.kl_div((z / heat).log_softmax(1), p, reduction="sum")
    hard = F.cross_entropy(z, targets[targets >= 0], reduction="sum")
    return (1 - teacher.share) * hard + teacher.share * soft + z_loss * z.logsumexp(1).square().sum()


def check(backend, x, head, targets, teacher, **options):
    with kernels.use(backend):
        loss = linear_distillation(x, head, targets, teacher, **options)
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in (x, head)]
    expected, tolerance = definition(*exact, targets, teacher, **options), TOLERANCE[x.dtype]
    assert_near(loss, expected, tolerance, "loss")
    if expected.requires_grad:
        (-0.3 * loss).backward()
        (-0.3 * expected).backward()
    for name, ours, theirs in zip(("dx", "dW"), (x, head), exact, strict=True):
        if theirs.grad is not None:
            assert_near(ours.grad, theirs.grad, tolerance, name)


@backends
@dtypes
@pytest.mark.parametrize(("share", "temperature"), [(0.5, 2.0), (1.0, 1.0), (0.9, 0.5)])
def test_it_is_the_definition(backend, dtype, share, temperature):
    check(backend, *problem(7, 67, dtype, share=share, temperature=temperature))


@backends
@pytest.mark.parametrize("layout", ["sliced", "transposed"])
def test_caps_a_z_loss_and_a_student_with_spare_tokens(backend, layout):
    case = problem(5, 200, torch.float32, 70, layout, temperature=3.0, cap=1.5)
    check(backend, *case, cap=2.0, z_loss=0.05)


@backends
def test_a_hard_value_is_the_cross_entropy_with_the_whole_gradient(backend):
    x, head, targets, teacher = problem(7, 67, torch.float32, share=0.9)
    with kernels.use(backend):
        loss = linear_distillation(x, head, targets, replace(teacher, hard_value=True), z_loss=0.05)
    assert_near(loss, definition(x, head, targets, replace(teacher, share=0.0), z_loss=0.05), 1e-5)
    whole = definition(x, head, targets, teacher, z_loss=0.05)
    for ours, theirs in zip(*(torch.autograd.grad(each, (x, head)) for each in (loss, whole)), strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.triton
def test_a_vocabulary_of_several_tiles(monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.distillation.TILE_COLUMNS", 128)
    check("own", *problem(4, 300, torch.float32, 250, temperature=2.0))


@backends
def test_a_frozen_head_and_no_gradient(backend):
    x, head, targets, teacher = problem(4, 67, torch.float32)
    check(backend, x, head.detach(), targets, teacher)
    with torch.no_grad():
        check(backend, x, head, targets, teacher)


@backends
def test_a_copy_of_the_teacher_has_nothing_to_learn_and_no_labels_give_zero(backend):
    x, head, targets, teacher = problem(4, 67, torch.float32)
    for labels, soft in ((targets, SoftTargets(x, head, 1.0, 2.0)), (torch.full_like(targets, -1), teacher)):
        with kernels.use(backend):
            loss = linear_distillation(x, head, labels, soft)
        for each in (loss, *torch.autograd.grad(loss, (x, head))):
            assert each.abs().max() < 1e-5


@backends
def test_chunks_change_nothing(backend, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 1)
    if backend != "reference":
        monkeypatch.setattr("stoker.kernels.gpu.cross_entropy.CHUNK_LOGITS", 2**14)
    check(backend, *problem(140, 60, torch.float32, temperature=2.0))


def test_the_reference_never_holds_all_the_logits(monkeypatch):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 128 * 300)
    case = problem(500, 300, torch.float32)
    with kernels.use("reference"), Sizes() as sizes:
        linear_distillation(*case).backward()
    assert sizes.largest == 128 * 300


@pytest.mark.parametrize("change", [{"share": 1.5}, {"temperature": 0.0}, {"weight": torch.zeros(68, 32)}])
def test_bad_arguments(change):
    x, head, targets, teacher = problem(4, 67, torch.float32)
    with pytest.raises(ValueError, match=r"share|tokens"):
        linear_distillation(x, head, targets, replace(teacher, **change))


@pytest.mark.gpu
@pytest.mark.parametrize(("vocab", "temperature"), [(50257, 2.0), (128256, 1.0)])
def test_real_vocabularies(vocab, temperature):
    check("auto", *problem(1500, vocab, torch.bfloat16, temperature=temperature))


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize("kind", ["swiglu", "gelu"])
def test_a_teachers_feed_forward_gives_the_bits_of_training(kind, dtype):
    width = 80 if kind == "swiglu" else 40
    shapes = [(2, 9, 24), (width, 24), (width,), (24, 40), (24,)]
    operands = [make(shape, dtype) / 4 for shape in shapes]
    with kernels.use("own"):
        trained = kernels.feed_forward(*operands, kind)
        with forward_only():
            assert not torch.is_grad_enabled()
            assert torch.equal(kernels.feed_forward(*operands, kind), trained)
