"""With an adapter, the rows of tokens that the base never learnt train too, so that replies stop."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import stoker
from stoker import StokerError, kernels
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.cost_model import memory
from stoker.cost_model.workload import Workload
from stoker.interop import huggingface, open_model
from stoker.model import AdapterSettings, CausalLM, ModelSpec, build, parameter_table
from stoker.model.adapters.merging import Merged
from stoker.model.adapters.tokens import untrained_tokens
from stoker.optim import OptimizerSettings
from stoker.parallel import ParallelSettings
from stoker.tokenizer import Tokenizer, train_bpe
from support import DEVICE, assert_near, exhaustive, outcome, random_weights, read_jsonl, small_spec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END, UNUSED = 257, 258, 259
ASKS = [{"role": "user", "content": "Q7"}]


def tokenizer(**changes):
    backend = tokenizers.Tokenizer.from_str(train_bpe([""], 257, True).definition)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|unused|>"])
    return Tokenizer(backend.to_str(), 0, 0, **changes)


def saved_base(folder, tied):
    """Its three last rows are alike, so no update to the blocks can make it prefer the token that ends a turn."""
    spec = small_spec("llama-3", vocab_size=260, context=64, tied_head=tied)
    weights = random_weights(spec)
    for name in weights.keys() & {"embedding.weight", "head.weight"}:
        weights[name][START:] = 0
    huggingface.write_folder(Bundle(spec, weights, tokenizer()), folder)
    return folder


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    chats = [[{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "ok"}] for n in range(40)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    bases = {tied: saved_base(folder / f"base-{tied}", tied) for tied in (True, False)}

    def train(out, kind, tied=True, steps=30, model=None, **settings):
        given = {key.replace("__", "."): value for key, value in settings.items()}
        usual = {"adapter.kind": kind, "train.batch_size": 2, "train.context": 64, "train.device": "cpu"}
        usual |= {"eval.samples": 0, "base.compare": False, "optimizer.lr": 0.8 if kind == "prefix" else 0.02}
        options = {"base": model or bases[tied], "chat_template": CHATML, "steps": steps, "settings": usual | given}
        return stoker.train(folder / "chats.jsonl", out, **options)

    return train


def reply(model):
    loaded = stoker.load(model, device="cpu")
    ids = loaded.tokenizer.encode_chat(ASKS)
    for _ in range(3):
        ids.append(int(loaded.logits(ids)[-1].argmax()))
    assert END in loaded.tokenizer.stop_ids
    return loaded.tokenizer.decode(ids[-3:])


@pytest.mark.parametrize("tied", [True, False])
def test_replies_stop_in_stoker_and_in_the_exports(tied, tune, tmp_path):
    peft = pytest.importorskip("peft")
    result = tune(tmp_path / "run", "lora", tied)
    assert open_model(result, merge=False).spec.adapter.tokens == (START, END)
    merged, lora = (stoker.export(result, tmp_path / form, format=form) for form in ("hf", "peft"))
    assert {reply(model) for model in (result, merged, lora)} == {"ok<|im_end|>"}

    ours = stoker.load(result, device="cpu")
    assert ours.generate(ours.tokenizer.encode_chat(ASKS), temperature=0, max_tokens=9) == "ok"
    for folder, kind in ((merged, transformers.AutoModelForCausalLM), (lora, peft.AutoPeftModelForCausalLM)):
        model, theirs = kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        ids = theirs.apply_chat_template(ASKS, add_generation_prompt=True, return_dict=False)
        assert_near(model(torch.tensor([ids])).logits[0], ours.logits(ids), 1e-4)
        written = model.generate(torch.tensor([ids]), max_new_tokens=9, eos_token_id=theirs.eos_token_id)
        assert theirs.decode(written[0, len(ids) :]) == "ok<|im_end|>"


@pytest.mark.parametrize("kind", ["bottleneck", exhaustive("qlora")])
def test_other_kinds_stop_too(kind, tune, tmp_path):
    assert reply(tune(tmp_path, kind)) == "ok<|im_end|>"


def test_a_run_resumes_and_an_adapter_goes_on_with_more_tokens(tune, tmp_path):
    options = {"steps": 4, "checkpoint__every_steps": 2, "adapter__tokens": END}
    first = tune(tmp_path / "first", "prefix", **options)
    expected = outcome(Path(first))
    RunFolder(Path(first)).discard_after(2)
    assert outcome(Path(tune(tmp_path / "first", "prefix", **options))) == expected

    second = tune(tmp_path / "second", "prefix", steps=1, model=first, optimizer__lr=1e-12)
    before, after = (open_model(run, merge=False).weights["embedding_rows.weight"] for run in (first, second))
    assert before.abs().max() > 1e-3
    torch.testing.assert_close(after, torch.cat([torch.zeros_like(before), before]))


@pytest.mark.parametrize(("kind", "tied"), [("lora", True), ("lora", False), ("prefix", False)])
def test_logits_and_gradients_are_those_of_whole_tables(kind, tied):
    tokens = [3, 41]
    spec = small_spec("llama-3", tied_head=tied, logit_cap=20.0).adapted(AdapterSettings(kind=kind, tokens=tokens))
    weights = {name: weight.double() for name, weight in random_weights(spec).items()}
    tables = {"embedding.weight": "embedding_rows.weight"} | ({} if tied else {"head.weight": "head_rows.weight"})
    whole = {name: weights[name].index_add(0, torch.tensor(tokens), weights[rows]) for name, rows in tables.items()}
    model, oracle = build(spec, weights), build(spec.adapted(spec.adapter.with_tokens(None)), weights | whole)
    for name in tables:
        oracle.get_parameter(name).requires_grad_(True)
    ids = torch.tensor([[3, 5, 41, 3, 7, 41, 9]])
    assert_near(CausalLM(model)(ids), CausalLM(oracle)(ids), 1e-6)
    for each in (model, oracle):
        each.loss(each(ids[:, :-1]), ids[:, 1:], z_loss=0.01).backward()
    for name, rows in tables.items():
        assert model.get_parameter(name).grad is None
        assert_near(model.get_parameter(rows).grad, oracle.get_parameter(name).grad[tokens], 1e-6)
        assert_near(Merged(spec, weights)[name], whole[name], 1e-6)


@pytest.mark.parametrize("tied", [True, exhaustive(False)])
def test_the_fused_head_gives_the_gradients_of_the_reference(tied):
    spec = small_spec("llama-3", layers=1, tied_head=tied).adapted(AdapterSettings(kind="lora", tokens=[3, 41]))
    ids, found = torch.tensor([[3, 5, 41, 3, 7, 41, 9, 3, 3]], device=DEVICE), []
    for backend in ("reference", "own"):
        model = build(spec, {name: weight.to(DEVICE) for name, weight in random_weights(spec).items()})
        with kernels.use(backend):
            model.summed_loss(ids[:, :-1], ids[:, 1:]).backward()
        found.append(torch.cat([model.get_parameter(name).grad for name in parameter_table(spec) if "_rows" in name]))
    assert_near(found[1], found[0], 2e-3)


def test_which_tokens_count_as_untrained():
    trained = {"embedding.weight": torch.randn(260, 32, generator=torch.Generator().manual_seed(0))}
    used, chat_model = [0, START, END], tokenizer(chat_template=CHATML, stop_ids=[END])
    assert untrained_tokens(used, tokenizer(), trained) == {START, END}
    assert untrained_tokens(used, tokenizer(chat_template=CHATML), trained) == {START, END}
    assert untrained_tokens([*used, UNUSED], chat_model, trained) == {UNUSED}
    head = trained["embedding.weight"].clone()
    head[END], head[START] = head[UNUSED] + 0.01, 0
    assert untrained_tokens(used, chat_model, trained | {"head.weight": head}) == {START, END}


def test_bad_token_lists():
    with pytest.raises(StokerError, match=r"goes with an adapter\.kind"):
        AdapterSettings.parse({"tokens": "1,2"})
    with pytest.raises(ValueError, match=r"adapter\.tokens has 900"):
        small_spec("llama-3").adapted(AdapterSettings(kind="lora", tokens="900,2"))


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "tied"), [("lora", True), ("qlora", False), ("bottleneck", False)])
def test_graphed_steps_train_the_rows(kind, tied, tune, tmp_path):
    graphed = tune(tmp_path / "graphed", kind, tied, train__device="cuda", train__precision="bf16")
    tune(tmp_path / "plain", kind, tied, train__device="cuda", train__precision="fp32", kernels="reference")
    fast, plain = (read_jsonl(tmp_path / run / "metrics.jsonl") for run in ("graphed", "plain"))
    assert fast[0]["grad_norm"] == pytest.approx(plain[0]["grad_norm"], rel=0.03)
    assert [line["loss"] for line in fast[:3]] == pytest.approx([line["loss"] for line in plain[:3]], rel=0.05)
    assert reply(graphed) == "ok<|im_end|>"
    model = stoker.load(graphed)
    assert model.generate(model.tokenizer.encode_chat(ASKS), temperature=0, max_tokens=9) == "ok"


def test_the_planner_counts_the_copy_of_the_head():
    def peak(tokens):
        spec = ModelSpec(vocab_size=2**17, width=256, layers=1, context=64)
        spec = spec.adapted(AdapterSettings(kind="lora", tokens=tokens))
        return memory.peak(Workload(spec, OptimizerSettings(), ParallelSettings(), 1, 1)).buffers

    assert peak((1, 2)) - peak(()) == 2 * 2**17 * (256 + 64)
