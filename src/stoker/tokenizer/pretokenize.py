"""Cut UTF-8 into words, as the regular expressions of Llama 3 and GPT-2 do."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, pre_tokenizers

from stoker.compiled import compiled
from stoker.tokenizer.definition import WordRule

Bytes = NDArray[np.uint8]

_UNSEEN, _OTHER, _LETTER, _NUMBER, _BLANK, _LINE_END, _ALONE = range(7)
_CLASSES = {_LETTER: r"\p{L}", _NUMBER: r"\p{N}", _BLANK: r"\s", _LINE_END: r"[\r\n]"}
_BLOCK = 1024
_APOSTROPHE, _SPACE, _D, _E, _L, _M, _R, _S, _T, _V = b"' delmrstv"


class WordSplitter:
    """Asks `tokenizers` for the class of each character, a block at a time, so their Unicode versions agree."""

    def __init__(self, rule: WordRule) -> None:
        self._rule, self._classes = rule, np.full(0x110000, _UNSEEN, np.uint8)

    def edges(self, data: Bytes, gaps: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """Word `i` of valid UTF-8 is `data[edges[i] : edges[i + 1]]`.

        `gaps` are the offsets of null bytes between texts. Each is a word, and the texts are cut as they are alone.
        """
        classes, at = np.empty(len(data) + 1, np.uint8), 0
        while (stop := _classify(data, at, self._classes, classes))[0] < len(data):
            at, point = stop
            self._learn_block(point - point % _BLOCK)
        if gaps is not None:
            classes[gaps] = _ALONE
        return _edges(data, classes, self._rule == "llama3")

    def _learn_block(self, first: int) -> None:
        block, classes = "".join(map(chr, range(first, first + _BLOCK))), np.full(_BLOCK, _OTHER, np.uint8)
        for label, pattern in _CLASSES.items():
            for _, (start, end) in pre_tokenizers.Split(Regex(pattern + "+"), "removed", True).pre_tokenize_str(block):
                classes[start:end] = label
        if self._rule == "gpt2-digits":
            for piece, (start, _) in pre_tokenizers.Digits(True).pre_tokenize_str(f"..{'..'.join(block)}.."):
                if len(piece) == 1:
                    classes[start // 3] = _ALONE
        if self._rule != "llama3":
            classes[classes == _LINE_END] = _BLANK
        self._classes[first : first + _BLOCK] = classes


@compiled
def _width(lead: int) -> int:
    return 1 if lead < 0x80 else 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4


@compiled
def _classify(data: Bytes, at: int, table: Bytes, classes: Bytes) -> tuple[int, int]:
    """Gives each byte its character's class. Stops at a character that is not in the table, and returns it."""
    while at < len(data):
        point = int(data[at])
        if point < 0x80 and table[point] != _UNSEEN:
            classes[at] = table[point]
            at += 1
            continue
        width = _width(point)
        if width > 1:
            point &= 0x7F >> width
            for i in range(at + 1, at + width):
                point = point << 6 | data[i] & 0x3F
        if table[point] == _UNSEEN:
            return at, point
        for i in range(at, at + width):
            classes[i] = table[point]
        at += width
    classes[at] = _ALONE  # which ends every run
    return at, 0


@compiled
def _contraction(data: Bytes, at: int, any_case: bool) -> int:
    """The length of the 's, 't, 'm, 'd, 're, 've or 'll at an apostrophe, or 0."""
    first = data[at + 1] if at + 1 < len(data) else 0
    second = data[at + 2] if at + 2 < len(data) else 0
    if any_case:
        if first == 0xC5 and second == 0xBF:  # the long s
            return 3
        first, second = first | 0x20, second | 0x20
    if first in (_S, _T, _M, _D):
        return 2
    return 3 if (first in (_R, _V) and second == _E) or first == second == _L else 0


@compiled
def _edges(data: Bytes, classes: Bytes, llama: bool) -> NDArray[np.int64]:
    edges, count, at = np.empty(len(data) + 1, np.int64), 1, 0
    edges[0] = 0
    while at < len(data):
        label, end = classes[at], at + _width(data[at])
        contraction = _contraction(data, at, llama) if data[at] == _APOSTROPHE else 0
        if contraction:
            label, end = _ALONE, at + contraction
        elif llama and classes[end] == _LETTER and label in (_OTHER, _BLANK):
            label = _LETTER
        elif data[at] == _SPACE and (classes[end] == _OTHER or (not llama and classes[end] in (_LETTER, _NUMBER))):
            label = classes[end]

        if label in (_BLANK, _LINE_END):
            line_end = end if label == _LINE_END else 0
            last = at
            while classes[end] == _BLANK or classes[end] == _LINE_END:
                last, end = end, end + _width(data[end])
                if classes[last] == _LINE_END:
                    line_end = end
            if line_end:
                end = line_end
            elif last > at and classes[end] != _ALONE:
                end = last  # the last blank goes with the next word
        elif label == _NUMBER and llama:
            for _ in range(2):
                if classes[end] == _NUMBER:
                    end += _width(data[end])
        elif label != _ALONE:
            while classes[end] == label:
                end += 1
            while label == _OTHER and classes[end] == _LINE_END:
                end += 1
        edges[count] = at = end
        count += 1
    return edges[:count]
