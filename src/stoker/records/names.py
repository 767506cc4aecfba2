"""What the names of fields mean. Case, spaces and punctuation do not count: answerKey is "Answer Key"."""

import re
from functools import lru_cache

Keys = tuple[str, ...]


def _keys(names: str) -> Keys:
    return tuple(names.split())


# The roles. Within one, an earlier name goes before a later one.
TEXT = _keys("text content body document")
TITLE = _keys("title headline heading")
MESSAGES = _keys("messages conversations conversation chat dialog dialogue")
SYSTEM = _keys("system systemprompt systemmessage systeminstruction custominstructions preamble")
HISTORY = _keys("history chathistory")
TOOLS = _keys("tools functions availabletools")
QUESTION = _keys("instruction instructions prompt question questionstem problem query goal")
# These are a prompt only where there is none of those, and they hold language.
SPEAKER = _keys("user human task source src q")
CONTEXT = _keys("input inputs context ctx passage passages article premise support hint")
CHOICES = _keys("choices options endings candidates alternatives answerchoices answeroptions")
DISTRACTORS = _keys(
    "incorrectanswers wronganswers bestincorrectanswer distractors distractor1 distractor2 distractor3 distractor4"
)
REASONING = _keys("reasoningcontent reasoning thinking thought thoughts think cot chainofthought complexcot cotcontent")
RESPONSE = _keys("completion output response reply assistant bot gpt chosen")
WORKING = _keys("solution explanation rationale working exp")
ANSWER = _keys("answer answers finalanswer target targets tgt bestanswer correctanswer groundtruth expectedanswer")
ALIASES = _keys("aliases correctanswers answeraliases")  # other answers that are right too
# The right choice. The first few are always an index.
INDEX = _keys("gold label answeridx answerindex correctindex goldindex goldnumber")
GOLD = (*INDEX, *_keys("answerkey answer correct correctanswer correctoption target"))
MEDIA = _keys("image images img imagepath imagefile picture pictures photo photos audio audios audiopath video videos")

# The parts of a document, which are content however short they are.
PARTS = (
    *TEXT,
    *TITLE,
    *_keys(
        "html subtitle abstract summary description sections chapters paragraphs pages article story post review "
        "lyrics transcript code caption note notes comment comments sentence sentences translation definition texts "
        "paragraph snippet excerpt quote term expression"
    ),
)
CONTENT = frozenset(
    (*PARTS, *MESSAGES, *SYSTEM, *HISTORY, *TOOLS, *QUESTION, *CONTEXT, *CHOICES, *DISTRACTORS, *REASONING, *RESPONSE)
) | {*WORKING, *ANSWER, "continuation"} - {"target"}

ROLES = _keys("text system prompt context history messages tools choices reasoning response explanation gold keep")
KNOWN = frozenset((*CONTENT, *SPEAKER, *ANSWER, *GOLD, "keep", "skip", "weight"))

# What a name says by its last word. These are metadata whatever they hold.
_METADATA = frozenset(
    _keys(
        "meta metadata attributes annotations provenance license licenses licence copyright rights citation author "
        "authors tags keywords categories headers moderation signals"
    )
)
# These tell records apart, or say where one came from. They are metadata unless each holds a whole sentence.
_IDENTIFIERS = frozenset(
    _keys(
        "id uid uuid guid key index idx ind row no seed hash digest url uri link href doi "
        "date time timestamp at created added updated modified published version revision dump snapshot "
        "score rating reward rank vote like star count len length size token word "
        "file filename path ext extension by username annotator writer model generator provider "
        "publisher organization organisation affiliation journal venue site website origin dataset corpus collection "
        "repo split subset partition session thread batch job run handle"
    )
)
# These are usually classes. They are metadata unless they hold language.
_CLASSES = frozenset(
    _keys(
        "name number year format user speaker domain country city state region location place language lang locale "
        "source src set category subcategory class label tag topic subject subtopic department team genre type kind "
        "task level difficulty grade audience style tone intent sentiment status stage method reason info flag skill "
        "ability"
    )
)
_NEGATIVE = frozenset(_keys("rejected dispreferred non wrong incorrect bad negative losing"))


@lru_cache(4096)
def key_of(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


@lru_cache(4096)
def words_of(name: str) -> Keys:
    """`createdAt` and `created_at` give the same words. A number at the end is none."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)) or ("",)


def is_metadata(name: str) -> bool:
    return words_of(name)[-1] in _METADATA or key_of(name) == "useragent"


def is_identifier(name: str) -> bool:
    return not _IDENTIFIERS.isdisjoint(_last_word(name))


def is_label(name: str) -> bool:
    return is_identifier(name) or not _CLASSES.isdisjoint(_last_word(name))


def _last_word(name: str) -> Keys:
    """And its singular. `word` alone is no count of words."""
    last = words_of(name)[-1]
    return () if key_of(name) in ("word", "token") else (last, last.removesuffix("s"), key_of(name))


def is_about_record(name: str) -> bool:
    return is_identifier(name) or is_metadata(name)


def is_negative(name: str) -> bool:
    """`rejected_response` and `wrong_answer` are not what a model should learn."""
    return not _NEGATIVE.isdisjoint(words_of(name))


@lru_cache(4096)
def is_rejected(name: str) -> bool:
    return is_negative(name) and not {"rejected", "dispreferred", "preferred", "losing"}.isdisjoint(words_of(name))


@lru_cache(4096)
def is_chosen(name: str) -> bool:
    return not {"chosen", "preferred", "accepted", "winning"}.isdisjoint(words_of(name)) and not is_negative(name)


def names_content(name: str) -> bool:
    """As `context` does, and `source_text` too."""
    if key_of(name) in CONTENT:
        return True
    return (
        words_of(name)[-1] in (*TEXT, "paragraph", "passage", "question", "prompt") and head_word(name) not in _METADATA
    )


def head_word(name: str) -> str:
    """The word that says what a field is: `user_question` and `question_text` both hold a question."""
    words = words_of(name)
    return words[-2] if len(words) > 1 and words[-1] in TEXT else words[-1]
