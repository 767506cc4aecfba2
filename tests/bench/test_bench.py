import json

import pytest

from stoker import StokerError
from stoker.bench import bench
from stoker.bench.measure import Result, Roofline
from support import GPU, run_cli


def test_a_workload_is_timed_beside_transformers():
    done = run_cli(
        "bench", "tiny", "--seconds", 0, "--set", "train.batch_size=2", "--set", "train.device=cpu", "--json"
    )
    ours, theirs = json.loads(done.stdout)["results"]
    assert (ours["by"], theirs["by"]) == ("stoker", "transformers")
    for result in (ours, theirs):
        assert result["tokens_per_second"] * result["milliseconds"] / 1000 == pytest.approx(2 * 64)


def test_the_roofline_is_the_slower_of_arithmetic_and_traffic():
    roofline = Roofline(flops=1000, bytes=10)
    assert roofline.share(Result("a", "b", milliseconds=4000, flops=2000, bytes=10)) == 0.5
    assert roofline.share(Result("a", "b", milliseconds=4000, flops=2000, bytes=30)) == 0.75


def test_refusals():
    with pytest.raises(StokerError, match="Choose from"):
        bench("everything", {})
    if not GPU:
        with pytest.raises(StokerError, match="not available"):
            bench("attention", {})
