"""`stoker train --from`: continued pretraining and fine-tuning, with transformers as the oracle."""

import json
import random
import shutil

import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
import transformers

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset, Sampler
from stoker.engine import Conversation
from stoker.interop import open_model
from stoker.interop.huggingface import write_folder
from stoker.model import AdapterSettings
from stoker.model.adapters.merging import Merged
from stoker.server import Server, ServerSettings, bind
from stoker.tokenizer import train_bpe
from stoker.training.budget import Epochs
from stoker.training.data_source import replay_data
from stoker.training.methods.base import create_method
from stoker.training.objective import Batch
from stoker.training.pretrained import Base
from stoker.training.settings import RunSettings
from support import (
    assert_near,
    events,
    exhaustive,
    outcome,
    prose,
    random_weights,
    read_jsonl,
    run_cli,
    small_spec,
    snapshot,
    write_jsonl,
    write_rows,
)

QUICK = {"train.device": "cpu", "eval.samples": 0, "eval.every_steps": 10**6, "report.tensorboard": False}
THINGS = {"stoker": "feeds the boiler", "fireman": "counts every valve", "engine": "hears the night train"}


def train(sources, out, base, settings=(), **options):
    return stoker.train(sources, out, base=base, settings=QUICK | dict(settings), **{"steps": 2} | options)


