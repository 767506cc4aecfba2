import json
import lzma

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.tokenizer import StreamDecoder, Tokenizer, train_bpe, train_char
from support import prose

BPE = train_bpe([prose(0, 300), "日本語のテキスト 😀😀 " * 5, "    x\n\n\n" * 9], 500, several_documents=True)
TRICKY = st.lists(st.sampled_from([*" \n\r\t'sS1.é日😀\xa0\x85\x1c", "The", "boiler", "<|endoftext|>"])).map("".join)


def oracle(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.encode_special_tokens = True
    return backend


@given(st.text() | TRICKY)
def test_bpe_round_trips_and_matches_the_stored_tokenizer(text):
    ids = BPE.encode(text)
    assert BPE.kind == "bpe"
    assert ids == oracle(BPE).encode(text).ids
    assert BPE.decode(ids) == text
    assert BPE.end_id not in ids
    assert sum(map(BPE.byte_length, ids)) == len(text.encode())


def test_bpe_matches_the_stored_tokenizer_in_every_language(shared_data):
    with lzma.open(shared_data / "udhr.jsonl.xz", "rt", encoding="utf-8", newline="\n") as lines:
        texts = [json.loads(line)["text"][:1500] for line in lines]
    tokenizer = train_bpe(texts[::2], 4000, several_documents=True)
    assert [tokenizer.encode(text) for text in texts] == [e.ids for e in oracle(tokenizer).encode_batch(texts)]


def test_a_million_blanks():
    text = "a" + " " * 1_100_000 + "b"
    assert BPE.decode(BPE.encode(text)) == text


@given(st.text() | TRICKY, st.text() | TRICKY)
def test_streamed_pieces_join_into_the_text(prompt, text):
    decoder = StreamDecoder(BPE, BPE.encode(prompt))
    assert "".join(map(decoder.push, BPE.encode(text))) + decoder.rest() == text


@given(st.text(min_size=1) | TRICKY.filter(bool), st.booleans())
def test_characters(text, several):
    trained = train_char([text], several)
    tokenizer = Tokenizer(trained.definition)
    alphabet = sorted(set(text))
    assert (tokenizer.kind, tokenizer.vocab_size) == ("char", len(alphabet) + several)
    assert tokenizer.encode(text) == [alphabet.index(char) for char in text] == oracle(tokenizer).encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_unknown_characters_are_named():
    with pytest.raises(StokerError, match="not in the model's vocabulary: 'z', '☃'"):
        train_char(["abc"], False).encode("a☃z☃")
    with pytest.raises(StokerError, match="not valid Unicode"):
        BPE.encode("a\udcff")
