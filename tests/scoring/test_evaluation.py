import json
import math
import statistics
from collections import Counter
from xml.etree import ElementTree

import pytest

import stoker
from engine.small import greedy, logprobs_of, small_model
from stoker import StokerError
from stoker.engine.sampling import child_seed
from support import prose, read_jsonl, run_cli, write_rows

WHO = ["The stoker", "A fireman", "Old Zoë", "The engine", "Her brother", "Nobody"]
CHOICES = ["feeds the boiler", "eh", "hears wet coal", "sfeed"]


@pytest.fixture(scope="module")
def model(trained):
    return stoker.load(trained, precision="fp32")


@pytest.fixture
def quiz(tmp_path):
    rows = [{"query": who, "choices": CHOICES, "gold": gold} for who in WHO for gold in (0, 1, 1)]
    return write_rows(tmp_path / "quiz.jsonl", rows)


def logprob(model, context, continuation, window=64):
    ids, count = model.tokenizer.encode(context + continuation)[-window - 1 :], len(continuation)
    return logprobs_of(model, ids[:-1])[range(-count, 0), ids[-count:]].sum().item()


def error_of(values):
    return statistics.stdev(values) / math.sqrt(len(values))


def test_multiple_choice(model, quiz):
    plain, normalised = [], []
    for row in read_jsonl(quiz)[:16]:
        scores = {text: logprob(model, row["query"], f" {text}") for text in CHOICES}
        plain.append(max(scores, key=scores.get) == CHOICES[row["gold"]])
        normalised.append(max(scores, key=lambda text: scores[text] / len(text)) == CHOICES[row["gold"]])
    assert sum(plain) != sum(normalised)
    found = stoker.evaluate(model, task=quiz, limit=16)
    assert (found.accuracy, found.accuracy_stderr) == pytest.approx((sum(plain) / 16, error_of(plain)))
    assert (found.accuracy_norm, found.accuracy_norm_stderr) == pytest.approx(
        (sum(normalised) / 16, error_of(normalised))
    )
    assert (found.rows, found.chance) == (16, 0.25)


def test_last_words_with_contexts_that_do_not_fit(model, tmp_path, capsys):
    contexts = [prose(seed, 2).strip()[:-6].rstrip() for seed in range(6)]
    words = [model.tokenizer.decode(greedy(model, model.tokenizer.encode(each)[-20:], 1)) for each in contexts]
    words = [word if row % 3 and word.strip() else "Z" for row, word in enumerate(words)]
    file = write_rows(
        tmp_path / "a.jsonl", [{"context": c, "continuation": w} for c, w in zip(contexts, words, strict=True)]
    )
    found = stoker.evaluate(model, task=file, context=20, separator="")
    assert 0 < found.accuracy == sum(word != "Z" for word in words) / 6
    nats = -sum(logprob(model, *pair, window=20) for pair in zip(contexts, words, strict=True))
    assert found.word_perplexity == pytest.approx(math.exp(nats / 6), rel=1e-3)
    assert "in 6 of 6 rows, the model sees only the last 20 tokens" in capsys.readouterr().err


def test_an_answer_longer_than_the_context_is_scored_in_pieces(model, quiz, capsys):
    def in_fours(answer):
        return sum(logprob(model, WHO[0] + answer[:at], answer[at : at + 4], 8) for at in range(0, len(answer), 4))

    expected = [in_fours(f" {text}") if len(text) >= 8 else logprob(model, WHO[0], f" {text}", 8) for text in CHOICES]
    found = stoker.evaluate(model, task=quiz, context=8, limit=1)
    assert found.tasks[0].records[0]["logprobs"] == pytest.approx(expected, abs=1e-3)
    assert "in 1 of 1 row, the model sees only the last 8 tokens" in capsys.readouterr().err


def test_generated_answers_are_greedy(tmp_path):
    model, prompts = small_model(), [f"{n}+{n}=" for n in range(8)]
    written = [model.tokenizer.decode(greedy(model, model.tokenizer.encode(each), 6)) for each in prompts]
    stop = written[0][3]
    rows = [{"prompt": each, "answer": "X" if n % 2 else written[n][0]} for n, each in enumerate(prompts)]
    found = stoker.evaluate(model, task=write_rows(tmp_path / "a.jsonl", rows), max_tokens=6, stop=stop, answer="^.")
    replies = [text.partition(stop)[0] for text in written]
    assert [record["reply"] for record in found.tasks[0].records] == replies
    assert found.accuracy == sum(reply[:1] == row["answer"] for reply, row in zip(replies, rows, strict=True)) / 8 > 0
    assert found.stopped == sum(stop in text for text in written) / 8


