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
SYSTEM = _keys("system systemprompt systemmessage systeminstruction")
HISTORY = _keys("history chathistory")
TOOLS = _keys("tools functions availabletools")
QUESTION = _keys("instruction instructions prompt question problem query goal")
# These are a prompt only where there is none of those, and they hold language.
SPEAKER = _keys("user human source src q")
CONTEXT = _keys("input inputs context ctx passage passages article support hint")
CHOICES = _keys("choices options endings candidates")
DISTRACTORS = _keys("incorrectanswers wronganswers distractors distractor1 distractor2 distractor3 distractor4")
REASONING = _keys("reasoningcontent reasoning thinking thought thoughts think cot chainofthought complexcot")
RESPONSE = _keys("completion output response reply assistant bot gpt chosen")
WORKING = _keys("solution explanation rationale working")
ANSWER = _keys("answer answers finalanswer target targets bestanswer correctanswer groundtruth expectedanswer")
ALIASES = _keys("aliases correctanswers answeraliases")  # other answers that are right too
DERIVATION = _keys("cotcontent exp equation formula")  # how the makers of a task came to its answer
# The right choice. The first few are always an index.
INDEX = _keys("gold label answeridx answerindex correctindex goldindex goldnumber")
GOLD = (*INDEX, *_keys("answerkey answer correct correctanswer correctoption target"))
MEDIA = _keys("image images imagepath imagefile picture pictures photo photos audio audios audiopath video videos")

# Whether to learn a record or a turn. The verdicts speak of a reply, so a document's `label` is only its class.
KEEP = _keys("keep train training trainable learn include loss lossmask haveloss hasloss calculateloss")
SKIP = _keys("masked mask skip ignore exclude drop")
WEIGHT = _keys("weight lossweight lossscale sampleweight")
GOOD = _keys(
    "label ktotag good isgood correct iscorrect accepted approved desirable thumbsup feedback rating verdict quality"
)
BAD = _keys("bad isbad rejected isrejected incorrect thumbsdown")

# The parts of a document, which are content however short they are.
PARTS = (
    *TEXT,
    *TITLE,
    *_keys(
        "html subtitle abstract summary description sections chapters paragraphs pages article story post review "
        "lyrics transcript code caption note notes comment comments sentence sentences translation definition texts"
    ),
)
CONTENT = frozenset(
    (*PARTS, *MESSAGES, *SYSTEM, *HISTORY, *TOOLS, *QUESTION, *CONTEXT, *CHOICES, *DISTRACTORS, *REASONING, *RESPONSE)
) | {*WORKING, *ANSWER, "continuation"} - {"target"}

ROLES = _keys("text system prompt context history messages tools choices reasoning response gold keep")
KNOWN = frozenset((*CONTENT, *SPEAKER, *ANSWER, *GOLD, *KEEP, *SKIP, *WEIGHT))

# A name that ends with one of these words is metadata whatever it holds.
_METADATA = frozenset(
    _keys(
        "meta metadata attributes annotations provenance license licenses licence copyright rights citation author "
        "authors tags keywords categories header headers agent moderation signals usage config kwargs"
    )
)
# A name that ends with one of these is metadata unless it holds a sentence of its own in each record.
_LABELS = frozenset(
    _keys(
        "id ids uid uuid guid key index idx ind row number no seed hash digest url urls uri link links href doi "
        "date time timestamp year at created added updated modified published version revision dump snapshot "
        "score scores rating ratings reward rank votes likes stars count len length size tokens words "
        "file filename path ext extension format name names by user username speaker annotator annotators writer "
        "publisher organization organisation affiliation journal venue site website domain country city state "
        "region location place language languages lang locale source src origin dataset corpus collection repo "
        "split subset partition set category subcategory class label labels tag topic topics subject subtopic "
        "genre type kind task level difficulty grade audience style tone intent sentiment status stage "
        "model generator provider method reason info flags skills ability"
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
    return words_of(name)[-1] in _METADATA


def is_label(name: str) -> bool:
    return words_of(name)[-1] in _LABELS or key_of(name) in _LABELS


def is_about_record(name: str) -> bool:
    return is_label(name) or is_metadata(name)


def is_negative(name: str) -> bool:
    """`rejected_response` and `wrong_answer` are not what a model should learn."""
    return not _NEGATIVE.isdisjoint(words_of(name))


@lru_cache(4096)
def is_rejected(name: str) -> bool:
    return is_negative(name) and not {"rejected", "dispreferred", "preferred", "losing"}.isdisjoint(words_of(name))


@lru_cache(4096)
def is_chosen(name: str) -> bool:
    return not {"chosen", "preferred", "accepted", "winning"}.isdisjoint(words_of(name)) and not is_negative(name)


def head_word(name: str) -> str:
    """The word that says what a field is: `user_question` and `question_text` both hold a question."""
    words = words_of(name)
    return words[-2] if len(words) > 1 and words[-1] in TEXT else words[-1]
