"""The last stage for chats and pairs: each part becomes tokens with the ranges to learn, and lines of the listings."""

import json
from collections import Counter
from typing import Any

import numpy as np

from stoker.corpus.examples import SIDES, ExamplePart, read_examples
from stoker.corpus.readers import Dropped
from stoker.corpus.tasks import writing
from stoker.data import card
from stoker.data.encoding import frame
from stoker.data.model_tokenizer import StoredTokenizer, labelled
from stoker.errors import StokerError
from stoker.records import Example
from stoker.records.examples import text_of
from stoker.tokenizer.replies import Labelled

REFUSED = "refused by the chat template"


def encode_examples(share: ExamplePart, source: str, stored: StoredTokenizer) -> dict[str, Any]:
    """Returns its counts and some of what was dropped, as `encode_part` does for text."""
    tokenizer, counts, reasons = stored.open(), Counter[str](), Counter[str]()
    arrays = {side: {what: list[int]() for what in ("ids", "starts", "replies")} for side in SIDES}
    listings, shown = {"kept": list[str](), "dropped": list[str]()}, dict[str, list[Any]]()
    for item, fate in zip(read_examples(share.part), share.fates, strict=True):
        if isinstance(item, Dropped):
            line = {"id": item.id, "source": source, "reason": fate, "problem": item.problem, "text": item.text}
        else:
            line = {"id": item.where, "source": source, "reason": fate, "text": "\n".join(item.texts())}
        counts.update(documents_read=1, bytes_read=len(line["text"].encode()))
        if isinstance(item, Example) and fate in SIDES:
            try:
                sequences = labelled(item, tokenizer)
            except StokerError as error:
                line |= {"reason": REFUSED, "problem": str(error)}
            else:
                _append(sequences, arrays[fate])
                counts["documents_kept"] += 1
                counts[f"{fate}_bytes"] += sum(len(text_of(item.messages[at]).encode()) for at in item.replies)
                text = "".join(tokenizer.decode(ids) for ids, _ in sequences)
                line = {"id": item.where, "source": source, "split": fate, "text": text}
        if reason := line.get("reason"):
            reasons[reason] += 1
            if reasons[reason] <= card.EXAMPLES:
                shown.setdefault(reason, []).append(card.example(line, line["text"]))
        record = item.record() if isinstance(item, Example) else {}
        listings["dropped" if reason else "kept"].append(json.dumps(line | record, ensure_ascii=False) + "\n")

    for side, lists in arrays.items():
        with writing(share.part.file(f"example-{side}")) as file:
            np.savez(file, allow_pickle=False, **{what: np.array(values, np.int64) for what, values in lists.items()})
        tokens, edges = len(lists["ids"]), lists["replies"]
        counts.update({f"{side}_tokens": tokens, f"{side}_example_tokens": tokens})
        counts[f"{side}_replies"] = sum(edges[1::2]) - sum(edges[::2])
    for kind, lines in listings.items():
        with writing(share.part.file(f"example-{kind}")) as file:
            file.write(frame(lines))
    return {"counts": counts, "dropped": reasons, "edits": {}, "examples": shown}


def _append(sequences: list[Labelled], arrays: dict[str, list[int]]) -> None:
    for ids, replies in sequences:
        start = len(arrays["ids"])
        arrays["starts"].append(start)
        arrays["ids"] += ids
        arrays["replies"] += [start + edge for reply in replies for edge in reply]