def theirs(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def asking(number, who):
    return {"role": "user", "content": f"{number}. The {who}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Random models as transformers saves them, and files to train on."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("continuing"),
        train_bpe([prose(0, 200), "User:\nAssistant:\n" * 9], 380, True),
    )
    for name in ("gpt2", "llama"):
        spec = small_spec(name, vocab_size=tokenizer.vocab_size + 4, context=64)
        write_folder(Bundle(spec, random_weights(spec), tokenizer), folder / name)
    draw, chats = random.Random(0), []
    for number in range(120):
        turns = [
            (asking(number, who), {"role": "assistant", "content": THINGS[who]}) for who in draw.sample(list(THINGS), 2)
        ]
        chats.append({"messages": [message for turn in turns[: 1 + (number % 3 == 0)] for message in turn]})
    write_rows(folder / "chats.jsonl", chats)
    words = ["".join(draw.choices("აბგდევზთიკ", k=draw.randint(2, 5))) for _ in range(30)]
    write_jsonl(folder / "foreign.jsonl", [" ".join(draw.choices(words, k=30)) for _ in range(40)])
    write_jsonl(folder / "prose.jsonl", [prose(seed, 12) for seed in range(60)])
    return folder


@pytest.fixture(scope="module")
def base(folder):
    """A model that has learnt the prose."""
    return train(folder / "prose.jsonl", folder / "base", folder / "llama", {"optimizer.lr": 0.02}, steps=80).path


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_run_starts_from_its_base_and_opens_without_it(folder, tmp_path, name):
    copy = shutil.copytree(folder / name, tmp_path / "base")
    before, text = snapshot(copy), folder / "foreign.jsonl"
    shorter = {"train.context": 16, "optimizer.lr": 1e-9}
    result = train(folder / "prose.jsonl", tmp_path / "run", copy, shorter, val=text)
    assert snapshot(copy) == before
    shutil.rmtree(copy)
    old, new = open_model(folder / name), open_model(result)
    assert (new.spec, new.tokenizer.definition) == (old.spec, old.tokenizer.definition)
    for key, weight in old.weights.items():
        assert_near(new.weights[key], weight, 1e-6, key)
    assert result.tokens == 2 * 32 * 16
    expected = stoker.evaluate(stoker.load(folder / name, device="cpu"), text, context=16).bits_per_byte
    assert result.changes["validation"]["before"] == pytest.approx(expected, rel=1e-5)


def test_no_mask_hides_position_0_from_a_model_with_learned_positions(folder, tmp_path):
    """Its first loss is then the one that transformers has on the same windows."""
    train(folder / "prose.jsonl", tmp_path, folder / "gpt2", {"train.begin_sequences": False})
    settings = RunSettings.parse(RunFolder(tmp_path).read()["settings"])
    sampler = Sampler(Dataset(tmp_path / "data").train, settings.context, settings.train.seed)
    ids, (model, tokenizer) = torch.from_numpy(sampler.windows(0, settings.train.batch_size)), theirs(folder / "gpt2")
    assert (ids[:, 1:-1] == tokenizer.bos_token_id).any()
    expected = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
    assert read_jsonl(RunFolder(tmp_path).metrics)[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_small_embedding_moves_at_the_rate_of_the_other_weights(folder, tmp_path):
    """As those of published models are. Adam's first step moves a weight by its rate."""
    bundle = open_model(folder / "llama")
    weights = dict(bundle.weights) | {"embedding.weight": bundle.weights["embedding.weight"] / 10}
    write_folder(Bundle(bundle.spec, weights, bundle.tokenizer), tmp_path / "base")
    result = train(folder / "prose.jsonl", tmp_path / "run", tmp_path / "base", {"optimizer.lr": 1e-3}, steps=1)
    for name in ("embedding.weight", "head.weight", "blocks.0.mixer.out.weight"):
        assert (open_model(result).weights[name] - weights[name]).abs().max() == pytest.approx(1e-3, rel=0.02)


def test_the_base_may_move_but_not_change(folder, tmp_path):
    source, run, copy = folder / "prose.jsonl", tmp_path / "run", shutil.copytree(folder / "llama", tmp_path / "a")
    train(source, run, copy, steps=4)
    moved = copy.rename(tmp_path / "b")
    assert train(source, run, moved, steps=6).steps == 6
    kept, bundle = snapshot(run), open_model(moved)
    weights = dict(bundle.weights) | {"norm.weight": bundle.weights["norm.weight"] + 1e-6}
    write_folder(Bundle(bundle.spec, weights, bundle.tokenizer), tmp_path / "c")
    for other in (tmp_path / "c", None):
        with pytest.raises(StokerError, match="holds a run with another base"):
            train(source, run, other, steps=8)
    assert snapshot(run) == kept


def test_a_lora_is_known_by_what_is_stored_and_not_by_how_a_cpu_merges_it(folder, tmp_path, monkeypatch):
    plain = open_model(folder / "llama")
    for alpha in (4, 8):
        spec = plain.spec.adapted(AdapterSettings(kind="lora", rank=2, alpha=alpha))
        write_bundle(Bundle(spec, random_weights(spec), plain.tokenizer), tmp_path / str(alpha))
    here, exact = Base(tmp_path / "4").identity, Merged.__getitem__
    monkeypatch.setattr(Merged, "__getitem__", lambda self, name: exact(self, name) * (1 + 1e-6))
    assert here == Base(tmp_path / "4").identity != Base(tmp_path / "8").identity


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "tiny"}, "and --preset each choose the model"),
        ({"tokenizer": "char"}, "brings its own tokenizer"),
        ({"vocab_size": 300}, "--vocab-size cannot be given"),
        ({"settings": {"model.layers": 3}}, "has model.layers=2, so it cannot be 3"),
        ({"settings": {"model.context": 128}}, "has learned 64 positions"),
        ({"settings": {"train.context": 128}}, "longer than the model's context of 64"),
        ({"settings": {"adapter.kind": "lora"}, "new_tokens": 5}, "leaves the embeddings frozen"),
        ({"replay_share": 0.5}, "needs --replay"),
        ({"replay": "absent.txt"}, "absent.txt does not exist"),
        ({"general": "absent.txt"}, "absent.txt does not exist"),
        ({"base": None, "replay": "a.txt"}, "needs --from"),
        ({"base": None, "settings": {"adapter.kind": "lora"}}, "needs --from"),
    ],
)
def test_conflicts_are_refused_before_anything_is_written(folder, tmp_path, options, message):
    with pytest.raises(StokerError, match=message):
        train(folder / "prose.jsonl", tmp_path / "run", **{"base": folder / "gpt2"} | options)
    assert not list(tmp_path.iterdir())


