"""Capped logits, the z-loss and split vocabularies, against their definition in float64."""

import pytest
import torch
import torch.nn.functional as F

from kernel_checks import dtypes, large, make
from stoker import kernels
from stoker.kernels.split_loss import split_cross_entropy
from support import DEVICE, TOLERANCE, assert_near

BOTH = {"cap": 2.0, "z_loss": 0.05}
GEMMA_AND_PALM = {"cap": 30.0, "z_loss": 1e-4}
each_option = pytest.mark.parametrize("options", [{"cap": 2.0}, {"z_loss": 0.05}, BOTH], ids=["cap", "z", "both"])
OWN = pytest.param("own", marks=pytest.mark.triton)
backends = pytest.mark.parametrize("backend", ["reference", OWN, large("auto")])


def problem(shape, vocab, dtype, layout="dense"):
    """x, a head that gives logits of about unit size, and strided targets of which a third are missing."""
    targets = torch.randint(vocab, (*shape[:-1], 2), device=DEVICE)[..., 0]
    targets[..., 1::3], targets[..., 0] = -100, vocab - 1
    head = make((vocab, shape[-1]), dtype, layout) / shape[-1] ** 0.5
    return make(shape, dtype, layout).requires_grad_(), head.requires_grad_(), targets


@torch.enable_grad()
def assert_is_the_definition(loss, gradients, upstream, x, head, targets, cap=0.0, z_loss=0.0):
    tolerance = TOLERANCE.get(x.dtype, 1e-12)
    x, head = (t.detach().double().requires_grad_() for t in (x, head))
    z = cap * (x @ head.T / cap).tanh() if cap else x @ head.T
    rows = F.cross_entropy(z.flatten(0, -2), targets.flatten(), reduction="none").view(targets.shape)
    rows = rows + z_loss * z.logsumexp(-1) ** 2 * (targets >= 0)
    expected = rows if loss.dim() else rows.sum()
    assert_near(loss, expected, tolerance, "loss")
    wanted = torch.autograd.grad(expected, (x, head), upstream.double())
    for name, actual, exact in zip(("dx", "dW"), gradients, wanted, strict=False):
        assert_near(actual, exact, tolerance, name)


def check_whole(backend, reduction, x, head, targets, **options):
    with kernels.use(backend):
        loss = kernels.linear_cross_entropy(x, head, targets, reduction, **options)
    upstream = torch.randn_like(loss) if loss.dim() else loss.new_tensor(-0.3)
    gradients = torch.autograd.grad(loss, (x, head), upstream) if loss.requires_grad else ()
    assert_is_the_definition(loss, gradients, upstream, x, head, targets, **options)


def on_every_rank(backend, sizes, x, head, targets, **options):
    """Each rank's loss, and the number of gathers. A first pass records what the ranks send in the second."""
    sent = [[] for _ in sizes]

    def run(rank, gather):
        first = sum(sizes[:rank])
        with kernels.use(backend):
            return split_cross_entropy(x, head[first:][: sizes[rank]], targets, first, max(sizes), gather, **options)

    for rank, log in enumerate(sent):
        with torch.no_grad():
            run(rank, lambda t, log=log: log.append(t.clone()) or t[None])
    gathered = [torch.stack(tensors) for tensors in zip(*sent, strict=True)]
    replays = [list(gathered) for _ in sizes]
    losses = [run(rank, lambda t, replay=replay: replay.pop(0)) for rank, replay in enumerate(replays)]
    assert not any(replays)
    return losses, len(gathered)


def check_split(backend, sizes, x, head, targets, **options):
    losses, gathers = on_every_rank(backend, sizes, x, head, targets, **options)
    assert all(torch.equal(loss, losses[0]) for loss in losses)
    upstream, trained = losses[0].new_tensor(-0.3), [t for t in (x, head) if t.requires_grad]
    shares = [torch.autograd.grad(loss, trained, upstream) for loss in losses if loss.requires_grad]
    gradients = [sum(share.double() for share in each) for each in zip(*shares, strict=True)]
    assert_is_the_definition(losses[0], gradients, upstream, x, head, targets, **options)
    return gathers


@each_option
def test_the_references_are_the_definition(options):
    inputs = problem((3, 13, 21), 65, torch.float64)
    check_whole("reference", "sum", *inputs, **options)
    check_whole("reference", "none", *inputs, **options)
    check_split("reference", [20, 1, 44], *inputs, **options)


@pytest.mark.triton
@dtypes
@each_option
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_options(dtype, options, reduction):
    check_whole("own", reduction, *problem((3, 5, 21), 65, dtype, "sliced"), **options)


@pytest.mark.triton
@each_option
def test_options_where_the_exponential_head_would_run(options):
    check_whole("own", "sum", *problem((5, 8), 1025, torch.float32), **options)


@pytest.mark.triton
@pytest.mark.parametrize(("cap", "size"), [(30.0, 1.0), (30.0, 8.0), (10_000.0, 1.0), (2.0, 50.0)])
def test_the_cap_is_exact_from_tiny_logits_to_saturated_ones(cap, size):
    x, head, targets = problem((16, 8), 65, torch.float32)
    check_whole("own", "sum", x * size, head, targets, cap=cap)


