"""The number or formula that some sentences arrive at."""

import re
from dataclasses import dataclass

from stoker.scoring.quantities import AFTER_UNIT, FUNCTIONS, TEXT, TYPESET

_MATRIX = r"\\begin\{\w+\}(?s:.){1,999}?\\end\{\w+\}"
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_CHUNK = re.compile(
    rf"\n|[{_IDEOGRAPHS}]+|[。，：；！？]"
    rf"|(?:{TYPESET.pattern}|{_MATRIX}|{TEXT.pattern}|[^\s{_IDEOGRAPHS}。，：；！？]|[\u00a0\u2009\u202f])+"
)
_WORD = re.compile(r"[(\"'“‘]*([^\W\d_]+(?:[-'’./][^\W\d_]+)*)[)\"'”’]*")
_OPERATORS = (*"-+*/^=<>×·÷−±≤≥≈", "\\cdot", "\\times", "\\pm", "\\in", "\\le", "\\ge", "\\cot", "\\sin", "\\cos")
_VALUE = re.compile(r"[0-9½⅓⅔¼¾π∞]|\\[a-zA-Z]|\bpi\b|[a-zA-Z] ?[-+*/^=]|\b[a-z][²³]|\$[a-zA-Z]\$")
_ASIDE = re.compile(r"(?<=[\w%$}]) \((?!or\b)(?:[^(),]*|[^()]*[a-z]{3} [^()]*)\)(?! ?[-+*/^=(])")
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|vs|oder|ou|или)\b")
_CIRCUMSTANCE = re.compile(r"\b(?:in|for|after|over|during|within|across|on|per)(?: (?:the|all|those|these))*$")
_DENIAL = re.compile(
    r"(?:\b(?:not|cannot|never|neither|nor|instead of|(?:rather|other) than|anything but|nicht|pas|не)|n['’]t|不是)"
    r"(?: be| exactly| quite| equal(?: to)?)?$|\bwhether\b"
)
_OTHER_VALUE = re.compile(
    r"\b(?:than(?: or equal to)?|between|out of|root of|half of|twice)$"
    r"|(?:^|\b(?:is|are|be|was|were|it['’]s) )(?:just |well )?(?:over|under|below|above)$"
)
# A limit, and the words of a question that asks for it. "It adds up to 18" states none.
_LIMITS = [
    (
        re.compile(r"\bat most$|(?:^|\b(?:is|are|be|was|were) )up to$"),
        re.compile(r"\b(?:max\w*|most|greatest|largest|highest|longest|can|could)\b", re.IGNORECASE),
    ),
    (
        re.compile(r"\bat least$"),
        re.compile(r"\b(?:minim\w*|least|fewest|smallest|lowest|shortest|need\w*|must|should)\b", re.IGNORECASE),
    ),
]
_QUALIFIER = re.compile(r" (?:and an? (?:half|third|quarter)|or (?:more|less|so)|is (?:not|wrong|incorrect))\b")
_LARGER_UNIT = re.compile(r"(?:hour|minute|foot|feet|pound|dollar|year)s?(?: and)?")
_SMALLER_UNIT = re.compile(r" (?:minute|second|inch|ounce|cent|month)")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: number for number, word in enumerate(_UNITS.split())}
_NUMBER_WORDS |= {
    f"{tens} {word}".removesuffix(" zero"): 10 * place + number
    for place, tens in enumerate(_TENS.split(), 2)
    for number, word in enumerate(_UNITS.split()[:10])
}


@dataclass
class _Formula:
    before: str  # the words since the formula before it, or since the sentence began
    text: str
    after: str = ""  # the words that follow it in its clause, such as its unit

    def __str__(self) -> str:
        qualifier = _QUALIFIER.match(self.after)
        words = qualifier[0] if qualifier else AFTER_UNIT.sub("", self.after)
        return " ".join([self.text.rstrip(","), *words.split()[:4]])


def spelt_number(text: str) -> str | None:
    """The digits of a text that is only a number below a hundred, in words."""
    number = _NUMBER_WORDS.get(text.lower().replace("-", " ").strip(" .!\n"))
    return None if number is None else str(number)


def concluded(text: str, several: bool = False, question: str = "") -> str | None:
    """The last value in `text`, with its unit, and with any alternatives that are offered beside it.

    "3 and 4" counts as two values. So does "3 apples and 4 pears" if `several` are expected.
    "At most 18" is no value, unless the `question` asks for the most.
    """
    if spelt := spelt_number(text):
        return spelt
    sentences = _sentences(_ASIDE.sub("", text) if not TYPESET.search(text) and not several else text)
    if not sentences:
        return None
    formulas = sentences[-1]
    claimed = [each for each in formulas if not _DENIAL.search(each.before)]
    # In "12 apples in 3 days" the 3 is a circumstance, unless the sentence goes on to do a sum with it.
    main = [each for each in claimed if not _CIRCUMSTANCE.search(each.before) or re.search(r"[=$]", each.text)]
    if not claimed:
        return None
    first = last = next(at for at, each in enumerate(formulas) if each is (main or claimed)[-1])
    while first > 0 and _joined(formulas[first], several):
        first -= 1
    if _OTHER_VALUE.search(formulas[first].before):
        return None
    for limit, asks_for_it in _LIMITS:
        is_limit = limit.search(formulas[first].before) or limit.search(formulas[last].after)
        if is_limit and not asks_for_it.search(question):
            return None
    if first == last:
        return str(formulas[last])
    return " or ".join([*(each.text.rstrip(",") for each in formulas[first:last]), str(formulas[last])])


