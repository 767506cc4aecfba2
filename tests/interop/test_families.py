"""Each family's folder is the same model, tokenizer and chat in Stoker as in transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker
from stoker.checkpoint.tokenizer_file import read_tokenizer, write_tokenizer
from stoker.interop import open_model

TEXTS = ["The stoker's  café, 日本 1234 e\u0301.\n\n", " Old Zoë", "  \tx", ""]
IDS = list(range(5, 400, 9))
CHATS = [
    [{"role": "user", "content": "The stoker feeds the boiler."}],
    [
        {"role": "system", "content": " Be brief.\n"},
        {"role": "user", "content": "Caf\u0065\u0301 日本 🙂 <| {{ 1 + 1 }}?"},
        {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nA gauge. "},
        {"role": "user", "content": "\n And 12345?  "},
    ],
    [{"role": "user", "content": ""}, {"role": "assistant", "content": "Yes."}],
]
STYLES = ["llama2", "llama3", "mistral", "qwen2"]


@torch.no_grad()
def their_logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor([IDS])).logits[0]


def assert_same_logits(folder, expected=None):
    expected = their_logits(folder) if expected is None else expected
    torch.testing.assert_close(stoker.load(folder, device="cpu").logits(IDS), expected, atol=1e-4, rtol=0)


def assert_same_ids(ours, theirs):
    for text in TEXTS:
        assert [*ours.prompt_prefix, *ours.encode(text)] == theirs(text).input_ids, text
        assert ours.decode(ours.encode(text)) == theirs.decode(ours.encode(text))
    assert (ours.chat_template is None) == (theirs.chat_template is None)
    for chat in CHATS if theirs.chat_template else []:
        for reply in (True, False):
            expected = theirs.apply_chat_template(chat, add_generation_prompt=reply, return_dict=False)
            assert ours.encode_chat(chat, reply) == expected, chat


def test_a_family_loads_and_exports_as_the_same_model(each_model, saved, tmp_path, caplog):
    folder = saved(each_model)
    expected, ours = their_logits(folder), open_model(folder).tokenizer
    assert_same_logits(folder, expected)
    assert_same_ids(ours, AutoTokenizer.from_pretrained(folder))
    assert not [record for record in caplog.records if record.name == "stoker"]

    out = stoker.export(folder, tmp_path / "out")
    torch.testing.assert_close(their_logits(out), expected, atol=1e-4, rtol=0)
    assert_same_logits(out, expected)
    assert_same_ids(ours, AutoTokenizer.from_pretrained(out))
    stops = [json.loads((each / "generation_config.json").read_text())["eos_token_id"] for each in (folder, out)]
    assert stops[0] == stops[1]
    assert ours.stop_ids == set(stops[0] if isinstance(stops[0], list) else stops[:1])
    for again in (open_model(out).tokenizer, read_tokenizer(tmp_path, write_tokenizer(tmp_path, ours))):
        for field in ("begin_id", "end_id", "stop_ids", "prompt_prefix", "chat_template", "named_tokens"):
            assert getattr(again, field) == getattr(ours, field), field


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mistral-window", "qwen2", "qwen3"])
def test_a_sharded_folder_loads(name, saved):
    folder = saved(name, sharded=True)
    assert len(list(folder.glob("model-*.safetensors"))) > 2
    assert_same_logits(folder)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama2", {"rope_parameters": None, "rope_theta": 1e6, "num_key_value_heads": None, "head_dim": None}),
        ("llama2", {"rope_parameters": None, "rms_norm_eps": None, "tie_word_embeddings": None}),
        ("qwen2", {"layer_types": None, "sliding_window": 5, "max_window_layers": 0}),
        ("qwen2-window", {"layer_types": None}),
        ("gpt2", {"tie_word_embeddings": None, "n_inner": None, "architectures": None}),
    ],
)
def test_configs_of_older_releases(name, config, edited):
    assert_same_logits(edited(name, config=config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_load_and_export_unchanged(dtype, edited, tmp_path):
    path = edited("qwen2") / "model.safetensors"
    halves = {name: weight.to(dtype) for name, weight in load_file(path).items()}
    save_file(halves, path, {"format": "pt"})
    assert_same_logits(path.parent)
    exported = load_file(stoker.export(path.parent, tmp_path / "out") / path.name)
    torch.testing.assert_close(exported, halves, atol=0, rtol=0)


def test_a_head_that_differs_from_the_embedding_is_not_tied(saved, edited, caplog):
    assert_same_logits(edited("qwen3", config={"tie_word_embeddings": True}), their_logits(saved("qwen3")))
    assert "the two differ" in caplog.text


def test_layers_that_the_config_leaves_out_are_reported(edited, caplog):
    assert open_model(edited("llama2", config={"num_hidden_layers": 1})).spec.layers == 1
    assert "leaves out, such as model.layers.1." in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_a_vocabulary_with_merges_in_place_of_tokenizer_json(name, saved, edited):
    theirs = AutoTokenizer.from_pretrained(saved(name))
    added = {i: token.__getstate__() for i, token in theirs.added_tokens_decoder.items()}
    folder = edited(name, tokenizer_config={"added_tokens_decoder": added})
    (folder / "tokenizer.json").unlink()
    theirs.backend_tokenizer.model.save(str(folder))
    assert_same_ids(open_model(folder).tokenizer, AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_llamas_spaces_after_special_tokens(legacy, sentencepiece, edited, pieces):
    folder = edited("llama2", tokenizer_config={"legacy": legacy, "add_bos_token": True})
    if sentencepiece:
        (folder / "tokenizer.json").unlink()
        shutil.copy(pieces, folder)
    assert_same_ids(open_model(folder).tokenizer, AutoTokenizer.from_pretrained(folder))


def test_a_pad_token_that_the_model_has_no_row_for(saved, edited):
    folder = edited("llama2", config={"vocab_size": 400})
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight[:400].clone() for name, weight in weights.items()}, folder / "model.safetensors")
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_special_tokens({"pad_token": "<pad>"})
    theirs.save_pretrained(folder)
    ours = open_model(folder).tokenizer
    assert (len(theirs), ours.vocab_size, "pad_token" in ours.named_tokens) == (401, 400, False)
    assert_same_ids(ours, theirs)

    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<pad>")
    with pytest.raises(stoker.StokerError, match="more tokens than its model's 400"):
        open_model(folder)


@pytest.mark.parametrize("place", ["text", "list", "record"])
def test_templates_in_the_older_places(place, saved, edited):
    source = (saved("qwen2") / "chat_template.jinja").read_text()
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": source}]
    file = "chat_template" if place == "record" else "tokenizer_config"
    folder = edited("qwen2", **{file: {"chat_template": named if place == "list" else source}})
    (folder / "chat_template.jinja").unlink()
    assert open_model(folder).tokenizer.chat_template == source


@pytest.mark.parametrize("name", STYLES)
def test_a_message_that_spells_special_tokens_stays_text(name, saved):
    ours, theirs = open_model(saved(name)).tokenizer, AutoTokenizer.from_pretrained(saved(name))
    special = {i: token.content for i, token in theirs.added_tokens_decoder.items() if token.special}
    spelt = "".join(special.values()) + " and " + "\n".join(special.values())
    plain, forged = (
        [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")] for text in ("x", spelt)
    )
    ids = ours.encode_chat(forged)
    assert [i for i in ids if i in special] == [i for i in ours.encode_chat(plain) if i in special]
    assert ours.decode(ids) == theirs.apply_chat_template(forged, add_generation_prompt=True, tokenize=False)
    assert not special.keys() & set(ours.encode(spelt))


@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers_and_templates(name):
    try:
        theirs = AutoTokenizer.from_pretrained("openai-community/gpt2" if name == "gpt2" else name)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    ours = open_model(name).tokenizer
    assert_same_ids(ours, theirs)
    assert ours.stop_ids == {theirs.eos_token_id}
    plain, forged = (ours.encode_chat([{"role": "user", "content": text}]) for text in ("x", theirs.eos_token))
    assert forged.count(theirs.eos_token_id) == plain.count(theirs.eos_token_id)
