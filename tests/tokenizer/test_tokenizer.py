import json
import os
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.tokenizer import (
    MIN_VOCAB_SIZE,
    StreamDecoder,
    Tokenizer,
    bytes_per_token,
    counting,
    open_tokenizer,
    sample_bytes,
    train_bpe,
    train_char,
    train_unigram,
)
from stoker.tokenizer.definition import WORD_PATTERN
from support import prose

TRAINERS = {"bpe": train_bpe, "unigram": train_unigram}
AWKWARD = ["<|endoftext|>", "<0x41>", "<unk>", "\u2581", "\u2585", "\0", "\x01", "\ufffd", "'LL", "'re", "'ſ"]
SAMPLE = [prose(0, 300), "日本語のテキスト 😀😀 " * 5, "    x\n\n\n\t\r\n" * 9, " ".join(AWKWARD) * 9, "1234 ==== " * 9]
TRICKY = st.lists(st.sampled_from([*" \n\r\t'sS1½.=é日😀\xa0\x85\x1c\u3000", "The", "boiler", *AWKWARD])).map("".join)
TEXT = st.text() | TRICKY


def oracle(tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.encode_special_tokens = True
    return backend


def compiled(tokenizer):
    """A copy that uses the compiled encoder from its first character on."""
    copy = Tokenizer(tokenizer.definition, tokenizer.begin_id, tokenizer.end_id)
    copy.expect(2**30)
    return copy


@pytest.fixture(scope="module", params=TRAINERS)
def own(request):
    tokenizer = TRAINERS[request.param](SAMPLE, 500, several_documents=True)
    assert tokenizer.kind == request.param
    return compiled(tokenizer)


@pytest.fixture(scope="module", params=[*TRAINERS, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def pair(request, published):
    name = request.param
    tokenizer = TRAINERS[name](SAMPLE, 500, True) if name in TRAINERS else published(name)
    return compiled(tokenizer), oracle(tokenizer)


@given(text=TEXT)
def test_any_text_round_trips(own, text):
    ids = own.encode(text)
    assert own.decode(ids) == text
    assert own.end_id not in ids
    assert sum(map(own.byte_length, ids)) == len(text.encode())


@given(text=TEXT)
def test_the_compiled_encoder_gives_the_librarys_ids(pair, text):
    ours, theirs = pair
    assert ours.encode(text) == ours.encode_array(text, continues=True).tolist() == theirs.encode(text).ids
    assert "_fast" in vars(ours)


def test_the_compiled_encoder_across_unicode_and_on_long_words(pair):
    rng = random.Random(0)
    awkward = [*" \n\r\t'sdlL1½.=é日\xa0\x85\x1c\u3000\x04", "  ", "'ll", "'ſ", "The"]
    text = "".join(rng.choices(awkward, k=30_000))
    text += "".join(chr(point) + rng.choice(awkward) for point in range(0, 0x20000, 13) if point >> 11 != 0x1B)
    text += "".join(f" {char * length}" for char in "e= 日" for length in (13, 14, 15, 170, 511, 512, 513))
    ours, theirs = pair
    assert ours.encode(text) == theirs.encode(text).ids


def test_threads_may_share_a_tokenizer(own):
    texts = [prose(seed, 300) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(own.encode, texts)) == [found.ids for found in oracle(own).encode_batch(texts)]


@pytest.mark.parametrize("kind", [*TRAINERS, "openai-community/gpt2", "sentencepiece"])
def test_every_language_and_the_python_docs_round_trip(kind, udhr, python_docs, published, sentencepiece_model):
    texts, sample = udhr + python_docs, [text[:600] for text in udhr[::2] + python_docs[::4]]
    if kind == "sentencepiece":
        tokenizer = open_tokenizer(str(sentencepiece_model("bpe", "\n".join(sample), vocab_size=4000)), True)
    else:
        tokenizer = TRAINERS[kind](sample, 4000, True) if kind in TRAINERS else published(kind)
    if not os.environ.get("STOKER_TEST_ALL_TEXT"):
        texts = [text[:1000] for text in texts]
    tokenizer, theirs = compiled(tokenizer), oracle(tokenizer)
    for text in texts:
        ids = tokenizer.encode(text)
        assert ids == theirs.encode(text).ids
        assert tokenizer.decode(ids) == text


def test_a_million_blanks(own):
    assert own.round_trips("a" + " " * 1_100_000 + "b")


@given(prompt=TEXT, text=TEXT)
def test_streamed_pieces_join_into_the_text(own, prompt, text):
    decoder = StreamDecoder(own, own.encode(prompt))
    assert "".join(map(decoder.push, own.encode(text))) + decoder.rest() == text


@pytest.mark.parametrize("kind", TRAINERS)
@pytest.mark.parametrize("texts", [[], [""], ["a"], ["\n\n"], ["ab ab ab"], SAMPLE])
def test_small_texts_and_small_vocabularies(kind, texts):
    for size in (MIN_VOCAB_SIZE, MIN_VOCAB_SIZE + 1, MIN_VOCAB_SIZE + 2, 270, 5000):
        tokenizer = TRAINERS[kind](iter(texts), size, False)
        assert MIN_VOCAB_SIZE <= tokenizer.vocab_size <= size
        assert (tokenizer.kind, tokenizer.begin_id, tokenizer.end_id) == (kind, None, 0)
        assert tokenizer.round_trips(" ab 日\n")


def test_training_gives_the_same_file_on_any_number_of_threads():
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdeé日  \n", k=500)) for _ in range(100)]
    script = (
        "import json, sys; from stoker.tokenizer import *; texts = json.load(sys.stdin);"
        "print(json.dumps([train(texts, 900, True).definition for train in (train_bpe, train_unigram)]))"
    )
    expected = [train(texts, 900, True).definition for train in TRAINERS.values()]
    for threads in ("1", "5"):
        settings = {"RAYON_NUM_THREADS": threads, "PYTHONHASHSEED": threads, "TOKENIZERS_PARALLELISM": "true"}
        found = subprocess.check_output(
            [sys.executable, "-c", script], input=json.dumps(texts).encode(), env=os.environ | settings, timeout=300
        )
        assert json.loads(found) == expected


def test_the_sample_and_its_words_are_bounded(monkeypatch):
    assert [sample_bytes("bpe", size) for size in (512, 2**15, 2**20)] == [2**23, 2**26, 2**27]
    monkeypatch.setattr(counting, "_MOST_WORDS", 64)
    monkeypatch.setattr(counting, "_BATCH_BYTES", 64)
    rng = random.Random(0)
    texts = [" the " + "".join(rng.choices("abcdefgh", k=9)) for _ in range(500)]
    words = counting.common_words(texts, 100)
    assert words[" the"] == 500
    assert 90 < sum(map(len, words)) <= 100


@pytest.mark.parametrize("kind", TRAINERS)
def test_bytes_per_token_is_that_of_retraining(kind, python_docs):
    texts, held_out = [text[:4000] for text in python_docs[::8]], [text[:1000] for text in python_docs[1::16]]
    table = bytes_per_token(TRAINERS[kind](texts, 2048, True), {"docs": held_out, "empty": [""]})
    assert list(table) == [512, 1024, 2048]
    retrained = oracle(TRAINERS[kind](texts, 1024, True))
    expected = len("".join(held_out).encode()) / sum(len(retrained.encode(text)) for text in held_out)
    assert table[1024] == {"docs": pytest.approx(expected, rel=1e-9 if kind == "bpe" else 0.05)}
    assert bytes_per_token(train_char(["aé"], False), {"x": ["aé"]}) == {2: {"x": 1.5}}


@given(st.text(min_size=1) | TRICKY.filter(bool), st.booleans())
def test_characters(text, several):
    trained = train_char([text], several)
    tokenizer = Tokenizer(trained.definition)
    alphabet = sorted(set(text))
    assert (tokenizer.kind, tokenizer.vocab_size) == ("char", len(alphabet) + several)
    assert tokenizer.encode(text) == [alphabet.index(char) for char in text] == oracle(tokenizer).encode(text).ids
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert sum(map(tokenizer.byte_length, tokenizer.encode(text))) == len(text.encode())


def test_unknown_characters_are_named(own):
    with pytest.raises(StokerError, match="not in the model's vocabulary: 'z', '☃'"):
        train_char(["abc"], False).encode("a☃z☃")
    assert not train_char(["abc"], False).round_trips("z")
    with pytest.raises(StokerError, match="not valid Unicode"):
        own.encode("a\udcff")


@pytest.mark.parametrize("seed", range(6))
def test_bpe_learns_the_merges_of_the_librarys_trainer(seed):
    rng = random.Random(seed)
    letters = rng.choice(["ab ", "aab  \n", "abcdé'ß .", "日本語 のa"])  # so few that runs such as "aaaa" are common
    texts = ["".join(rng.choices(letters, k=rng.randrange(400))) for _ in range(20)]
    ours = train_bpe(texts, 400, True)
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    theirs.pre_tokenizer = tokenizers.Tokenizer.from_str(ours.definition).pre_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"min_frequency": 2, "special_tokens": ["<|endoftext|>"], "initial_alphabet": alphabet}
    theirs.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False, **options))
    assert ours.parts()["model"] == json.loads(theirs.to_str())["model"]
    assert ours.vocab_size > 300


def test_texts_are_counted_together_as_they_are_alone(monkeypatch):
    monkeypatch.setattr(counting, "_BATCH_BYTES", 300)
    rng = random.Random(0)
    texts = ["".join(rng.choices("a s'1\0\n.é字", k=rng.randrange(12))) for _ in range(2000)]
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), "isolated")
    assert counting.common_words(texts, 10**6) == Counter(w for text in texts for w, _ in split.pre_tokenize_str(text))