def _joined(later: _Formula, several: bool) -> bool:
    if _ALTERNATIVE.search(later.before):
        return True
    if later.before in ("and", "to", "plus", "times", "divided by") and not re.match(r"[0-9.]+ ?=", later.text):
        return True
    if _LARGER_UNIT.fullmatch(later.before) and _SMALLER_UNIT.match(later.after):  # 2 hours 30 minutes
        return True
    return several and later.before.split()[-1:] == ["and"]


def _sentences(text: str) -> list[list[_Formula]]:
    """The formulas of each sentence that has any. A question claims nothing."""
    text = re.sub(r"(?<=[0-9]) : (?=[0-9])", ":", text)
    chunks = [found[0] for found in _CHUNK.finditer(re.sub(r"(?<=[^\W\d_]{2}):(?=\S)|(?<=[0-9] )\((?=or )", " ", text))]
    sentences: list[list[_Formula]] = [[]]
    words: list[str] = []
    run: list[str] = []
    in_clause = False  # of the sentence's latest formula
    for at, chunk in enumerate(chunks):
        bare = chunk.rstrip(".,;:!?。，：；！？\n")
        ending = chunk[len(bare) :]
        word = _as_word(bare, chunks[at - 1] if at else "", "" if ending else "".join(chunks[at + 1 : at + 2]))
        if bare and word is None:
            run.append(bare + "," if ending == "," else bare)
        if run and (word is not None or ending not in ("", ",") or at == len(chunks) - 1):
            if _VALUE.search(formula := _balanced(" ".join(run))):
                sentences[-1].append(_Formula(" ".join(words).lower(), formula))
                words, in_clause = [], not formula.endswith(",")
            run = []
        if word is not None:
            if word.lower() in ("negative", "minus") and re.match(r"[0-9]", "".join(chunks[at + 1 : at + 2])):
                run.append("-")
                continue
            words.append(word)
            if in_clause:
                sentences[-1][-1].after += f" {word}"
        if ending and not run:
            in_clause = False
        # "It is 17. Or maybe 18." is one thought.
        if ending.strip(",;:，：；") and "".join(chunks[at + 1 : at + 2]).lower() != "or":
            if ending.startswith(("?", "？")) and not any(_ALTERNATIVE.search(each.before) for each in sentences[-1]):
                sentences[-1].clear()
            sentences.append([])
            words = []
    return [formulas for formulas in sentences if formulas]


def _as_word(chunk: str, before: str, after: str) -> str | None:
    """None if the chunk is part of a formula. A lone letter is that only beside an operator."""
    found = _WORD.fullmatch(chunk)
    if not found or (found[1] in FUNCTIONS and found[1] != "sec") or found[1] in "π":
        return None
    if re.fullmatch(r"[a-zA-Z](?:[-/][a-zA-Z])+|[a-ln-z][²³]", found[1]) and found[1] != "m/s":
        return None
    if len(found[1]) == 1 and found[1].isascii():
        if before.endswith(_OPERATORS) or after in _OPERATORS or chunk != found[1]:
            return None
        if found[1] == "x" and before[-1:].isdigit() and after.lstrip("$")[:1].isdigit():
            return None
    return found[1]


def _balanced(formula: str) -> str:
    """Without a list's bullet, quotation marks, or a bracket whose partner is in the words around it."""
    formula = re.sub(r"^(?:[-*•] (?=\D)|[*•#>]+ )", "", formula).strip('"“”`')
    if formula.count("(") + formula.count("[") < formula.count(")") + formula.count("]"):
        return formula.removesuffix(")")
    if formula.count("(") + formula.count("[") > formula.count(")") + formula.count("]"):
        return formula.removeprefix("(")
    return formula


def is_formula(text: str) -> bool:
    """Whether `text` is mathematics from its start, with no words but units and those that join a list."""
    text = re.sub(r"(?<![\\a-zA-Z])([a-z]{2,}) ?(?:\^\{?[23]\}?|[²³])", r"\1", TEXT.sub(r" \1", text))  # cm^2
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]+[0-9]", re.sub(r"\\[a-zA-Z]+|sqrt|[0-9][eE](?=[0-9])", " ", text)):
        return False  # a code, such as B52 or H2O
    if re.search(r"[^\W\d_](?:[^\W\d_]:|: )", text):
        return False
    chunks = [found[0].rstrip(".,;") for found in _CHUNK.finditer(text)]
    around = zip(chunks, ["", *chunks], [*chunks[1:], ""], strict=False)
    words = [_as_word(chunk, before, after) for chunk, before, after in around]
    shape = "".join(map(_word_class, words))
    starts_with_word = len(words) > 1 and words[0] is not None and (shape[1] == "w" or chunks[1][:1].isdigit())
    return bool(_VALUE.search(text) and re.fullmatch(r"f+w{0,3}(?:&f+w{0,3})*", shape)) and not starts_with_word


def _word_class(word: str | None) -> str:
    """Return f for a part of a formula, & for a word that joins a list, and w for any other word."""
    if word is None or len(word) == 1:
        return "f"
    return "&" if word in ("or", "and") else "w"