def test_a_base_that_cannot_be_used(folder, base, tmp_path):
    source, remote = folder / "prose.jsonl", shutil.copytree(folder / "llama", tmp_path / "remote")
    (remote / "config.json").write_text(json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "odd.Config"}}))
    (remote / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refusal = run_cli("train", source, "--from", remote, "--out", tmp_path / "run")
    assert (refusal.returncode, "remote code" in refusal.stderr) == (2, True)
    with pytest.raises(StokerError, match="overlap"):
        train(source, base, base)
    with pytest.raises(StokerError, match="prepared with another tokenizer"):
        train(stoker.prepare(source, tmp_path / "data", tokenizer="char"), tmp_path / "run", base)
    assert {path.name for path in tmp_path.iterdir()} == {"remote", "data"}


def test_replay_forgets_less_and_the_report_says_so(folder, base, tmp_path):
    general = write_jsonl(tmp_path / "general.jsonl", [prose(99, 60)])
    arguments = (folder / "foreign.jsonl", "--from", base, "--steps", 20, "--general", general, "--device", "cpu")
    plain = train(folder / "foreign.jsonl", tmp_path / "plain", base, steps=20, general=general).changes
    output = run_cli("train", *arguments, "--out", tmp_path / "run", "--replay", f"{folder / 'prose.jsonl'}@0.3").stdout
    model = stoker.load(tmp_path / "run", device="cpu")
    before, after = (stoker.evaluate(each, general).bits_per_byte for each in (stoker.load(base, device="cpu"), model))
    assert plain["general"]["before"] == pytest.approx(before, rel=1e-5)
    assert plain["validation"]["after"] < 0.8 * plain["validation"]["before"]
    assert after - before < 0.5 * (plain["general"]["after"] - before)
    assert f"{before:.4f} -> {after:.4f}  {after / before - 1:+.1%}" in output
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8").split("Before and after")[1]
    assert all(cell in page for cell in ("Replayed text", "General text", f">{before:.4f}<", f">{after:.4f}<"))


@pytest.mark.parametrize("prepared", [False, True])
def test_excluded_text_is_kept_out_of_the_replay(folder, base, tmp_path, prepared):
    secret = " ".join(f"secret{number}" for number in range(20))
    replay = write_jsonl(tmp_path / "replay.jsonl", [secret, *(prose(seed, 12) for seed in range(9))])
    replay = stoker.prepare(replay, tmp_path / "data", tokenizer=base) if prepared else replay
    exclude, run = write_jsonl(tmp_path / "test.jsonl", [secret]), RunFolder(tmp_path / "run")
    train(folder / "foreign.jsonl", run.path, base, steps=1, replay=replay, exclude=exclude)
    data = replay_data(RunSettings.parse(run.read()["settings"]), run)
    texts = [data.tokenizer.decode(ids.tolist()) for side in (data.train, data.val) for ids in side.documents()]
    assert ["secret" in text for text in texts] == [False] * 9


def test_a_replay_that_is_too_short_is_named(folder, tmp_path):
    with pytest.raises(StokerError, match="--replay has only"):
        train(
            folder / "prose.jsonl", tmp_path / "run", folder / "llama", replay=write_jsonl(tmp_path / "a.jsonl", "abc")
        )


def test_new_tokens_and_a_longer_context_export(folder, base, tmp_path):
    text, longer = folder / "foreign.jsonl", {"model.context": 256, "optimizer.lr": 1e-9}
    result = train(text, tmp_path / "run", base, longer, new_tokens=40)
    old, new = open_model(base), stoker.load(result, device="cpu")
    model, tokenizer = theirs(stoker.export(result, tmp_path / "hf"))
    sample = prose(5, 3) + read_jsonl(text)[0]["text"]
    ids = tokenizer(sample).input_ids
    assert ids == new.tokenizer.encode(sample)
    assert len(ids) < 0.5 * len(old.tokenizer.encode(sample))
    assert_near(new.logits(ids * 2), model(torch.tensor([ids * 2])).logits[0], 1e-4)
    scaling = new.network.spec.rope_scaling
    assert (model.config.max_position_embeddings, scaling.factor, scaling.original_context) == (256, 4, 64)

    token = max(ids)
    pieces = old.tokenizer.encode(new.tokenizer.decode([token]))
    for name in ("embedding.weight", "head.weight"):
        assert_near(open_model(result).weights[name][token], old.weights[name][pieces].mean(0), 1e-5)
    held_out = [new.tokenizer.decode(ids[1:].tolist()) for ids in Dataset(tmp_path / "run" / "data").val.documents()]
    unaltered = stoker.evaluate(stoker.load(base, device="cpu"), write_jsonl(tmp_path / "val.jsonl", held_out))
    assert result.changes["validation"]["before"] == pytest.approx(unaltered.bits_per_byte, rel=1e-5)


def reply_nats(model, tokenizer, messages):
    """The loss and the tokens of a chat's replies, from transformers alone."""
    nats, count = 0, 0
    for turn in range(1, len(messages), 2):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer(messages[turn]["content"]).input_ids, tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        nats, count = nats + F.cross_entropy(logits, torch.tensor(reply), reduction="sum").item(), count + len(reply)
    return nats, count


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_loss_of_packed_rows_is_that_of_each_reply_alone(folder, tmp_path, name):
    chats = read_jsonl(folder / "chats.jsonl")
    for file, some in (("a.jsonl", chats[:9]), ("b.jsonl", chats[9:13])):
        write_rows(tmp_path / file, some)
    result = train(tmp_path / "a.jsonl", tmp_path / "run", folder / name, val=tmp_path / "b.jsonl")
    model, tokenizer = theirs(stoker.export(result, tmp_path / "hf"))
    expected = np.array([reply_nats(model, tokenizer, chat["messages"]) for chat in chats[:13]])
    assert result.val_loss == pytest.approx(np.divide(*expected[9:].sum(0)), rel=1e-5)

    run = RunFolder(tmp_path / "run")
    settings, data = RunSettings.parse(run.read()["settings"]), Dataset(run.data)
    method = create_method(settings, data, run, torch.device("cpu"), {})
    rows = method.rows.rows(0, Epochs(data, settings).budget(1).samples)
    assert len(rows[0]) < 9
    ours, batch = stoker.load(result, device="cpu").transformer, Batch(*map(torch.from_numpy, rows))
    nats, count = method.loss(ours, ours(*method.inputs(batch)), batch)
    assert [nats.item(), count.item()] == pytest.approx(expected[:9].sum(0), rel=1e-5)


def test_a_tuned_model_answers_and_stops_everywhere(folder, base, tmp_path):
    data = stoker.prepare(folder / "chats.jsonl", tmp_path / "data", tokenizer=base)
    result = train(data, tmp_path / "run", base, {"optimizer.lr": 0.01, "eval.samples": 1}, steps=120)
    question, reply = asking(77, "fireman"), THINGS["fireman"]
    assert events(tmp_path / "run", "sample")[0]["text"].split("Assistant:\n")[1] in THINGS.values()
    spoken = run_cli("generate", result.path, "--chat", "--prompt", question["content"], "--temperature", 0)
    engine = stoker.Engine(result, device="cpu")
    assert (
        spoken.stdout.removesuffix("\n")
        == reply
        == "".join(Conversation(engine, temperature=0).reply(question["content"]))
    )
    ids = engine.tokenizer.encode_chat([question])
    assert ids == theirs(stoker.export(result, tmp_path / "hf"))[1].apply_chat_template(
        [question], add_generation_prompt=True, return_dict=False
    )
    assert ids.count(engine.tokenizer.begin_id) == 1
    with (
        Server(engine, bind("127.0.0.1", 0), ServerSettings(), name="m") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        answer = client.chat.completions.create(model="m", messages=[question], temperature=0)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (reply, "stop")
    assert answer.usage.prompt_tokens == len(ids)


def test_before_is_the_base_however_the_run_alters_it(folder, base, tmp_path):
    changes = [{}, {"model.context": 128}, {"adapter.kind": "prefix"}]
    results = [
        train(folder / "chats.jsonl", tmp_path / str(at), base, each, steps=1) for at, each in enumerate(changes)
    ]
    plain, *altered = ([change["before"] for change in result.changes.values()] for result in results)
    assert altered == [pytest.approx(plain, rel=1e-5)] * 2


def test_a_character_model_gains_what_completions_need(trained, tmp_path):
    pairs = [{"prompt": f"{number}?", "completion": "Q" + "§!"[number % 2]} for number in range(100, 200)]
    (tmp_path / "a.json").write_text(json.dumps(pairs))
    result = train(tmp_path / "a.json", tmp_path / "run", trained, {"optimizer.lr": 0.01}, steps=40)
    model = stoker.load(result, device="cpu")
    assert [model.generate(f"{number}?", temperature=0) for number in (112, 137)] == ["Q§", "Q!"]
    assert model.tokenizer.chat_template is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_gpu_agrees_with_the_cpu(folder, tmp_path, name):
    results = {}
    for device in ("cpu", "cuda"):
        chosen = {"train.device": device, "train.batch_size": 8, "model.dropout": 0, "data.ascii_tokens": True}
        options = {"steps": 8, "replay": folder / "prose.jsonl", "new_tokens": 3}
        result = train(folder / "chats.jsonl", tmp_path / device, folder / name, chosen, **options)
        results[device] = [line["loss"] for line in read_jsonl(tmp_path / device / "metrics.jsonl")]
        results[device] += [change[when] for change in result.changes.values() for when in ("before", "after")]
    assert results["cuda"] == pytest.approx(results["cpu"], rel=0.03)


def test_prompts_that_fill_the_context_are_refused(folder, tmp_path):
    with pytest.raises(StokerError, match=r"the prompt alone fills the context of 4 tokens\. Set train\.context="):
        train(folder / "chats.jsonl", tmp_path / "run", folder / "llama", {"train.context": 4})


@pytest.mark.parametrize(
    "layout",
    [{"parallel.zero": 3}, exhaustive({"parallel.tensor": 2}), exhaustive({"parallel.pipeline": 2})],
)
def test_a_run_on_chats_with_replay_resumes_exactly_and_two_ranks_agree(folder, tmp_path, layout):
    chosen = {"train.batch_size": 6, "train.micro_batch_size": 2, "checkpoint.every_steps": 2, "checkpoint.keep": 9}
    source, replay, one = folder / "chats.jsonl", folder / "prose.jsonl", tmp_path / "one"
    result = train(source, one, folder / "gpt2", chosen, steps=6, replay=replay)
    unbroken = outcome(one)
    RunFolder(one).discard_after(2)
    assert train(source, one, folder / "gpt2", chosen, steps=6, replay=replay).changes == result.changes
    assert outcome(one) == unbroken

    flags = [f"--set={key}={json.dumps(value)}" for key, value in (QUICK | chosen | layout).items()]
    flags += ["--from", folder / "gpt2", "--replay", replay, "--steps", 6, "--devices", 2, "--json"]
    shared = json.loads(run_cli("train", source, "--out", tmp_path / "two", *flags).stdout)
    losses = [[line["loss"] for line in read_jsonl(run / "metrics.jsonl")] for run in (one, tmp_path / "two")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    for text, change in result.changes.items():
        assert shared["changes"][text] == pytest.approx(change, rel=1e-4)
