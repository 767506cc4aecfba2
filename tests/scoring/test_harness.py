"""The oracle is the harness's own `hf` model, on an export of the same weights."""

import json
import shutil
import sys
from functools import partialmethod

import pytest

import stoker
from stoker.cli import evaluate as commands
from stoker.cli.commands import app
from support import prose, write_rows

needs_harness = pytest.mark.oracle("lm_eval")
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role + '\n' + m.content + '\n' }}{% endfor %}{{ bos_token + 'The\n' }}"
)
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": "gold"},
    "word": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{query}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["!"], "max_gen_toks": 12, "do_sample": False, "num_beams": 1},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import yaml

    folder = tmp_path_factory.mktemp("harness")
    texts = write_rows(folder / "texts.jsonl", [{"text": prose(seed, 9)} for seed in range(200)])
    settings = {"model.context": 32, "eval.samples": 0}
    stoker.export(
        stoker.train(texts, folder / "run", preset="tiny", steps=40, vocab_size=320, settings=settings), folder / "hf"
    )
    (folder / "hf" / "chat_template.jinja").write_text(TEMPLATE)
    choices = ["feeds the boiler", "hears", "wet coal at dawn"]
    rows = [{"query": prose(seed, seed % 7) + "The stoker", "choices": choices, "gold": seed % 3} for seed in range(12)]
    files = {"data_files": {"test": str(write_rows(folder / "quiz.jsonl", rows))}, "cache_dir": str(folder / "cache")}
    (folder / "tasks").mkdir()
    for name, task in TASKS.items():
        local = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "{{query}}"}
        (folder / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | local | task))
    return folder


def through(model, folder, tasks, export=None, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    import stoker.scoring.harness  # noqa: F401  (registers the model)

    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    arguments = {"pretrained": str(export or folder / "hf")} | ({"dtype": "float32"} if model == "hf" else {})
    return simple_evaluate(model, arguments, tasks, device="cpu", task_manager=manager, bootstrap_iters=10, **options)


def flat(value):
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, list | tuple) else [value]


@needs_harness
@pytest.mark.parametrize(("tasks", "chat"), [(list(TASKS), False), (["choice", "write"], True)])
def test_the_adapter_answers_as_the_harness_own_model_does(folder, tasks, chat):
    ours, theirs = (through(model, folder, tasks, apply_chat_template=chat)["samples"] for model in ("stoker", "hf"))
    for task in tasks:
        found, wanted = (flat([row["resps"] for row in samples[task]]) for samples in (ours, theirs))
        assert len(found) >= 12 and found == (wanted if task == "write" else pytest.approx(wanted, rel=1e-4)), task


@needs_harness
@pytest.mark.parametrize("has_begin_token", [True, False])
def test_a_text_opens_with_the_tokenizers_begin_or_else_end_token(folder, tmp_path, has_begin_token):
    """As in Qwen's models, config.json has a begin token that the tokenizer does not name."""
    export = shutil.copytree(folder / "hf", tmp_path / "hf")

    def change(name, **fields):
        (export / name).write_text(json.dumps(json.loads((export / name).read_text()) | fields))

    change("config.json", bos_token_id=70)
    change("generation_config.json", bos_token_id=70)
    change("tokenizer.json", post_processor=None)
    if not has_begin_token:
        change("tokenizer_config.json", bos_token=None)
    assert stoker.load(export).tokenizer.begin_id == 70
    ours, theirs = (through(model, folder, ["rolling"], export)["samples"]["rolling"] for model in ("stoker", "hf"))
    assert flat([row["resps"] for row in ours]) == pytest.approx(flat([row["resps"] for row in theirs]), rel=1e-4)


@needs_harness
def test_a_search_that_stoker_lacks_is_refused(folder):
    with pytest.raises(stoker.StokerError, match="num_beams"):
        through("stoker", folder, ["write"], gen_kwargs={"num_beams": 4})


@needs_harness
def test_both_commands_agree_with_the_harness(folder, monkeypatch):
    from lm_eval.tasks import TaskManager

    # The index of the harness's own thousands of tasks takes half a minute.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr(sys, "argv", ["stoker"])
    theirs = through("hf", folder, ["choice"])["results"]["choice"]
    ours = stoker.evaluate(folder / "run", task=folder / "quiz.jsonl", device="cpu")
    wanted = [theirs[f"{key},none"] for key in ("acc", "acc_stderr", "acc_norm")]
    assert [ours.accuracy, ours.accuracy_stderr, ours.accuracy_norm] == pytest.approx(wanted)
    flags = ["--tasks", folder / "tasks" / "choice.yaml", "--output_path", folder / "out", "--device", "cpu"]
    app(list(map(str, ["harness", folder / "run", *flags])), standalone_mode=False)
    (written,) = (folder / "out").rglob("results*.json")
    assert json.loads(written.read_text())["results"]["choice"]["acc_norm,none"] == theirs["acc_norm,none"]


def test_a_missing_harness_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(commands, "find_spec", lambda name: None)
    with pytest.raises(stoker.StokerError, match="pip install lm-eval"):
        commands.harness(None, "model")
