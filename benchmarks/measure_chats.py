"""CPU time to label chats.

python benchmarks/measure_chats.py MODEL
"""

import random
import sys
import time

from stoker.data.model_tokenizer import of_model
from stoker.tokenizer.replies import for_chats, labelled_chat

WORDS = ["the", "stoker", "feeds", "a", "boiler", "at", "dawn", "with", "coal", "and", "checks", "its", "pressure."]


def chat(messages, rng):
    texts = (" ".join(rng.choices(WORDS, k=50)) for _ in range(messages))
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def main(model):
    tokenizer, rng = for_chats(of_model(model)), random.Random(0)
    tokenizer.encode_array("warm " * 2**16)
    for count, messages in [(1, 100), (1, 200), (1, 400), (13_190, 2)]:
        chats = [chat(messages, rng) for _ in range(count)]
        start = time.process_time()
        found = [labelled_chat(tokenizer, each, range(1, messages, 2)) for each in chats]
        seconds, tokens = time.process_time() - start, sum(len(ids) for each in found for ids, _ in each)
        print(f"{count:,} chats of {messages} messages: {seconds:.3f} s, {tokens:,} tokens")


if __name__ == "__main__":
    main(sys.argv[1])
