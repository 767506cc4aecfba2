import json

import pytest

from stoker import StokerError
from stoker.bench import bench
from stoker.bench.generation import Generation, Load
from support import run_cli


def test_both_sides_write_every_token_that_is_counted():
    report = json.loads(
        run_cli("bench", "generate", "--model", "tiny", "--seconds", 0, "--set", "device=cpu", "--json").stdout
    )
    tokens = [(r["case"], r["by"], round(r["tokens_per_second"] * r["milliseconds"] / 1000)) for r in report["results"]]
    cases = {"1 × (32 in, 32 out)": 32, "16 × (51 in, 12 out)": 192}  # shortened to the preset's context
    assert tokens == [(case, by, count) for case, count in cases.items() for by in ("stoker", "transformers")]
    assert 0 < report["serving"]["first_token_median_ms"] <= report["serving"]["first_token_p99_ms"]


def test_packed_forms_are_timed_beside_the_plain_model():
    report = bench("quantized", {"device": "cpu"}, ["4-bit", "llm-int8"], 0, model="tiny")
    assert [result.by for result in report.results] == ["stoker", "4-bit", "llm-int8"] * 3
    plain, four, eight = (result.memory_gib for result in report.results[:3])
    assert four < eight < plain


def test_the_peer_of_a_quantised_model_says_that_it_is_not():
    generation = Generation("tiny", {"device": "cpu"}, 0, "4-bit")
    generation.stoker(load := Load(1, 2, 2))
    assert generation.transformers(load).by == "transformers, not quantised"


def test_refusals():
    with pytest.raises(StokerError, match="a model of your own"):
        bench("quantized", {}, model="gpt2")
    with pytest.raises(StokerError, match="--model goes with"):
        bench("tiny", {}, model="gpt2")
    with pytest.raises(StokerError, match=r"engine\.block_size"):
        bench("generate", {"block_size": 8}, model="tiny")
