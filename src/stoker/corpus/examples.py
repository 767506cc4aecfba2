"""Chats and pairs between reading and encoding: on disk in parts, with which of them go and which are held out."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.corpus.duplicates import Indices
from stoker.corpus.readers import Dropped
from stoker.corpus.settings import CleaningSettings
from stoker.corpus.split import choose_groups
from stoker.corpus.spool import Mask, Part
from stoker.corpus.tasks import save_array, writing
from stoker.errors import StokerError
from stoker.records import Example
from stoker.records.examples import text_of

if TYPE_CHECKING:
    from stoker.corpus.exclusion import Excluded

SIDES = ("train", "val")
EXCLUDED = "overlaps --exclude"

# What the main process holds of an example. The digests are of its record, its first and its longest user message, all
# that it is asked, and all its replies. The signatures are MinHash over pairs of words.
_ENTRY = np.dtype(
    [
        *((name, "<u8") for name in ("digest", "opening", "question", "prompt", "reply", "size")),
        *((name, "<u2", 64) for name in ("question_signature", "chat_signature")),
    ]
)
_PUNCTUATION = re.compile(r"""[\s!?;:'"‘’“”。，？！]+|[.,](?!\d)""")
_OWN_REPLY_WORDS = 5  # a shorter reply, such as "Yes" or "42", fits many different questions
_SIMILAR = 0.55  # the share of its pairs of words that a text keeps when one word in seven changes


def _digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())


def _wording(text: str) -> int:
    """The same for texts that differ only in case, spacing and punctuation."""
    return _digest(_PUNCTUATION.sub("", text.casefold()))


def _signature(text: str) -> NDArray[np.uint32]:
    from stoker.corpus.minhash import minima
    from stoker.corpus.words import ngrams, words

    hashes = words(text.encode()).hashes
    return minima(ngrams(hashes, 2) if len(hashes) > 1 else np.array([_digest(text)], np.uint64))[:64]


def _entry(example: Example) -> tuple[Any, ...]:
    turns = [(message["role"], text_of(message)) for message in example.messages]
    asked = [text for role, text in turns if role == "user"] or [""]
    question = max(asked, key=len)  # the first may be only a greeting
    prompt = "\n".join(text for role, text in turns if role != "assistant")
    reply = "\n".join(turns[at][1] for at in example.replies)
    chat = "\n".join(text for role, text in turns if role != "system")
    digest = _digest(json.dumps(example.record()))
    is_own = len(reply.split(maxsplit=_OWN_REPLY_WORDS)) >= _OWN_REPLY_WORDS
    wordings = {text: _wording(text) for text in {asked[0], question, prompt}}
    digests = digest, wordings[asked[0]], wordings[question], wordings[prompt], _wording(reply) if is_own else digest
    return *digests, sum(len(text.encode()) for _, text in turns), _signature(question), _signature(chat)


def write_examples(part: Part, items: Sequence[Example | Dropped], excluded: "Excluded | None") -> dict[str, Any]:
    """Returns the other fields of its `ExamplePart`."""
    entries, reasons, features = np.zeros(len(items), _ENTRY), [], set[str]()
    with writing(part.file("examples")) as file:
        for at, item in enumerate(items):
            reason = item.reason
            if isinstance(item, Example) and not reason:
                entries[at] = _entry(item)
                features.update(item.features())
                if excluded and excluded.remove(text := "\n".join(item.texts()).encode()) != text:
                    reason = EXCLUDED
            reasons.append(reason)
            file.write(json.dumps(vars(item) if isinstance(item, Example) else item).encode() + b"\n")
    save_array(part.file("entries"), entries)
    return {"outcomes": reasons, "size": int(entries["size"].sum()), "features": sorted(features)}


def read_examples(part: Part) -> Iterator[Example | Dropped]:
    for line in part.file("examples").read_bytes().splitlines():
        saved = json.loads(line)
        yield Example(**saved) if isinstance(saved, dict) else Dropped(*saved)


@dataclass(frozen=True)
class ExamplePart:
    part: Part
    outcomes: list[str]  # of each example: its side, or why it is dropped. Empty until that is decided
    size: int  # bytes of text
    features: list[str]  # what a template needs a place for: "chats", "tools", "reasoning"


