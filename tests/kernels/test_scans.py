"""The scans, by their references and their kernels, against plain recurrences in float64."""

import pytest
import torch

from kernel_checks import large, make
from recurrences import scan
from stoker import kernels
from support import DEVICE, DTYPES, EXHAUSTIVE, GPU, TOLERANCE, assert_near, exhaustive

SMALL = {
    "linear": (1, 1, 12, 20),
    "mamba2": (1, 2, 20, 12),
    "selective": (11, 5),
    "diagonal": (7, 3),
    "wkv": (11,),
    "conv": (11, 4),
    "shift": (5, 2),
}
USUAL = [
    ("linear", (2, 2, 128, 128)),
    ("mamba2", (2, 2, 128, 128)),
    ("mamba2", (2, 6, 128, 64)),
    ("selective", (208, 16)),
    ("diagonal", (80, 32)),
    ("wkv", (336,)),
    ("conv", (592, 4)),
]
OTHERS = [
    ("mamba2", (1, 3, 64, 64)),
    ("mamba2", (1, 2, 16, 80)),
    ("mamba2", (1, 1, 256, 256)),
    ("selective", (40, 64)),
    ("shift", (592, 2)),
]
LIMIT = TOLERANCE | {torch.float64: 1e-12}
names = pytest.mark.parametrize("name", SMALL)


def own(*case, slow=False):
    marks = exhaustive().marks if slow and not GPU else ()
    return pytest.param(*case, marks=[pytest.mark.triton, *marks])


WAYS = [("reference", torch.float64), *(own("own", dtype, slow=dtype != torch.float32) for dtype in DTYPES)]
ways = pytest.mark.parametrize(("backend", "dtype"), WAYS, ids=str)
two_ways = pytest.mark.parametrize(("backend", "dtype"), [WAYS[0], own("own", torch.float32, slow=True)], ids=str)


def exact(tensor):
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def documents(*rows, every=12):
    return torch.rand(rows, device=DEVICE) < 1 / every


def check_whole(case, opens, backend, layout="dense", slack=1, copies=1):
    """The op gets `copies` of the batch, of which the last is checked."""

    def many(x):
        return x if x is None or copies == 1 else x.repeat(copies, *[1] * (x.dim() - 1))

    leaves = [(many(x) if i in case.by_token else x).detach().requires_grad_() for i, x in enumerate(case.inputs)]
    wide, rows = [exact(x).requires_grad_() for x in case.inputs], case.inputs[0].shape[:2]
    with kernels.use(backend):
        out = case.op(*leaves, opens_document=many(opens))
    expected = case.recurrence(out.new_zeros(rows, dtype=torch.bool) if opens is None else opens, *wide)
    upstream = make(expected.shape, out.dtype, layout)
    gradients = enumerate(torch.autograd.grad(out, leaves, many(upstream)))
    actual = [out[-rows[0] :], *(d[-rows[0] :] if i in case.by_token else d / copies for i, d in gradients)]
    wanted = [expected, *torch.autograd.grad(expected, wide, exact(upstream), materialize_grads=True)]
    assert out.dtype == leaves[0].dtype
    for index, pair in enumerate(zip(actual, wanted, strict=True)):
        assert_near(*map(real, pair), slack * LIMIT[out.dtype], f"result {index}")


@names
@ways
def test_packed_rows(name, backend, dtype):
    """The second row has long documents, so that the state also passes through whole chunks."""
    length = 150 if backend == "reference" or GPU or EXHAUSTIVE else 19
    opens = torch.cat([documents(1, length, every=5), documents(1, length, every=100)])
    opens[0, [15, 16, 17, -1]] = True
    check_whole(scan(name, opens.shape, SMALL[name], dtype, "sliced"), opens, backend, "sliced")


@names
@two_ways
@pytest.mark.parametrize(
    ("rows", "layout"), [((1, 3), "transposed"), exhaustive((2, 2), "expanded"), exhaustive((1, 64), "dense")]
)
def test_rows_of_one_document(name, backend, dtype, rows, layout):
    check_whole(scan(name, rows, SMALL[name], dtype, layout), None, backend, layout)


