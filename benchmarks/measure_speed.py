"""Time Stoker's encoders beside tiktoken.

python benchmarks/measure_speed.py FOLDER_OF_JSONL_XZ
"""

import json
import lzma
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import tiktoken

from stoker.tokenizer import Tokenizer, open_tokenizer, sample_bytes, train_bpe, train_unigram
from stoker.tokenizer.definition import SEPARATOR, WORD_PATTERN, unspell

REPEATS, VOCAB_SIZE = 3, 32768


def tiktoken_calls(tokenizer, pattern):
    vocab = tokenizer.parts()["model"]["vocab"]
    ranks = {unspell(spelling): i for spelling, i in vocab.items() if spelling != SEPARATOR}
    peer = tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return {
        "tiktoken encode_ordinary": lambda: peer.encode_ordinary,
        "tiktoken encode_to_numpy": lambda: partial(peer.encode_to_numpy, disallowed_special=()),
    }


def compare(name, tokenizer, peers, texts):
    """Stoker's time includes building its tables, from nothing in each repeat. tiktoken's does not."""
    calls = {"Stoker": lambda: Tokenizer(tokenizer.definition).encode_array, **peers}
    megabytes, rates = sum(len(text.encode()) for text in texts) / 1e6, {call: [] for call in calls}
    for _ in range(REPEATS):
        for call, build in calls.items():
            start, encode = time.process_time(), build()
            for text in texts:
                encode(text)
            rates[call].append(megabytes / (time.process_time() - start))
    for call, found in rates.items():
        print(f"{name}, {call}: {statistics.median(found):.1f} MB/s ({min(found):.1f} to {max(found):.1f})", flush=True)
    if peers:
        encode = peers["tiktoken encode_to_numpy"]()
        assert all(np.array_equal(tokenizer.encode_array(text), encode(text)) for text in texts)


def main(folder):
    texts = []
    for path in sorted(folder.glob("*.jsonl.xz")):
        with lzma.open(path, "rt", encoding="utf-8", newline="\n") as lines:
            texts += [json.loads(line)["text"] for line in lines]
    sample = texts[:: 1 + sum(map(len, texts)) // sample_bytes("bpe", VOCAB_SIZE)]
    bpe, gpt2 = train_bpe(sample, VOCAB_SIZE, True), open_tokenizer("openai-community/gpt2", True)
    compare("bpe", bpe, tiktoken_calls(bpe, WORD_PATTERN), texts)
    from tiktoken_ext.openai_public import r50k_pat_str

    compare("gpt2", gpt2, tiktoken_calls(gpt2, r50k_pat_str), texts)
    compare("unigram", train_unigram(sample, VOCAB_SIZE, True), {}, texts)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
