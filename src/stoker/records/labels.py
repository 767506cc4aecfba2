"""The fields that say whether to learn a record or a turn."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from stoker.records.names import words_of

_YES = {"true", "yes", "y", "1", "good", "ok", "correct", "accepted", "approved", "desirable", "chosen", "keep"}
_YES |= {"up", "thumbs_up", "like", "pass", "passed", "helpful", "positive"}
_NO = {"false", "no", "n", "0", "-1", "bad", "poor", "wrong", "incorrect", "rejected", "undesirable", "drop", "discard"}
_NO |= {"down", "thumbs_down", "dislike", "fail", "failed", "unhelpful", "negative"}
_FILLERS = {"is", "was", "should", "do", "use", "has", "have", "compute", "calculate", "for", "on", "in", "to", "this"}
_FILLERS |= {"turn", "step", "sample", "example", "message", "row", "user", "human", "flag", ""}
_NEGATIONS = {"no", "not", "dont", "don", "t", "non"}


class Label(NamedTuple):
    learn_if: bool  # the value that says to learn
    of_reply: bool = False  # it judges a reply, so for a document it is only a class
    is_score: bool = False  # as a number it is metadata, and only a word such as "bad" counts


_LABELS = {
    **dict.fromkeys(["keep", "train", "training", "trainable", "learn", "include", "lossmask"], Label(True)),
    **dict.fromkeys(["mask", "masked", "skip", "ignore", "exclude", "drop"], Label(False)),
    **dict.fromkeys(["loss", "weight", "weights", "lossweight", "lossscale"], Label(True, of_reply=True)),
    **dict.fromkeys(["label", "ktotag", "good", "correct", "accepted", "approved"], Label(True, of_reply=True)),
    **dict.fromkeys(["desirable", "thumbs", "thumbsup", "feedback", "verdict"], Label(True, of_reply=True)),
    **dict.fromkeys(["bad", "rejected", "incorrect", "wrong", "thumbsdown"], Label(False, of_reply=True)),
    **dict.fromkeys(["rating", "quality"], Label(True, of_reply=True, is_score=True)),
}


@lru_cache(4096)
def label_of(name: str) -> Label | None:
    """`train`, `should_train` and `train_on_turn` are one label, and `no_loss` is the opposite of `loss`."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    label = _LABELS.get("".join(word for word in words if word not in _NEGATIONS))
    if label and not _NEGATIONS.isdisjoint(words):
        return label._replace(learn_if=not label.learn_if)
    return label


def yes_or_no(value: Any) -> bool | None:
    """Yes or no, however a file spells it. None for any other value."""
    if not isinstance(value, str | int | float) or len(spelling := str(value)) > 20:
        return None
    spelling = spelling.strip().lower().replace(" ", "_").removesuffix(".0")
    if spelling in _YES:
        return True
    return False if spelling in _NO else None


def is_number(value: Any) -> bool:
    return not isinstance(value, bool) and str(value).strip().lstrip("-")[:1].isdigit()


def says_to_learn(fields: Mapping[str, Any]) -> bool:
    """False if any of these fields is a label that says not to."""
    for name, value in fields.items():
        label = label_of(name)
        if label and not (label.is_score and is_number(value)) and yes_or_no(value) is (not label.learn_if):
            return False
    return True


def is_scale(values: Sequence[Any]) -> bool:
    """Whether a field's values are classes or scores, among which a 0 or a "no" has no special meaning."""
    others = [value for value in values if not isinstance(value, list) and yes_or_no(value) is None]
    if any(map(is_number, others)):
        return True
    return 2 * len(others) > len(values)


class Judged(NamedTuple):
    prompt: str
    reply: str
    label: Any


def judges_replies(rows: Sequence[Judged]) -> bool | None:
    """Whether a field called `label` judges the replies, or names their class. None if it could be either."""
    by_prompt, by_label = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for prompt, reply, label in rows:
        by_prompt[prompt].add(str(label))
        by_label[str(label)].add(reply)
    if 2 * sum(len(labels) > 1 for labels in by_prompt.values()) >= len(by_prompt):  # as in KTO's data
        return True
    if len(rows) > 2 * len(by_label) > 2 and all(len(replies) == 1 for replies in by_label.values()):
        return False  # the reply spells the class
    is_neutral = all(is_number(label) or label.lower() in ("positive", "negative") for label in by_label)
    return None if is_neutral and any(yes_or_no(label) is False for label in by_label) else True