def select_examples(
    parts: Sequence[ExamplePart], is_val: Sequence[bool], settings: CleaningSettings, must_hold_out: bool
) -> list[ExamplePart]:
    """Drop the repeats, and hold out some examples unless a source is for validation. Such sources come first."""
    entries = np.concatenate([np.load(each.part.file("entries")) for each in parts])
    outcomes = np.array([outcome for each in parts for outcome in each.outcomes], object)
    given = np.repeat([is_val[each.part.source] for each in parts], [len(each.outcomes) for each in parts])
    outcomes[(outcomes == "") & given] = "val"
    outcomes[_copies_of(entries, outcomes == "val", outcomes == "")] = "copy of validation text"
    pool = np.flatnonzero(outcomes == "")
    if settings.clean != "none":
        outcomes[pool] = "exact duplicate"
        pool = pool[np.sort(np.unique(entries["digest"][pool], return_index=True)[1])]
    outcomes[pool] = "train"
    if len(pool) and settings.val_fraction and not any(is_val):
        outcomes[pool[_hold_out(entries[pool], settings, must_hold_out)]] = "val"
    edges = np.cumsum([len(each.outcomes) for each in parts])[:-1]
    return [replace(each, outcomes=own.tolist()) for each, own in zip(parts, np.split(outcomes, edges), strict=True)]


def _copies_of(entries: NDArray[Any], val: Mask, pool: Mask) -> Mask:
    """Those that are asked what a validation example is asked. If most are, as with one prompt, only whole copies."""
    same_prompt = pool & np.isin(entries["prompt"], entries["prompt"][val])
    if 2 * same_prompt.sum() <= pool.sum():
        return same_prompt
    return same_prompt & np.isin(entries["reply"], entries["reply"][val])


def _hold_out(entries: NDArray[Any], settings: CleaningSettings, must: bool) -> Mask:
    """Whole groups of examples that differ only in wording.

    Each kind of likeness joins groups, unless it joins so many that too little is left to choose from, as a template
    or a stock reply does.
    """
    from stoker.corpus.minhash import connect

    wanted = min(settings.val_fraction * entries["size"].sum(), settings.val_max_bytes)
    groups = np.arange(len(entries))
    connect(groups, _equal_pairs(entries["digest"]))
    held = _choose(entries, groups, wanted, must)
    likenesses = [_equal_pairs(entries["question"]), _similar_pairs(entries["chat_signature"])]
    likenesses += [_equal_pairs(entries["reply"]), _similar_pairs(entries["question_signature"])]
    likenesses += [_equal_pairs(entries["opening"])]
    for pairs in likenesses:
        joined = groups.copy()
        connect(joined, pairs)
        chosen = _choose(entries, joined, wanted, must)
        sizes = entries["size"][chosen].sum(), entries["size"][held].sum()
        if chosen.any() and min(wanted, sizes[1]) / 2 <= sizes[0] <= max(3 * wanted, sizes[1]):
            groups, held = joined, chosen
    if must and not held.any():
        raise StokerError(
            "There is only one distinct example, so none is left to validate on. Add more, give --val, or hold "
            "nothing out with --set data.val_fraction=0."
        )
    return held


def _equal_pairs(keys: NDArray[np.uint64]) -> Indices:
    _, firsts, back = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([firsts[back], np.arange(len(keys))], axis=1)


def _similar_pairs(signatures: NDArray[np.uint16]) -> Indices:
    """Bands of two places find nearly every pair that is as similar as `_SIMILAR`."""
    from stoker.corpus.minhash import PLACES, similar_pairs

    whole = np.tile(signatures, PLACES // signatures.shape[1])  # which has the same share of places that agree
    bands = np.ascontiguousarray(signatures).view(np.uint32).T[:12].astype(np.uint64)
    return np.concatenate([similar_pairs(whole, keys, np.argsort(keys, kind="stable"), _SIMILAR) for keys in bands])


def _choose(entries: NDArray[Any], groups: Indices, wanted: float, must: bool) -> Mask:
    """Groups of about `wanted` bytes in all. If each is larger and some `must` be held out, the smallest."""
    group, sizes, held = choose_groups(entries["digest"][groups], entries["size"], wanted)
    if must and not held.any() and len(sizes) > 1:
        held[np.argmin(sizes)] = True
    return held[group]


def reasons(parts: Sequence[ExamplePart]) -> str:
    """Why examples went, for a message."""
    counts = Counter(outcome for each in parts for outcome in each.outcomes if outcome not in SIDES)
    return ", ".join(f"{reason} ({number:,})" for reason, number in counts.most_common(4))
