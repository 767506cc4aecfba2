"""Search, chats, and their commands."""

import json
from collections import Counter
from itertools import product

import pytest
import torch

import stoker
from engine.small import engine_of, logprobs_of, small_model
from stoker import StokerError
from stoker.engine import ContextError, Conversation
from support import run_cli

PROMPT = "ABC"
ONLY = {"logit_bias": dict.fromkeys([8, 9, 19], 100), "top_k": 3, "temperature": 1000, "seed": 0}  # "0", "1", ";"


@pytest.fixture(scope="module")
def engine():
    return engine_of(small_model(layers=1), max_sequences=64)


def test_best_of_takes_the_likeliest_and_counts_its_flops(engine):
    before = engine.stats().flops
    found = stoker.search(engine, PROMPT, "best-of", 6, max_tokens=5, seed=0)
    assert (found.tokens, found.flops) == (30, engine.stats().flops - before)
    ids = engine.encode(PROMPT)
    means = [
        logprobs_of(engine.model, [*ids, *each.tokens])[range(2, 7), each.tokens].mean().item()
        for each in found.candidates
    ]
    assert [each.score for each in found.candidates] == pytest.approx(sorted(means, reverse=True), abs=1e-4)
    assert found.text == engine.tokenizer.decode(found.candidates[0].tokens)


@pytest.mark.parametrize("seed", range(3))
def test_a_vote_takes_the_commonest_answer(engine, seed):
    found = stoker.search(engine, PROMPT, "vote", 31, answer=r";([01])", max_tokens=4, **ONLY | {"seed": seed})
    texts = [each.text for each in found.candidates]
    lasts = Counter(max((text.rfind(f";{d}"), d) for d in "01")[1] for text in texts if ";0" in text or ";1" in text)
    assert 0 < lasts.total() < 31 and lasts[found.answer] == max(lasts.values())


def test_a_vote_without_answers_says_so(engine, capsys):
    assert stoker.search(engine, PROMPT, "vote", 2, answer="never", max_tokens=2).answer is None
    assert "No sample has an answer" in capsys.readouterr().err


def test_beams_find_what_whole_samples_miss(engine):
    goal, seen = "1;0;0;1;1;0;", []

    def scorer(prompt, completion):
        seen.append((prompt, completion))
        return len(completion) if goal.startswith(completion) else -1

    options = {"scorer": scorer, "max_tokens": len(goal), **ONLY}
    assert stoker.search(engine, PROMPT, "beam", 64, keep=2, step=";", **options).text == goal
    assert {(PROMPT, "1;"), (PROMPT, "1;0;")} < set(seen)
    assert stoker.search(engine, PROMPT, "best-of", 128, **options).text != goal
    assert engine.stats().blocks_used == 0


def test_a_wide_beam_is_an_exhaustive_search(engine):
    ids = engine.encode(PROMPT)
    best = max(
        product([8, 9, 19], repeat=2), key=lambda pair: logprobs_of(engine.model, [*ids, *pair])[[2, 3], pair].sum()
    )
    found = stoker.search(engine, PROMPT, "beam", 128, keep=9, step=";", max_tokens=2, **ONLY)
    assert found.candidates[0].tokens == best


def test_a_stop_string_ends_a_beam_and_may_span_steps(engine):
    found = stoker.search(engine, PROMPT, "beam", 8, step=";", stop=";0", scorer=lambda _, text: -len(text), **ONLY)
    assert found.candidates[0].tokens[-2:] == (19, 8) and ";0" not in found.text


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"strategy": "tree"}, "best-of"),
        ({"samples": 129}, "128"),
        ({"answer": "("}, "regular expression"),
        ({"keep": 2}, "for a beam search"),
        ({"strategy": "beam", "keep": 9}, "more than the samples"),
        ({"strategy": "beam", "presence_penalty": 1}, "presence_penalty"),
        ({"temperature": 0}, "samples that differ"),
        ({"scorer": "likelihood"}, "leave it out"),
        ({"scorer": lambda *_: torch.ones(2)}, "must return a number"),
        ({"scorer": lambda *_: "high"}, "must return a number"),
        ({"scorer": lambda *_: float("nan")}, "must return a number"),
    ],
)
def test_impossible_searches_are_refused(engine, bad, words):
    with pytest.raises(StokerError, match=words):
        stoker.search(engine, PROMPT, max_tokens=2, **bad)


def test_a_conversation_remembers_what_fits(capsys):
    engine = engine_of(small_model(layers=1))
    template = "{% for m in messages %}{{ m.role[0] | upper }}:{{ m.content }};{% endfor %}A:"
    engine.tokenizer = engine.tokenizer.with_chat_template(template)
    talk, greedy = Conversation(engine, "BE", max_tokens=4, temperature=0), {"max_tokens": 4, "temperature": 0}
    first, second = ("".join(talk.reply(message)) for message in ("HI", "MORE"))
    assert second == engine.generate(f"S:BE;U:HI;A:{first};U:MORE;A:", **greedy)[0].text
    with pytest.raises(ContextError, match="Shorten it"):
        next(talk.reply("X" * 40))
    third = "".join(talk.reply("THE:LAST:ONE"))
    assert third == engine.generate(f"S:BE;U:MORE;A:{second};U:THE:LAST:ONE;A:", **greedy)[0].text
    assert "oldest turns" in capsys.readouterr().err


def test_generate_searches_with_the_users_scorer(trained, tmp_path):
    (tmp_path / "my judge.py").write_text("def e(prompt, completion):\n    return (prompt + completion).count('e')\n")
    flags = ["generate", trained.path, "--prompt", "The ", "--max-tokens", 12, "--seed", 0, "--json", "--best-of", 5]
    found = json.loads(run_cli(*flags, "--scorer", f"{tmp_path}/my judge.py:e").stdout)
    assert [each["score"] for each in found["candidates"]] == sorted(
        (1 + each["text"].count("e") for each in found["candidates"]), reverse=True
    )
    assert (found["text"], found["tokens"]) == (found["candidates"][0]["text"], 60) and found["flops"] > 0
    for more, words in [
        (["--vote", 3], "only one of"),
        (["--scorer", f"{tmp_path}/my judge.py:f"], "has no function f"),
        (["--scorer", "absent.py:e"], "FILE.py:NAME"),
    ]:
        done = run_cli(*flags, *more)
        assert done.returncode == 2 and words in done.stderr


def test_a_draft_changes_nothing_that_generate_prints(trained):
    flags = ["generate", trained.path, "--max-tokens", 150, "--seed", 3, "--precision", "fp32"]  # bf16 has near ties
    done = run_cli(*flags, "--draft", trained.path)
    assert done.stdout == stoker.load(trained, precision="fp32").generate(max_tokens=150, seed=3) + "\n"
    assert "guesses were right (100%)" in done.stderr


def test_chat_answers_each_line_as_generate_would(trained, tmp_path):
    template, flags = "{% for m in messages %}{{ m.content }} {% endfor %}", ["--max-tokens", 6, "--temperature", 0]
    (tmp_path / "t.jinja").write_text(template)
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": template}))
    lines = "The stoker\r\n\n/new\rThe stoker"
    done = run_cli("chat", trained.path, "--chat-template", tmp_path / "t.jinja", *flags, input=lines)
    flags += ["--chat", "--chat-template", tmp_path / "t.json", "--set", "kernels=reference"]
    alone = run_cli("generate", trained.path, "--prompt", "The stoker", *flags).stdout
    assert done.stdout == 2 * alone.lstrip() and len(alone) == 7