def test_accuracy_against_flops(tmp_path):
    model, prompts = small_model(layers=1), [f"{n}=" for n in range(20)]
    file = write_rows(tmp_path / "a$b$.jsonl", [{"prompt": each, "answer": "5"} for each in prompts])
    bare = stoker.Engine(model)
    sampled = [
        stoker.search(bare, each, "best-of", 32, seed=child_seed(7, row), max_tokens=2, temperature=3.0).candidates
        for row, each in enumerate(prompts)
    ]
    digits = [[next((c for c in each.text[::-1] if c.isdigit()), None) for each in row] for row in sampled]

    options = {"task": file, "max_tokens": 2, "answer": r"\d", "temperature": 3.0, "seed": 7}
    found = stoker.evaluate(model, vote=32, **options).searches[1]
    assert found.accuracy == sum(Counter(filter(None, row)).most_common(1)[0][0] == "5" for row in digits) / 20
    assert found.flops == pytest.approx(bare.stats().flops / 20)

    def knows(prompt, completion):
        assert prompt in prompts
        return [c for c in completion if c.isdigit()][-1:] == ["5"]

    found = stoker.evaluate(model, best_of="1,32", beam=[4], scorer=knows, chart=tmp_path / "a.svg", **options)
    greedy_point, one, many, beam = found.searches
    assert one.accuracy < many.accuracy == sum("5" in row for row in digits) / 20
    assert greedy_point.flops == one.flops < beam.flops < many.flops
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_models_side_by_side(trained, story, quiz, tmp_path):
    other = stoker.train(
        story, tmp_path / "other", preset="tiny", steps=1, tokenizer="char", settings={"eval.samples": 0}
    )
    words = write_rows(tmp_path / "words.csv.jsonl", [{"text": "The stoker feeds"}, {"text": "Nobody hears"}])
    (text := tmp_path / "text.txt").write_text(prose(1, 9))
    flags = ["--task", quiz, "--task", words, "--text", text, "--records", tmp_path / "rows.jsonl"]
    first, second = json.loads(run_cli("eval", other.path, trained.path, *flags, "--json").stdout)["models"]
    assert second["loss"] < first["loss"] - 3 * first["loss_stderr"]
    assert second["accuracy"] == statistics.fmean(task["accuracy"] for task in second["tasks"])
    marks = [row["correct"] for row in read_jsonl(tmp_path / "rows.jsonl") if row["task"] == "quiz"]
    gains = [after - before for before, after in zip(marks[:18], marks[18:], strict=True)]
    assert (second["tasks"][0]["gain"], second["tasks"][0]["gain_stderr"]) == pytest.approx(
        (sum(gains) / 18, error_of(gains))
    )
    table = run_cli("eval", other.path, trained.path, *flags).stdout.splitlines()
    assert table[0].split() == [other.path, trained.path]
    (line,) = (line for line in table if line.startswith("quiz (multiple-choice, 18 rows)"))
    assert line.endswith(f"{second['tasks'][0]['accuracy']:.2%} ± {100 * second['tasks'][0]['accuracy_stderr']:.2f}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": None}, "--text SOURCE, --task FILE"),
        ({"task": None, "text": "a.txt", "shots": 1}, "--shots goes with --task"),
        ({"limit": 0}, "--limit must be at least 1"),
        ({"shot": 1}, "Did you mean 'shots'"),
        ({"answer": "("}, "no regular expression"),
        ({"template": "Who?"}, "needs a field in braces"),
        ({"template": "{who}"}, "line 1, has no value for 'who'"),
        ({"examples": "quiz.jsonl"}, "needs --shots"),
        ({"vote": "1,x"}, "vote"),
        ({"vote": 4}, "generated answers"),
        ({"chart": "a.svg"}, "go with --best-of"),
        ({"records": "quiz.jsonl"}, "would overwrite"),
        ({"task": ".", "records": "quiz.jsonl"}, "would overwrite"),
        ({"records": "none/a.jsonl"}, "no folder"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(options, message, quiz, monkeypatch):
    monkeypatch.chdir(quiz.parent)
    with pytest.raises(StokerError, match=message):
        stoker.evaluate("./no-model", **{"task": quiz} | options)


def test_a_later_model_is_checked_before_any_is_scored(model, quiz, capsys):
    for later, message in [("no-model", "does not exist"), (quiz, "not a model"), (small_model(), "model 2.*line 1")]:
        with pytest.raises(StokerError, match=message):
            stoker.evaluate([model, later], task=quiz)
    assert "Scoring" not in capsys.readouterr().err


def test_a_row_that_the_model_cannot_take_is_named(model, quiz):
    with pytest.raises(StokerError, match="line 1: These characters are not in the model's vocabulary"):
        stoker.evaluate(model, task=quiz, template="{query} €")