@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "length", "packed"),
    [
        *(large(*case, torch.bfloat16, 640, True) for case in USUAL),
        *(large(*case, torch.bfloat16, 601, True) for case in OTHERS),
        *(large(*case, torch.float32, 601, True) for case in USUAL),
        *(large(*case, torch.bfloat16, 640, False) for case in USUAL),
    ],
    ids=str,
)
def test_long_rows(name, sizes, dtype, length, packed):
    check_whole(scan(name, (2, length), sizes, dtype), documents(2, length, every=200) if packed else None, "own")


@pytest.mark.whole_gpu(gib=64)
@pytest.mark.parametrize(("name", "sizes"), [large(*case) for case in USUAL], ids=str)
def test_rows_that_a_32_bit_index_would_miss(name, sizes):
    case = scan(name, (2, 601), sizes, torch.bfloat16)
    widest = max(case.inputs[index].numel() for index in case.by_token)
    check_whole(case, documents(2, 601, every=200), "own", copies=2**31 // widest + 2)


@pytest.mark.parametrize("name", [large(name) for name in SMALL])
def test_under_torch_compile(name):
    case = scan(name, (2, 150), SMALL[name], torch.float32, "sliced")
    compiled = torch.compile(case.op, fullgraph=True, backend="aot_eager")
    check_whole(case._replace(op=compiled), documents(2, 150), "own", "sliced")


@names
@pytest.mark.parametrize("backend", ["reference", own("own", slow=True)])
def test_a_document_leaves_the_next_exactly_alone(name, backend):
    first, second = (scan(name, (1, 23), SMALL[name], torch.float32) for _ in range(2))
    opens, edited = torch.arange(23, device=DEVICE)[None] == 9, list(first.inputs)
    for index in first.by_token:
        edited[index] = torch.cat([second.inputs[index][:, :9] * 3, first.inputs[index][:, 9:]], 1)
    with kernels.use(backend):
        a, b = (first.op(*(x.contiguous() for x in inputs), opens_document=opens) for inputs in (first.inputs, edited))
    assert torch.equal(a[:, 9:], b[:, 9:])
    assert not torch.equal(a[:, :9], b[:, :9])


@two_ways
@pytest.mark.parametrize("shift", [-400, 400])
def test_wkv_of_keys_that_overflow_fp32(backend, dtype, shift):
    case = scan("wkv", (1, 14), (6,), dtype)
    case.inputs[0] = case.inputs[0] * torch.tensor([1, 1, 1, 1, 5, 60], device=DEVICE) + shift
    check_whole(case, documents(1, 14), backend, slack=10)


@two_ways
@pytest.mark.parametrize(("name", "index"), [("mamba2", 3), ("selective", 2)])
def test_rates_that_forget_everything_at_once(name, index, backend, dtype):
    case = scan(name, (1, 20), SMALL[name], dtype)
    case.inputs[index][..., ::3, :] *= 1e6
    check_whole(case, None, backend, slack=10)


def test_the_selective_reference_recomputes_long_rows(monkeypatch):
    monkeypatch.setattr("stoker.kernels.scans._MAX_KEPT_STATES", 0)
    check_whole(scan("selective", (2, 40), (5, 3), torch.float64), documents(2, 40), "reference")


def rows_of(pieces, spare, padding):
    """Slots and positions, from pieces of (slot, start, stop)."""
    rows = [(slot, position) for slot, start, stop in pieces for position in range(start, stop)]
    return torch.tensor(rows + [(spare, 0)] * padding, dtype=torch.int32, device=DEVICE).T.contiguous()


def check_steps(case, steps, backend, run=None):
    """Row i of the case is the sequence in slot i, and the last row pads. A step is its pieces, padding and runs."""
    slots, length = case.inputs[0].shape[:2]
    expected = case.recurrence(torch.zeros(slots, length, dtype=torch.bool, device=DEVICE), *map(exact, case.inputs))
    dtype, table = case.inputs[0].dtype, torch.zeros(slots, 1, dtype=torch.int32, device=DEVICE)
    state = expected.new_full((slots, 2, *case.state_shape), torch.nan, dtype=torch.promote_types(dtype, torch.float32))

    def step(rows, runs):
        inputs = [x[tuple(rows)][None] if i in case.by_token else x for i, x in enumerate(case.inputs)]
        stretches = kernels.Stretches(kernels.Pages(table, *rows, 16, runs))
        with kernels.use(backend):
            return case.op(*inputs, carried=kernels.Carried(state[:, 0], stretches))[0]

    for pieces, padding, runs in steps:
        rows = rows_of(pieces, slots - 1, padding)
        assert_near(run(step, rows, runs) if run else step(rows, runs), expected[tuple(rows)], LIMIT[dtype], pieces)
    assert state[:, 1].isnan().all()


@names
@ways
def test_whole_equals_chunked_equals_token_by_token(name, backend, dtype):
    steps = [
        ([(1, 0, 1), (0, 0, 18)], 0, (18,)),  # as the engine launches a step
        ([(0, 18, 19), (1, 1, 3)], 2, ()),  # in a graph for decoding
        ([(1, 3, 4), (0, 19, 21)], 2, (5,)),  # in a graph for prompts
        ([(0, 0, 2), (1, 4, 5)], 0, ()),  # a slot is used again
        ([(0, 2, 3)], 0, ()),
    ]
    check_steps(scan(name, (3, 21), SMALL[name], dtype, "sliced"), steps, backend)


@pytest.mark.parametrize(("name", "sizes"), [large(*case) for case in USUAL + OTHERS], ids=str)
@pytest.mark.parametrize("runs", [(), (300,)], ids=["apart", "tiled"])
def test_one_graph_serves_any_batch(name, sizes, runs):
    batches = [
        [(2, 0, 1), (0, 0, 203), (1, 0, 70)],
        [(0, 203, 204), (1, 70, 71), (2, 1, 299)],
        [(2, 299, 300), (0, 204, 206), (1, 0, 129)],
    ]
    recorded, graph, outputs = rows_of([], 3, 300), torch.cuda.CUDAGraph(), []

    def replay(step, rows, runs):
        if not outputs:
            step(recorded, runs)
            with torch.cuda.graph(graph):
                outputs.append(step(recorded, runs))
        recorded.copy_(rows)
        graph.replay()
        return outputs[0]

    steps = [(pieces, 300 - sum(stop - start for _, start, stop in pieces), runs) for pieces in batches]
    check_steps(scan(name, (4, 300), sizes, torch.bfloat16), steps, "own", replay)


@names
def test_mistakes_are_named(name):
    case, numbers = scan(name, (1, 3), SMALL[name], torch.float32), torch.arange(3, dtype=torch.int32, device=DEVICE)
    state = case.inputs[0].new_zeros(3, *case.state_shape)
    three, two = (kernels.Stretches(kernels.Pages(numbers[:, None], n, n, 16)) for n in (numbers, numbers[:2]))
    for options, message in [
        ({"opens_document": numbers[None]}, "must be bool"),
        ({"opens_document": numbers > 0}, "must be bool of the shape"),
        ({"opens_document": numbers[None] > 0, "carried": kernels.Carried(state, three)}, "not both"),
        ({"carried": kernels.Carried(state, two)}, "one row of 2 tokens"),
        ({"carried": kernels.Carried(state.half(), three)}, "torch.float32"),
        ({"carried": kernels.Carried(state[..., 1:], three)}, "state must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            case.op(*case.inputs, **options)
    for index in range(1, len(case.inputs)):
        with pytest.raises(ValueError, match="must have"):
            case.op(*(torch.cat([x, x]) if i == index else x for i, x in enumerate(case.inputs)))
