"""One request with and without a draft.

    python benchmarks/measure_speculation.py TARGET DRAFT TEXT.jsonl[.xz]

The prompts are the openings of the text's documents. Train both models on the same prepared data.
"""

import json
import lzma
import sys
import time
from itertools import islice

import stoker

PROMPTS, PROMPT_TOKENS, TOKENS = 12, 128, 256


def main(target, draft, text, *guesses):
    model, small = stoker.load(target), stoker.load(draft)
    with (lzma.open if text.endswith(".xz") else open)(text, "rt", encoding="utf-8") as lines:
        openings = (model.tokenizer.encode(json.loads(line)["text"][:2000]) for line in islice(lines, 0, None, 7))
        long = (ids[:PROMPT_TOKENS] for ids in openings if len(ids) >= PROMPT_TOKENS)
        prompts = [[*model.tokenizer.prompt_prefix, *ids] for ids in islice(long, PROMPTS)]

    plain = {}
    for name, guesser, count in [("alone", None, 1), *(("draft", small, int(n)) for n in guesses or [4])]:
        settings = {"engine.max_sequences": 1, "engine.prefix_cache": False, "engine.draft_tokens": count}
        engine = stoker.Engine(model, draft=guesser, settings=settings)
        engine.generate(prompts[:1], max_tokens=16)
        for temperature in (0, 0.8):
            before, start = engine.stats(), time.perf_counter()
            for seed, ids in enumerate(prompts):
                engine.generate([ids], max_tokens=TOKENS, temperature=temperature, seed=seed, ignore_end=True)
            speed, after = len(prompts) * TOKENS / (time.perf_counter() - start), engine.stats()
            line = f"{name}, temperature {temperature}: {speed:,.0f} tokens/s"
            if guesser:
                accepted = (after.accepted - before.accepted) / (after.drafted - before.drafted)
                line += f", {speed / plain[temperature]:.2f} times, {accepted:.0%} of {count} guesses accepted"
            plain.setdefault(temperature, speed)
            print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
