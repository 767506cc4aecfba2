"""The final answer in a reply, and whether it is the right one. One rule reads both the reply and the reference."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal, NamedTuple

from stoker.scoring.prose import concluded, is_formula, spelt_number
from stoker.scoring.quantities import (
    LONGEST,
    TEXT,
    TYPESET,
    Comparison,
    has_decimal_comma,
    is_false_equation,
    read_quantity,
    unwrapped,
)

_REASONING_END = re.compile(r"</(?:think|thinking|reasoning)>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_REASONING_START = re.compile(r"<(?:think|thinking|reasoning)>|\[THINK\]|<\|channel\|>analysis")
_DECORATION = re.compile(r"<<[^<>\n]*=[^<>\n]*>>|\*\*|`")  # GSM8K's calculator notes, and Markdown
# GSM8K's mark. Before words it is a Markdown heading, unless the text ends there.
_HASHES = re.compile(r"(?<!#)####[ \t]*([-−$€£]*[0-9](?![0-9]*\. \w).*|[^\s#].*+(?=\s*\Z))")
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s${]+))")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s,;$]|\\[()\[\] ,]|\\q?quad|and|\\text\{\s*(?:and|or)\s*\}|\w ?=)*+|[^.\n]*\b(?:or|maybe|perhaps)\b[^.\n]*"
    r"|[\s$.]*Or\b[^.\n]*"
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_STATED = re.compile(r"(?<!find the )(?<!get the )\banswer(?: is\b:?| ?[:=])|答案[是为：:]+", re.IGNORECASE)
_SECOND_THOUGHTS = re.compile(r"\b(?:actually|wait|correction|on second thoughts?|no,|I mean)", re.IGNORECASE)
_RETRACTION = re.compile(r"(?<=[.!,;]\s)(?:no, wait|wait, no|actually,? no|correction:)(?!\w)", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![Oo]r\b|[\s0-9a-z])|\n")
_EXPLANATION = re.compile(r",? (?:because|since|which|as (?=[a-z]+ ))|, (?:not|as|where|with|and (?=[a-z]{2}))")
_READS_AS_PROSE = re.compile(r"[0-9][.!] |[0-9] \(|\bat (?:most|least)\b")
_LIST_MARKER = re.compile(r"^\s*(?:Step )?[0-9]+[.):] ", re.MULTILINE)
_CHOICE = re.compile(r"(?i:option |choice )?(?:\(([A-Za-z])\)|\[([A-Z])\]|([A-Za-z])\)|([A-Za-z])(?=[.:,。]?$|[.:,] ))")
_CHOICE_IN_PROSE = re.compile(
    r"(?<!not )(?:\(([A-Z])\)|\b(?i:option|choice|is|be|choose|pick|or|and) ([A-Z])(?![\w+#'’-])(?!(?<=[AI]) [a-z])"
    r"|\b([A-Z])(?= (?:is (?:the )?(?:correct|right|answer)|or|and [A-Z]\b)))"
)
_CHOICE_BEFORE_VALUE = re.compile(r"^\\text(?:bf)?\{\s*\([A-E]\)[\s\\]*\}(?:\s|\\[ ,;])*")
_CODE = re.compile(r"[=()\[\]{}<>+*_]")
_ARTICLES = frozenset(("a", "an", "the"))
_YES_OR_NO = frozenset(("yes", "no", "true", "false"))


class _Span(NamedTuple):
    """The part of a text that holds its answer."""

    text: str
    mark: Literal["box", "statement"] | None  # a box holds the answer alone, and a statement may have words around it


@dataclass(frozen=True)
class _Gold:
    """One reading of a reference answer."""

    kind: Literal["mathematics", "choice", "words"]
    answer: str
    lines: int = 1
    typeset: bool = False
    bare_only: bool = False  # it is the number in a sentence, which stands for the sentence only in a reply of no more


class AnswerKey:
    """The right answers to one question. A reply is read for the kind of answer that each of them is.

    The last match of `pattern`, or that match's first group, takes the place of the usual marks.
    """

    def __init__(
        self,
        references: str | Iterable[str],
        question: str = "",
        pattern: re.Pattern[str] | None = None,
        decimal_comma: bool | None = None,
    ) -> None:
        self._pattern, self._comparison = pattern, Comparison(question, decimal_comma)
        listed = [references] if isinstance(references, str) else list(references)
        self._verbatim = {each.strip() for each in listed if each.strip() and pattern is None}
        self._golds = [gold for reference in listed for gold in _read_reference(reference, pattern, question)]

    @property
    def gold(self) -> str:
        return self._shown(self._golds[0].answer)

    def answer_in(self, reply: str) -> str | None:
        answer = self._answer(self._locate(reply), self._golds[0])
        return answer and self._shown(answer)

    def accepts(self, reply: str) -> bool:
        if reply.strip() in self._verbatim:
            return True
        span = self._locate(reply)
        return any(self._equal(gold.answer, self._answer(span, gold), gold, span) for gold in self._golds)

    def majority(self, replies: Sequence[str]) -> str:
        """The first reply with the commonest answer, however each writes it (Wang et al. 2023)."""
        gold, groups = self._golds[0], dict[str, list[str]]()
        for reply in replies:
            span = self._locate(reply)
            if answer := self._answer(span, gold):
                leader = next((each for each in groups if self._equal(each, answer, gold, span)), answer)
                groups.setdefault(leader, []).append(reply)
        return max(groups.values(), key=len, default=replies)[0]

    def _locate(self, reply: str) -> _Span:
        if self._pattern is None:
            return _locate(_conclusion(reply))
        matches = [match[min(1, self._pattern.groups)] for match in self._pattern.finditer(_conclusion(reply))]
        last = matches[-1] if matches else None
        return _Span(last or "", "statement")

    def _answer(self, span: _Span, gold: _Gold) -> str | None:
        if gold.kind == "mathematics":
            return _value(span, gold, self._comparison.question)
        *taken_back, text = _RETRACTION.split(span.text)
        if taken_back:
            span = _Span(text.lstrip(" ,.!"), None)
        return _letter(span) if gold.kind == "choice" else _words(span, gold)

    def _equal(self, expected: str, answer: str | None, gold: _Gold, span: _Span) -> bool:
        if answer is None or gold.kind != "mathematics":
            return answer == expected
        typeset = gold.typeset or span.mark == "box" or bool(TYPESET.search(answer))
        return self._comparison.equal(expected, answer, typeset)

    def _shown(self, answer: str) -> str:
        """A plain number appears as its value: a fraction as a fraction, and a decimal as a decimal."""
        if self._golds[0].kind != "mathematics" or len(answer) > LONGEST:
            return answer
        if has_decimal_comma(answer) and self._comparison.decimal_comma is False:
            return answer
        quantity = read_quantity(answer, bool(self._comparison.decimal_comma))
        if quantity.number is None or quantity.scale:
            return answer
        if quantity.number.denominator == 1 or re.search(r"/|\\frac|\\overline|\\bar", quantity.expression):
            return str(quantity.number)
        return str(Decimal(quantity.number.numerator) / quantity.number.denominator)


def is_correct(reply: str, references: str | Iterable[str], pattern: re.Pattern[str] | None = None) -> bool:
    return AnswerKey(references, pattern=pattern).accepts(reply)


def uses_decimal_comma(references: Iterable[str]) -> bool:
    """Whether a file's answers write a half as 0,5: some can be read so, and none has a decimal point or LaTeX."""
    found = False
    for reference in references:
        answer = _locate(_conclusion(reference)).text[:LONGEST]
        if re.search(r"\\|[0-9]\.(?![0-9]{3}\b)[0-9]|[0-9], -?[0-9]|,-[0-9]", answer):
            return False
        found = found or ("," in answer and has_decimal_comma(answer))
    return found