@pytest.mark.triton
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_options_in_several_chunks_and_without_gradients(reduction, monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.cross_entropy.CHUNK_LOGITS", 128 * 64)
    inputs = problem((131, 8), 60, torch.float16)
    check_whole("own", reduction, *inputs, **BOTH)
    with torch.no_grad():
        check_whole("own", reduction, *inputs, **BOTH)


@pytest.mark.triton
def test_options_compile_without_a_graph_break():
    x, head, targets = problem((6, 8), 65, torch.float32)

    def loss(x, head):
        return sum(kernels.linear_cross_entropy(x, head, targets, how, **BOTH).sum() for how in ("sum", "none")) / 2

    with kernels.use("own"):
        actual = torch.compile(loss, fullgraph=True, backend="aot_eager")(x, head)
    gradients = torch.autograd.grad(actual, (x, head))
    assert_is_the_definition(actual, gradients, torch.ones_like(actual), x, head, targets, **BOTH)


@pytest.mark.triton
@dtypes
@pytest.mark.parametrize(("options", "layout"), [({}, "dense"), (BOTH, "transposed")], ids=["plain", "both"])
def test_split(dtype, options, layout):
    x, head, targets = problem((2, 9, 21), 135, dtype, layout)
    targets[1, :6] = torch.tensor([0, 63, 64, 65, 66, 134])  # on each side of each border
    check_split("own", [64, 1, 70], x, head, targets, **options)


@pytest.mark.triton
def test_uneven_parts_cut_the_same_chunks(monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.cross_entropy.CHUNK_LOGITS", 140 * 64)  # all of the smaller part's logits
    assert check_split("own", [70, 9], *problem((131, 8), 79, torch.float16), **BOTH) == 2


@backends
def test_split_without_gradients_labels_or_a_trained_head(backend):
    sizes, (x, head, targets) = [5, 7], problem((9, 8), 12, torch.float32)
    with torch.no_grad():
        check_split(backend, sizes, x, head, targets, **BOTH)
    check_split(backend, sizes, x, head.detach(), targets, **BOTH)
    for rows, labels in [(x, torch.full_like(targets, -100)), (x[:0], targets[:0])]:
        for loss in on_every_rank(backend, sizes, rows, head, labels, **BOTH)[0]:
            assert loss == 0
            assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (x, head)))
    assert all(loss.isnan() for loss in on_every_rank(backend, sizes, x, head, torch.full_like(targets, 12))[0])


@pytest.mark.triton
def test_split_keeps_small_probabilities_in_fp16():
    """The second part's probabilities are near 1e-7, which fp16 holds with one or two bits."""
    x, targets = torch.ones(4, 8, device=DEVICE).half(), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    head = torch.tensor([1.0, -1.0], device=DEVICE).half()[:, None].repeat(1, 8).requires_grad_()
    loss = on_every_rank("own", [1, 1], x, head, targets)[0][1]
    (gradient,) = torch.autograd.grad(loss * 4096, head)
    assert_near(gradient[1], torch.full((8,), -16.0).exp() * 4 * 4096, 5e-3)


def test_bad_options_and_parts_are_refused():
    x, head, targets = problem((4, 8), 12, torch.float32)
    for options in [{"cap": -1.0}, {"cap": torch.inf}, {"z_loss": -1.0}, {"z_loss": torch.nan}]:
        with pytest.raises(ValueError, match="finite and at least 0"):
            kernels.linear_cross_entropy(x, head, targets, **options)
    for part, first, largest in [(head, 0, 11), (head[:0], 0, 12), (head, -1, 12)]:
        with pytest.raises(ValueError, match="a part has"):
            split_cross_entropy(x, part, targets, first, largest, lambda t: t[None])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["own", "auto"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("vocab", [50_257, 128_256])
def test_options_at_real_sizes(backend, reduction, vocab):
    check_whole(backend, reduction, *problem((1021, 256), vocab, torch.bfloat16), **GEMMA_AND_PALM)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["own", "auto"])
@pytest.mark.parametrize("options", [{}, GEMMA_AND_PALM], ids=["plain", "both"])
@pytest.mark.parametrize("sizes", [[25_129, 25_128], [128_256 // 8] * 8], ids=["gpt2", "llama-3"])
def test_split_at_real_sizes(backend, options, sizes, monkeypatch):
    monkeypatch.setattr("stoker.kernels.gpu.cross_entropy.CHUNK_LOGITS", 2**23)
    assert check_split(backend, sizes, *problem((1021, 256), sum(sizes), torch.bfloat16), **options) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_losses_replay_in_a_cuda_graph(split):
    """Recording also fails if anything waits for the GPU."""
    x, head, targets = problem((256, 64), 1100, torch.bfloat16)

    def step():
        if split:
            loss = split_cross_entropy(x, head, targets, 0, len(head), lambda t: t[None], **BOTH)
        else:
            loss = kernels.linear_cross_entropy(x, head, targets, **BOTH)
        return loss.detach(), torch.autograd.grad(loss, (x, head))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        loss, gradients = step()
    x.detach().normal_()
    graph.replay()
    assert_is_the_definition(loss, gradients, torch.ones_like(loss), x, head, targets, **BOTH)
