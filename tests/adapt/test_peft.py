"""LoRAs to and from peft, which is the oracle."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, Origin, write_bundle
from stoker.interop import huggingface, open_model
from stoker.model import AdapterSettings, CausalLM, build
from stoker.model.adapters.merging import fingerprint
from stoker.tokenizer import train_char
from support import assert_near, random_weights, small_spec

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = list(range(3, 23))
TOKENIZER = train_char(["".join(map(chr, range(40, 107)))], False)


def saved_base(folder, name="llama-3", seed=0, **changes):
    spec = small_spec(name, **changes)
    huggingface.write_folder(Bundle(spec, random_weights(spec, seed), TOKENIZER), folder)
    return folder


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def their_logits(model):
    return model.eval()(torch.tensor([IDS])).logits[0]


def our_logits(folder):
    return stoker.load(folder, device="cpu").logits(IDS)


def saved_by_peft(base, folder, vocabulary=None, **options):
    model = in_transformers(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama-3", "q,k,v,out,gate,up,down"),
        ("qk-norm", "q,v"),
        ("relu2", "up"),
        ("gpt2", "q,v,down"),
        ("gpt2-grouped-relu2-untied", "k,out"),
    ],
)
def test_ours_gives_the_same_logits_in_peft(name, targets, tmp_path):
    plain = small_spec(name)
    spec = plain.adapted(AdapterSettings(kind="lora", rank=3, alpha=2, targets=targets))
    weights, base = random_weights(spec), saved_base(tmp_path / "base", name)
    origin = Origin(str(base), fingerprint(plain, weights))
    write_bundle(Bundle(spec, weights, TOKENIZER, origin), tmp_path / "ours")
    folder = stoker.export(tmp_path / "ours", tmp_path / "peft", format="peft")
    expected = CausalLM(build(spec, weights))(torch.tensor([IDS]))[0]
    assert (folder / "base").exists() == ("grouped" in name)  # whose export is another spec, with K and V repeated
    assert_near(their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder)), expected, 1e-5)
    assert_near(their_logits(in_transformers(stoker.export(folder, tmp_path / "merged"))), expected, 1e-5)
    assert (their_logits(in_transformers(base)) - expected).norm() > 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-3", {}),
        ("qk-norm", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "lora_alpha": 3}),
        ("llama-3", {"rank_pattern": {"v_proj": 11}, "alpha_pattern": {r"1\.self_attn.q_proj": 2}}),
        ("llama-3", {"layers_to_transform": [1], "modules_to_save": ["norm"]}),
        ("llama-grouped-tied-bias", {"target_modules": ["k_proj", "embed_tokens", "lm_head"], "bias": "all"}),
        ("llama-grouped-tied-bias", {"modules_to_save": ["lm_head"]}),
        ("llama-3", {"vocabulary": 70, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-grouped-tied-bias", {"vocabulary": 70, "target_modules": ["embed_tokens", "v_proj"]}),
        ("llama-grouped-tied-bias", {"bias": "lora_only"}),
        ("llama-grouped-tied-bias", {"trainable_token_indices": [9, 4]}),
        ("gpt2", {"trainable_token_indices": {"wte": [5]}}),
        ("qk-norm", {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [7, 5]}}),
        (
            "qk-norm",
            {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["up_proj"], "modules_to_save": ["q_norm"]},
        ),
    ],
)
def test_pefts_gives_the_same_logits_here_and_goes_back(name, options, tmp_path):
    expected = their_logits(saved_by_peft(saved_base(tmp_path / "base", name), tmp_path / "peft", **options))
    assert_near(our_logits(tmp_path / "peft"), expected, 1e-5)
    assert_near(their_logits(in_transformers(stoker.export(tmp_path / "peft", tmp_path / "merged"))), expected, 1e-5)
    again = stoker.export(tmp_path / "peft", tmp_path / "again", format="peft")
    named = json.loads((again / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert_near(their_logits(peft.PeftModel.from_pretrained(in_transformers(named), again)), expected, 1e-5)


def test_an_embedding_may_lose_its_spare_rows_but_no_token(tmp_path):
    base = saved_base(tmp_path / "base", vocab_size=80)
    expected = their_logits(saved_by_peft(base, tmp_path / "fits", TOKENIZER.vocab_size))
    assert_near(our_logits(tmp_path / "fits"), expected, 1e-5)
    saved_by_peft(base, tmp_path / "short", 60)
    with pytest.raises(StokerError, match="too few rows"):
        open_model(tmp_path / "short")


def test_a_chat_template_needs_no_tokenizer_beside_it(tmp_path):
    saved_by_peft(saved_base(tmp_path / "base"), tmp_path / "peft")
    (tmp_path / "peft" / "chat_template.jinja").write_text(template := "{{ messages[0].content }}?")
    assert open_model(tmp_path / "peft").tokenizer.chat_template == template


def test_an_export_with_its_base_can_move(adapted, tmp_path):
    moved = stoker.export(adapted("lora"), tmp_path / "here", format="peft").rename(tmp_path / "there")
    assert_near(our_logits(moved), our_logits(adapted("lora")), 1e-5)


def test_an_adapter_for_another_base(tmp_path):
    saved_by_peft(saved_base(tmp_path / "base"), tmp_path / "theirs")
    folder = stoker.export(tmp_path / "theirs", tmp_path / "ours", format="peft")
    others = {"its weights differ.*stoker_base.json": {"seed": 1}, r"it has .*q_proj as \(64, 32\)": {"width": 48}}
    others |= {"the base has no model.layers.1": {"layers": 1}, "the base has no model": {"name": "gpt2"}}
    others |= {"it has no update for the base's model.layers.2": {"layers": 3}}
    for number, (said, changes) in enumerate(others.items()):
        edit(folder, base_model_name_or_path=str(saved_base(tmp_path / str(number), **changes)))
        with pytest.raises(StokerError, match=f"is an adapter for another base than .*{number}: {said}"):
            open_model(folder)
        (folder / "stoker_base.json").unlink(missing_ok=True)


def test_an_adapter_is_not_applied_twice(tmp_path):
    saved_by_peft(saved_base(tmp_path / "base"), tmp_path / "theirs", target_modules=["o_proj"])
    folder = stoker.export(tmp_path / "theirs", tmp_path / "ours", format="peft")
    edit(folder, base_model_name_or_path=str(stoker.export(folder, tmp_path / "merged")))
    with pytest.raises(StokerError, match="its weights differ"):
        open_model(folder)


def test_adapters_that_are_refused(tmp_path):
    base, good = saved_base(tmp_path / "base"), tmp_path / "good"
    saved_by_peft(base, good)
    for number, (changes, said) in enumerate(
        [
            ({"use_dora": True}, "use_dora=True.*merge_and_unload"),
            ({"a_later_variant": {"size": 2}}, "a_later_variant="),
            ({"r": 4}, "has the rank 8, and .* says 4"),
            ({"target_modules": ["q_proj"]}, "v_proj, which .* leaves out"),
            ({"layers_to_transform": 0}, r"layers\.1.*leaves out"),
            ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
            ({"peft_type": "IA3"}, "the type IA3"),
            ({"task_type": "SEQ_CLS"}, "the task SEQ_CLS"),
            ({"lora_alpha": "8"}, "lora_alpha='8'"),
            ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
            ({"base_model_name_or_path": None}, "names no base"),
            ({"base_model_name_or_path": str(tmp_path / "gone")}, "does not open. The model .*gone does not exist"),
            ({"base_model_name_or_path": "."}, "is an adapter itself"),
        ]
    ):
        edit(folder := shutil.copytree(good, tmp_path / str(number)), **changes)
        with pytest.raises(StokerError, match=said):
            open_model(folder)
    with pytest.raises(StokerError, match="has no adapter for --format peft"):
        stoker.export(base, tmp_path / "out", format="peft")
    file = good / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[1:]), tmp_path / "fewer")
    (tmp_path / "fewer").replace(file)
    with pytest.raises(StokerError, match="incomplete"):
        open_model(good)
    file.rename(good / "adapter_model.bin")
    with pytest.raises(StokerError, match="only as safetensors"):
        open_model(good)