def _conclusion(text: str) -> str:
    """What follows the reasoning. Reasoning that never ends has come to no answer."""
    return _REASONING_START.split(_REASONING_END.split(text)[-1])[0]


def _locate(text: str) -> _Span:
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)  # the digits of other scripts
    text = _DECORATION.sub("", re.sub(r"(?<=[\w)])\*\*(?=[0-9(])", "^", text)).strip()
    if hashes := _HASHES.search(text):  # the first, since a base model goes on to problems of its own
        return _within(hashes[1])
    if tagged := _TAGGED.findall(text):
        return _within(tagged[-1])
    boxed, end = _boxes(text)
    statements = [found.end() for found in _STATED.finditer(text, end)]
    stated = text[statements[-1] :].lstrip() if statements else ""
    if boxed is not None and not (stated and _SECOND_THOUGHTS.search(text, end, statements[-1])):
        return _Span(boxed, "box")
    return _Span(stated, "statement") if stated else _Span(text, None)


def _within(marked: str) -> _Span:
    inner = _locate(marked.replace("####", ""))
    return inner if inner.mark else _Span(inner.text, "statement")


def _boxes(text: str) -> tuple[str | None, int]:
    """What the last box holds, with that of any boxes that are listed or offered beside it, and where it ends."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        between = text[end : box.start()]
        close = box.end() if box[1] else _closing_brace(text, box.end())
        if close is None:  # the reply was cut short
            return "", len(text)
        content = (box[1] or text[box.end() : close - 1]).strip()
        if len(between) > 60 or not _BETWEEN_BOXES.fullmatch(between):
            contents = []
        if content and content not in contents:
            contents.append(re.sub(r"^\\boxed\{(.*)\}$", r"\1", content))
        end = close
    if not contents:
        return None, end
    if hedge := re.match(r"[\s$,(]*(?:\\\))? ?or (?:maybe |perhaps )?(\$?-?[0-9][0-9.,/]*)(?! ?[\w%])", text[end:]):
        contents.append(hedge[1].rstrip(".,"))
    return " or ".join(contents), end


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return None


def _read_reference(reference: str, pattern: re.Pattern[str] | None, question: str) -> list[_Gold]:
    """`pattern` counts as a mark where it matches more than its group. Otherwise it would cut up a bare answer."""
    text = _conclusion(reference).strip() or reference
    matches = pattern.finditer(text) if pattern and pattern.groups else ()
    marked = [match[1] for match in matches if match[1] and match[1] != match[0].strip()]
    span = _Span(marked[-1], "statement") if marked else _locate(text)
    if not span.text.strip():
        return [_Gold("words", reference.strip())]
    stated = _clause(span.text) if span.mark == "statement" else span.text
    bare = unwrapped(stated)
    if "\n" not in bare and (choice := _CHOICE.match(bare)):
        rest = bare[choice.end() :]  # of "(B) Paris". But "A. Lincoln" is a name, and "(a) + 1" is a sum
        if rest in ("", ".") or not (choice[4] or re.match(r"\s*[-+*/^=(]", rest)):
            return [_Gold("choice", next(filter(None, choice.groups())).upper())]
    lines = [line for line in stated.splitlines() if line.strip()]
    typeset = span.mark == "box" or bool(TYPESET.search(stated))
    if len(stated) <= LONGEST and (len(lines) == 1 or typeset) and is_formula(stated):
        return [_Gold("mathematics", stated, typeset=typeset)]
    if span.mark == "box" and not TEXT.search(stated) and re.search(r"[0-9\\^_+=]", stated):
        return [_Gold("mathematics", stated, typeset=True)]

    whole = _first_sentence(span.text) if span.mark == "statement" else span.text
    words = _Gold("words", _canonical(whole), lines=len(lines))
    if spelt := spelt_number(whole):
        return [words, _Gold("mathematics", spelt, bare_only=True)]
    *working, last = _LIST_MARKER.sub("", stated).strip().splitlines() or [""]
    number = concluded(last[-LONGEST:], question=question) if re.search("[0-9]", last) else None
    if number and (re.search("[0-9]", "".join(working)) or (span.mark and re.match(r"\W*[0-9]", last))):
        return [_Gold("mathematics", number, typeset=typeset)]  # a worked solution
    if number and len(last.split()) > 2 and (last.endswith(".") or "=" in last):
        return [words, _Gold("mathematics", number, bare_only=True)]
    return [words]


def _words(span: _Span, gold: _Gold) -> str | None:
    if span.mark != "statement":
        text = " ".join([line for line in span.text.splitlines() if line.strip()][: gold.lines])
    else:
        text = _first_sentence(span.text)
    if gold.answer in _YES_OR_NO and not re.search(r"\bor\b", text):
        text = re.split(r"[,.!;:]| [-–] |—", text)[0]
    if span.mark == "statement" and _canonical(text) != gold.answer:
        text = _clause(text)
    return _canonical(text) or None


def _first_sentence(text: str) -> str:
    if formula := TYPESET.match(text):  # it may run over several lines
        return formula[0] + _SENTENCE_END.split(text[formula.end() :], maxsplit=1)[0]
    # A word joiner after an initial or a title keeps its full stop from ending the sentence.
    protected = re.sub(r"\b([A-Z]|St|Mt|Dr|Mrs?)\. ", "\\1.\u2060 ", text)
    return _SENTENCE_END.split(protected, maxsplit=1)[0].replace("\u2060", "")


def _clause(text: str) -> str:
    """What a statement says before it goes on to explain itself."""
    return _EXPLANATION.split(_first_sentence(text), maxsplit=1)[0].strip()


def _value(span: _Span, gold: _Gold, question: str) -> str | None:
    text = span.text.strip()
    several = bool(re.search(r", |,-|\bor\b|\band\b|\\pm|[0-9],[0-9]\b", gold.answer))
    if span.mark == "box":
        return _unless_false(_CHOICE_BEFORE_VALUE.sub("", text), gold)
    if span.mark == "statement":
        second_thoughts = _SECOND_THOUGHTS.search(text, len(_clause(text)))
        revised = second_thoughts and concluded(text[second_thoughts.end() :][-2 * LONGEST :], several, question)
        if revised:
            return revised
        if is_formula(_clause(text)) or concluded(_clause(text)[:LONGEST], question=question):
            text = _clause(text)
    if "\n" not in text and len(text) <= LONGEST and is_formula(text) and not _READS_AS_PROSE.search(text):
        return _unless_false(text.removesuffix("!") if span.mark and "!" not in gold.answer else text, gold)
    if gold.bare_only and not span.mark:
        return None
    return concluded(text[-2 * LONGEST :], several, question)


def _unless_false(formula: str, gold: _Gold) -> str | None:
    """For a formula that stands alone. In a sentence, words may make it true, as in "20% of 90 = 18"."""
    if "=" in formula and "=" not in gold.answer and is_false_equation(formula[:LONGEST]):
        return None
    return formula or None


def _letter(span: _Span) -> str | None:
    """None if there are several, since a reply that offers two choices has made neither."""
    text = unwrapped(span.text)
    first_line = text.partition("\n")[0].strip()
    if re.search(r"^(?:\S+,? or |(?:\S+ ){1,3}or \(?[A-Z]\b)", first_line) and (span.mark or len(first_line) < 20):
        return None
    if leading := _CHOICE.match(first_line) or re.match(r"([A-Z]) (?:because|since|as|[-–—(])", first_line):
        others = re.match(r"[\s,]*(?:(?i:or|and|maybe|perhaps) |/ ?)*\(?[A-Z]\b(?! [a-z])", first_line[leading.end() :])
        listed = span.mark is None and len(re.findall(r"^\(?[A-Z][.)] ", text, re.MULTILINE)) > 1
        if others or listed or re.match(r"\W*(?:is )?(?:not|wrong|incorrect)\b", first_line[leading.end() :]):
            return None
        return next(filter(None, leading.groups())).upper()
    sentences = _SENTENCE_END.split(first_line if span.mark else text)
    for sentence in reversed(sentences):
        if letters := {"".join(found) for found in _CHOICE_IN_PROSE.findall(sentence)}:
            denied = re.search(r"\b(?:wrong|incorrect|is not|isn't)\b", sentence)
            return letters.pop() if len(letters) == 1 and not denied else None
    return None


def _canonical(answer: str) -> str:
    """Words lose their case, their articles and the punctuation around them, as in SQuAD."""
    answer = unicodedata.normalize("NFC", unwrapped(answer)).casefold()
    words = [word for each in answer.split() if (word := each.strip(".,;:?\"'*$“”‘’。"))]
    articles = _ARTICLES - {"a"} if _CODE.search(answer) else _ARTICLES  # in code it is a variable
    kept = [word for word in words[:-1] if word not in articles] + words[-1:]  # the A of vitamin A is none
    return " ".join(kept).rstrip("!") or answer.strip()
