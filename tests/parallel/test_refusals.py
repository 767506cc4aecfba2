"""A layout that does not divide is refused, and the one that the message offers is accepted."""

import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stoker.config import nest, parse_assignment, preset
from stoker.errors import StokerError
from stoker.training.settings import RunSettings, stack
from support import run_cli


def refusal(*layers):
    try:
        RunSettings.parse(stack(layers))
    except StokerError as error:
        return str(error)
    return None


def offer(message):
    devices, flags = re.search(r"The nearest layout that does is --devices (\d+)(.*)\.$", message).groups()
    return nest(dict(map(parse_assignment, [f"parallel.devices={devices}", *flags.split()[1::2]])))


def divides(model, train, devices, tensor=1, pipeline=1, replicas=1, schedule="1f1b", **_):
    data, left = divmod(devices, tensor * pipeline)
    stages = pipeline * (2 if schedule == "interleaved" and pipeline > 1 else 1)
    if left or data % replicas or model["layers"] % stages:
        return False
    first = train["first_batch_size"]
    split = all(model[key] % tensor == 0 for key in ("kv_heads", "hidden", "context"))
    return split and first % data == 0 and first >= data * pipeline


@st.composite
def jobs(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    kv_heads, first = one_of(1, 2, 3, 4, 6, 8), one_of(1, 2, 4, 6, 7, 16, 48, 512)
    model = {"kv_heads": kv_heads, "heads": kv_heads * one_of(1, 4), "head_size": 8, "width": 32}
    model |= {"layers": one_of(1, 2, 6, 7, 12, 80), "hidden": one_of(48, 50, 64), "context": one_of(24, 63, 64)}
    train = {"first_batch_size": first, "batch_size": first * one_of(1, 3), "ramp_steps": 10}
    parallel = {key: one_of(1, 1, 2, 3, 4, 8) for key in ("tensor", "pipeline", "replicas")}
    parallel |= {"devices": one_of(1, 2, 3, 4, 6, 8, 12, 64, 1000), "zero": one_of(None, 0, 1, 2, 3)}
    return model, train, parallel | {"schedule": one_of("1f1b", "interleaved"), "offload": one_of(False, False, True)}


SMALL = (
    {"kv_heads": 2, "heads": 2, "width": 32, "layers": 2, "hidden": 48, "context": 24},
    {"first_batch_size": 16, "batch_size": 16, "ramp_steps": 10},
)


@settings(max_examples=400)
@given(jobs())
@example((*SMALL, {"devices": 4, "tensor": 3, "zero": 0, "offload": True}))
@example((*SMALL, {"devices": 1, "replicas": 2, "offload": True}))
def test_exactly_the_layouts_that_divide_are_accepted_and_so_is_each_offer(job):
    model, train, parallel = job
    table = {"model": model, "train": train, "parallel": parallel}
    message = refusal(table)
    if message and "parallel.offload needs" in message:
        assert parallel["offload"] and (parallel["zero"] == 0 or parallel["replicas"] > 1)
        return
    assert (message is None) == divides(model, train, **parallel)
    if message:
        assert refusal(table, offer(message)) is None
        assert parallel["devices"] == 1 or offer(message)["parallel"]["devices"] <= parallel["devices"]


@pytest.mark.parametrize(
    ("name", "asked", "cause", "nearest"),
    [
        ("tiny", "devices=3", "train.batch_size=16 does not divide among 3", "2"),
        ("tiny", "tensor=2", "does not divide --devices 1", "2"),
        ("tiny", "devices=4 tensor=4", "model.kv_heads=2", "4 --set parallel.tensor=2"),
        ("tiny", "devices=4 pipeline=4", "model.layers=2", "4 --set parallel.pipeline=2"),
        ("tiny", "devices=4 replicas=3", "parallel.replicas=3", "4 --set parallel.replicas=2"),
        (
            "tiny",
            "devices=2 pipeline=2 schedule=interleaved chunks=2",
            "parallel.chunks=2",
            "2 --set parallel.schedule=1f1b",
        ),
        ("llama-8b", "devices=64 tensor=16", "model.kv_heads=8", "64 --set parallel.tensor=8"),
        ("llama-8b", "devices=64 tensor=8 pipeline=5", "--devices 64", "64 --set parallel.pipeline=4"),
    ],
)
def test_the_offer_changes_little(name, asked, cause, nearest):
    message = refusal(preset(name), {"parallel": dict(map(parse_assignment, asked.split()))})
    assert cause in message and message.endswith(f"is --devices {nearest}.")


def test_the_command_refuses_before_it_writes(story, tmp_path):
    done = run_cli("train", story, "--out", tmp_path / "run", "--preset", "tiny", "--devices", 3)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert done.stderr.startswith("error: ") and done.stderr.endswith("is --devices 2.\n")
