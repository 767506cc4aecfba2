import json
import re

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.tokenizer import StreamDecoder, codec, open_tokenizer, train_bpe, train_char
from support import prose

WORDS = [*" \n\t1.é日😀ﬁ", "  ", "The", " boiler", "<s>", "</s>", "<0x41>", "<unk>", "<sep>"]
TEXT = st.lists(st.sampled_from(WORDS)).map("".join)
STYLES = {
    "lossless": {},
    "normalised": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    "symbols": {"user_defined_symbols": ["<sep>", "\n"], "add_dummy_prefix": False},
}


@pytest.fixture(scope="module", params=[(kind, style) for kind in ("unigram", "bpe") for style in STYLES], ids=str)
def converted(request, sentencepiece_model):
    path = str(sentencepiece_model(request.param[0], **STYLES[request.param[1]]))
    return open_tokenizer(path, True), sentencepiece.SentencePieceProcessor(model_file=path)


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def lossless(request, sentencepiece_model):
    return open_tokenizer(str(sentencepiece_model(request.param).parent), True)


@given(text=TEXT)
def test_a_sentencepiece_model_keeps_its_ids(converted, text):
    ours, theirs = converted
    ids = ours.encode(text)
    assert ids == theirs.Encode(text)
    assert ours.decode(ids) == theirs.Decode(ids)
    assert (ours.vocab_size, ours.begin_id, ours.end_id) == (len(theirs), theirs.bos_id(), theirs.bos_id())


@given(prompt=TEXT, text=TEXT)
def test_byte_lengths_and_streaming_with_a_prefix_space(lossless, prompt, text):
    before, ids = lossless.encode(prompt + "a"), lossless.encode_array(" " + text, continues=True).tolist()
    decoder = StreamDecoder(lossless, before)
    assert "".join(map(decoder.push, ids)) + decoder.rest() == " " + text
    lengths = [lossless.byte_length(token, first=i == 0) for i, token in enumerate(before + ids)]
    assert sum(lengths) == len(f"{prompt}a {text}".encode())


def check_pieces(tokenizer, monkeypatch):
    text = prose(1, 300)
    whole = tokenizers.Tokenizer.from_str(tokenizer.definition).encode(text).ids
    pieces = re.split(r"(?<=\n)(?=\S)|(?<=[a-z])(?= )", text)
    assert [token for i, piece in enumerate(pieces) for token in tokenizer.encode_array(piece, i > 0)] == whole
    monkeypatch.setattr(codec, "_PIECE", 300)
    assert tokenizer.encode(text) == whole


def test_pieces_of_a_document_give_its_ids(converted, monkeypatch):
    check_pieces(converted[0], monkeypatch)


@pytest.mark.parametrize(
    ("name", "separator", "end", "lossless"),
    [
        ("openai-community/gpt2", "<|endoftext|>", "<|endoftext|>", True),
        ("google-t5/t5-small", "</s>", "</s>", False),
        ("google-bert/bert-base-uncased", "[CLS]", "[SEP]", False),
    ],
)
def test_hub_names(name, separator, end, lossless, published, monkeypatch):
    several, one = published(name), published(name, several_documents=False)
    assert (several.spelling(several.begin_id), several.end_id) == (separator, several.begin_id)
    assert (one.begin_id, one.spelling(one.end_id)) == (None, end)
    assert several.round_trips("Two  blanks\n") == lossless
    theirs = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    assert several.encode(prose(0, 20)) == theirs.encode(prose(0, 20), add_special_tokens=False).ids
    if not lossless:
        check_pieces(several, monkeypatch)


def test_a_published_sentencepiece_file_in_every_language(published, udhr):
    published("google-t5/t5-small")
    path = huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
    ours, theirs = open_tokenizer(path, True), sentencepiece.SentencePieceProcessor(model_file=path)
    assert [ours.encode(text[:300]) for text in udhr] == theirs.Encode([text[:300] for text in udhr])


def test_files_and_folders(tmp_path):
    trained = train_bpe([prose(0, 99)], 320, True)
    tokenizers.Tokenizer.from_str(trained.definition).model.save(str(tmp_path))
    pair = open_tokenizer(str(tmp_path), True)
    assert pair.begin_id == 0
    assert pair.round_trips(" The stoker 日本\n")
    (tmp_path / "tokenizer.json").write_text(trained.definition, encoding="utf-8-sig")
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        assert open_tokenizer(str(path), True).definition == trained.definition


def test_a_separator_is_named_or_added(tmp_path):
    (tmp_path / "tokenizer.json").write_text(train_char(["abc"], False).definition)
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": 1}))
    one, several = (open_tokenizer(str(tmp_path), several) for several in (False, True))
    assert (one.begin_id, one.end_id, one.vocab_size) == (None, None, 3)
    assert (several.begin_id, several.end_id, several.vocab_size) == (3, 3, 4)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "c"}}))
    assert open_tokenizer(str(tmp_path), True).begin_id == 2


def test_what_is_not_a_tokenizer(tmp_path, sentencepiece_model):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.json").write_text("{}")
    (tmp_path / "blank.model").touch()
    (tmp_path / "cut.model").write_bytes(sentencepiece_model("bpe").read_bytes()[:1001])
    for name, message in [
        ("unigrma", "Did you mean unigram"),
        ("", "There is no tokenizer"),
        ("absent/tokenizer.json", "There is no tokenizer"),
        (tmp_path / "empty", "has no tokenizer.json"),
        (tmp_path, "several SentencePiece models"),
        (tmp_path / "notes.json", "Cannot read .* as a tokenizer"),
        (tmp_path / "blank.model", "is damaged"),
        (tmp_path / "cut.model", "is damaged"),
        (sentencepiece_model("char"), "word or character model"),
        (sentencepiece_model("bpe", user_defined_symbols=["\n"], **STYLES["normalised"]), "converted exactly"),
    ]:
        with pytest.raises(StokerError, match=message):
            open_tokenizer(str(name), True)


def test_without_the_hub_an_earlier_download_serves(tmp_path, monkeypatch):
    def unreachable(name):
        raise ConnectionError("no route")

    path = tmp_path / "tokenizer.json"
    path.write_text(train_char(["abc"], False).definition)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, _: str(path) if name == "a/b" else None)
    assert open_tokenizer("a/b", False).vocab_size == 3
    with pytest.raises(StokerError, match="hub did not give it: no route"):
        open_tokenizer("a/c", False)


def test_a_sentencepiece_model_with_a_piece_that_is_not_utf8_is_called_damaged(sentencepiece_model, tmp_path):
    path = tmp_path / "tokenizer.model"
    path.write_bytes(sentencepiece_model("bpe").read_bytes().replace("\u2581t".encode(), b"\xff\x96\x81t", 1))
    with pytest.raises(StokerError, match="or is damaged"):
        open_tokenizer(str(path), True)
