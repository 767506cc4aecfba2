import json

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker
from stoker import StokerError
from stoker.checkpoint.atomic import seal
from stoker.checkpoint.bundle import WEIGHTS, write_tensors
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.tokenizer import open_tokenizer, train_bpe, train_char, train_unigram
from support import SPECS, prose, random_weights, small_spec, snapshot

PROBE = "The  stoker's café, 日本 1234 .\n\n <|endoftext|>"
TOKENIZERS = {
    "char": train_char([PROBE], False),
    "char-documents": train_char([PROBE], True),
    "bpe": train_bpe([prose(0, 99)], 320, False),
    "bpe-documents": train_bpe([prose(0, 99)], 320, True),
}


def stored(folder, name, tokenizer):
    spec = small_spec(name, vocab_size=tokenizer.vocab_size, context=64)
    folder.mkdir()
    write_tensors(folder / WEIGHTS, random_weights(spec))
    seal(folder, "stoker-model", {"spec": spec.model_dump(), "tokenizer": write_tokenizer(folder, tokenizer)})
    return folder


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("name", [name for name in SPECS if name != "mixed"])
@torch.no_grad()
def test_an_export_is_the_same_model_in_transformers(name, kind, tmp_path):
    ours = stoker.load(stored(tmp_path / "model", name, TOKENIZERS[kind]), device="cpu")
    out = stoker.export(tmp_path / "model", tmp_path / "hf")
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(out)

    encoded, ids = tokenizer(PROBE, return_tensors="pt", split_special_tokens=True), ours.tokenizer.encode(PROBE)
    assert encoded.input_ids[0].tolist() == ids
    if ours.tokenizer.end_id is not None:
        assert tokenizer("The" + tokenizer.eos_token).input_ids[-1] == ours.tokenizer.end_id
    assert (tokenizer.decode(ids), len(tokenizer)) == (PROBE, ours.tokenizer.vocab_size)
    torch.testing.assert_close(theirs(**encoded).logits[0], ours.logits(ids), atol=1e-4, rtol=0)
    greedy = theirs.generate(**encoded, max_new_tokens=12, do_sample=False)[0, len(ids) :]
    assert tokenizer.decode(greedy, skip_special_tokens=True) == ours.generate(PROBE, max_tokens=12, temperature=0)

    again = stoker.load(out, device="cpu")
    assert again.tokenizer.encode(PROBE) == ids
    assert (again.tokenizer.kind, again.tokenizer.begin_id) == (ours.tokenizer.kind, ours.tokenizer.begin_id)
    torch.testing.assert_close(again.logits(ids), ours.logits(ids), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["gpt2", "llama-3", "qk-norm"])
def test_a_folder_that_transformers_saved_loads(name, tmp_path):
    out = stoker.export(stored(tmp_path / "model", name, TOKENIZERS["bpe"]), tmp_path / "hf")
    theirs = AutoModelForCausalLM.from_pretrained(out)
    # The original GPT-2 was saved without its head, so its names lack a prefix.
    (theirs.base_model if name == "gpt2" else theirs).save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    AutoTokenizer.from_pretrained(out).save_pretrained(tmp_path / "saved")
    original, saved = (stoker.load(tmp_path / folder, device="cpu") for folder in ("model", "saved"))
    ids = saved.tokenizer.encode(PROBE)
    assert ids == original.tokenizer.encode(PROBE)
    assert torch.equal(saved.logits(ids), original.logits(ids))


@torch.no_grad()
def test_a_published_model_gives_its_own_logits():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(name)("A steam engine is a heat engine that").input_ids
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    ours = stoker.load(name, device="cpu")
    assert ours.tokenizer.encode("A steam engine is a heat engine that") == ids
    torch.testing.assert_close(ours.logits(ids), theirs(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("kind", ["unigram", "spm-unigram", "spm-bpe", "openai-community/gpt2", "google-t5/t5-small"])
def test_other_tokenizers_export_with_their_ids(kind, several, tmp_path):
    if kind == "unigram":
        tokenizer = train_unigram([prose(0, 99)], 320, several)
    elif kind.startswith("spm"):
        options = {"model_type": kind[4:], "vocab_size": 320, "byte_fallback": True, "hard_vocab_limit": False}
        lines = iter(prose(0, 99).splitlines())
        sentencepiece.SentencePieceTrainer.Train(sentence_iterator=lines, model_prefix=tmp_path / "spm", **options)
        tokenizer = open_tokenizer(str(tmp_path / "spm.model"), several)
    else:
        try:
            tokenizer = open_tokenizer(kind, several)
        except StokerError as error:
            pytest.skip(f"needs the Hugging Face hub: {error}")
    out = stoker.export(stored(tmp_path / "model", "llama", tokenizer), tmp_path / "hf")
    theirs, again = AutoTokenizer.from_pretrained(out), stoker.load(out, device="cpu").tokenizer
    for text in [PROBE, "  <s> <0x41> <unk>\u2581</s>\r\n"]:
        ids = tokenizer.encode(text)
        assert theirs(text, split_special_tokens=True).input_ids == ids == again.encode(text)
        assert theirs.decode(ids) == tokenizer.decode(ids)
    assert (len(theirs), theirs.bos_token_id) == (tokenizer.vocab_size, tokenizer.begin_id)
    assert (again.kind, again.begin_id, again.end_id) == (tokenizer.kind, tokenizer.begin_id, tokenizer.end_id)


def test_refusals_write_nothing(tmp_path):
    mixed, plain = (stored(tmp_path / name, name, TOKENIZERS["char"]) for name in ("mixed", "llama"))
    transformers.RwkvConfig().save_pretrained(tmp_path / "rwkv")
    before = snapshot(tmp_path)
    for model, out, message in [
        (mixed, "new", "no transformers class"),
        (plain, "mixed", "already holds other files"),
        (tmp_path / "absent", "new", "does not exist"),
        (tmp_path, "new", "is not a model"),
        (tmp_path / "rwkv", "new", "type 'rwkv'"),
    ]:
        with pytest.raises(StokerError, match=message):
            stoker.export(model, tmp_path / out)
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_a_config_that_disagrees_with_the_weights(tmp_path):
    out = stoker.export(stored(tmp_path / "model", "llama", TOKENIZERS["char"]), tmp_path / "hf")
    config = json.loads((out / "config.json").read_text())
    for change, message in [({"num_hidden_layers": 3}, "no tensor"), ({"intermediate_size": 8}, "does not agree")]:
        (out / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(StokerError, match=message):
            stoker.load(out)


def test_special_tokens_of_other_peoples_folders(tmp_path):
    out = stoker.export(stored(tmp_path / "model", "llama", TOKENIZERS["bpe-documents"]), tmp_path / "hf")
    backend = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    backend.save(str(out / "tokenizer.json"))
    assert stoker.load(out).tokenizer.prompt_prefix == [0] == AutoTokenizer.from_pretrained(out)("").input_ids
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"bos_token_id": 50256, "eos_token_id": []}))
    assert stoker.load(out).generate(max_tokens=3, seed=0)
