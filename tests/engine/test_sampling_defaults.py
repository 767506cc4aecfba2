"""A model's own sampling defaults hold where a request gives none, and never in a measurement."""

import json
import shutil

import pytest

import stoker
from engine.small import engine_of, small_model
from stoker.engine import Conversation, Sampling
from support import read_jsonl, run_cli, write_rows

OWN = {"temperature": 3.0, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
SEEDED = {"seed": 0, "max_tokens": 8}


def model_with(generation_config):
    model = small_model(layers=1, context=96)
    model.generation_config = generation_config
    return model


def chat(model, **options):
    model.tokenizer = model.tokenizer.with_chat_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    return "".join(Conversation(engine_of(model), **options).reply("ABC"))


WAYS = {
    "LanguageModel": lambda model, **options: model.generate("ABC", **options),
    "Engine.generate": lambda model, **options: engine_of(model).generate("ABC", **options)[0].text,
    "Engine.stream": lambda model, **options: [delta.text for delta in engine_of(model).stream("ABC", **options)],
    "search": lambda model, **options: stoker.search(engine_of(model), "ABC", "best-of", 2, **options).text,
    "chat": chat,
}


@pytest.mark.parametrize("way", WAYS)
def test_they_hold_unless_a_value_is_given(way):
    def write(generation_config, **options):
        return WAYS[way](model_with(generation_config), **SEEDED, **options)

    assert write(OWN) == write({}, **OWN) != write({})
    assert write(OWN, temperature=None) == write(OWN)
    assert write(OWN, top_k=None) == write(OWN, top_k=0)
    for key, value in NEUTRAL.items():
        assert write(OWN, **{key: value}) == write({}, **OWN | {key: value})


def test_a_model_that_does_not_sample_is_greedy_until_samples_are_asked_for():
    model, plain = model_with({"do_sample": False, "temperature": 0.6}), model_with({})
    assert model.generate("ABC", **SEEDED) == plain.generate("ABC", temperature=0, **SEEDED)
    assert model.generate("ABC", temperature=2, **SEEDED) == plain.generate("ABC", temperature=2, **SEEDED)
    assert WAYS["search"](model, **SEEDED) == WAYS["search"](plain, **SEEDED)


def test_a_whole_sampling_and_an_engine_without_them_ignore_them():
    expected = engine_of(model_with({})).generate("ABC", **SEEDED)
    assert engine_of(model_with(OWN)).generate("ABC", Sampling(**SEEDED)) == expected
    assert engine_of(model_with(OWN), sampling_defaults=False).generate("ABC", **SEEDED) == expected


def test_those_that_cannot_be_applied_are_named_once(capsys):
    harmless = {"do_sample": True, "num_beams": 1, "typical_p": 1.0, "length_penalty": 2.0, "no_repeat_ngram_size": 0}
    assert engine_of(model_with(harmless | {"top_k": -1})).sampling_defaults == {"top_k": 0}
    assert capsys.readouterr().err == ""
    model = model_with({"min_p": 0.1, "num_beams": 4, "top_p": 0, "top_k": 1})
    assert model.generate("ABC", max_tokens=5) == model.generate("ABC", max_tokens=5, temperature=0)
    assert capsys.readouterr().err.count("min_p=0.1, num_beams=4, top_p=0.") == 1


@pytest.fixture(scope="module")
def folders(trained, tmp_path_factory):
    """One model in Hugging Face's format, without defaults and with them."""
    plain, own = (tmp_path_factory.mktemp("defaults") / "model" for _ in range(2))
    stoker.export(trained, plain)
    path = shutil.copytree(plain, own) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | OWN | {"do_sample": True, "repetition_penalty": 50}))
    return plain, own


def test_they_come_from_the_models_folder_to_the_command_line(folders):
    plain, own = folders
    expected = stoker.load(plain, device="cpu").generate("The", **SEEDED, **OWN | {"repetition_penalty": 1})
    flags = ["--prompt", "The", "--seed", 0, "--max-tokens", 8, "--repetition-penalty", 1, "--device", "cpu"]
    assert run_cli("generate", own, *flags).stdout == expected + "\n"
    assert stoker.load(own, device="cpu").generate("The", repetition_penalty=1, **SEEDED) == expected


def test_they_change_no_score(folders, tmp_path):
    task = write_rows(tmp_path / "task.jsonl", [{"question": "The stoker feeds the", "answer": "boiler"}])
    seen = []
    for number, folder in enumerate(folders):
        judged, records = [], tmp_path / f"records-{number}.jsonl"

        def scorer(prompt, completion, judged=judged):
            judged.append(completion)
            return len(completion)

        options = {"template": "{question}", "max_tokens": 20, "best_of": [3], "scorer": scorer, "seed": 0}
        stoker.evaluate(folder, task=task, records=records, **options)
        seen.append((sorted(judged), [{k: v for k, v in row.items() if k != "model"} for row in read_jsonl(records)]))
    assert seen[0] == seen[1]
    assert seen[0][0]
