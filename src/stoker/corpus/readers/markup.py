"""From an HTML tree to plain text that keeps its meaning: exponents, formulas, code, lists and tables."""

import re
from collections.abc import Iterator
from typing import Any

Element = Any  # lxml's

_BLOCK_TAGS = (
    "address article aside blockquote body caption center dd details div dl dt fieldset figcaption figure footer "
    "form h1 h2 h3 h4 h5 h6 header hgroup hr legend li main menu nav ol p pre section summary table tbody td "
    "tfoot th thead tr ul"
)
BLOCKS = frozenset(_BLOCK_TAGS.split())
_UNSEEN = ("script", "style", "template", "svg", "iframe", "object", "canvas", "audio", "video", "select", "rp", "rt")
_PROLOG = re.compile(r"\A\s*(<\?xml[^>]*>\s*)?(<!DOCTYPE[^>\[]*\[.*?\]\s*>)?", re.DOTALL)
_SELF_CLOSED = re.compile(r"<(a|div|span|p|title|script|style|textarea|iframe|svg)(\s[^<>]*)?/>")
_PAGE_END = re.compile(r"</(body|html)\s*>", re.IGNORECASE)  # browsers show what follows, and lxml drops it
_TAG = re.compile(r"</?([A-Za-z][\w:-]*+)[^<>]*>")
_CONTROLS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_BLANKS = re.compile(r"[^\S\u2028]+")
_BREAK = "\u2028"  # stands for <br> until the blanks around it have been collapsed
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_NO_EXPONENT = re.compile(r"st|nd|rd|th|e|er|re|ème|TM|[\[(].*|[^\w+−-]*")
_FORMULAS = {
    "msup": "{0}^{1}",
    "msub": "{0}_{1}",
    "msubsup": "{0}_{1}^{2}",
    "mover": "{0}^{1}",
    "munder": "{0}_{1}",
    "munderover": "{0}_{1}^{2}",
    "mfrac": "{0}/{1}",
    "mroot": "{0}^(1/{1})",
}


def parse(markup: str) -> Element:
    """The page's root, without what no reader sees, and with its exponents and formulas spelt out."""
    from lxml import etree, html

    markup = _SELF_CLOSED.sub(r"<\1\2></\1>", _CONTROLS.sub("", _PROLOG.sub("", markup)))
    markup = _PAGE_END.sub("", markup)
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = etree.fromstring(markup.encode(errors="replace"), parser)
    if any(error.type_name == "ERR_RESOURCE_LIMIT" or "depth" in error.message for error in parser.error_log):
        # lxml stops 2,048 elements deep, which tags that are never closed can reach.
        root = etree.fromstring(_TAG.sub(_flattened, markup).encode(errors="replace"), parser)
    if root is None:
        return html.Element("html")
    for script in root.xpath("//script[starts-with(@type, 'math/tex')]"):
        _replace(script, f"${script.text or ''}$")
    for drawn in root.xpath("//span[@class='katex-html' or @class='MathJax_Preview'] | //a[@class='headerlink']"):
        _replace(drawn, "")
    etree.strip_elements(root, *_UNSEEN, with_tail=False)
    for formula in list(root.iter("math", "m:math", "mml:math")):
        for wrapper in formula.xpath("parent::span[@style]"):  # hidden in favour of a picture
            del wrapper.attrib["style"]
        tex = formula.xpath("string(.//annotation[contains(@encoding, 'tex')])") or formula.get("alttext")
        _replace(formula, f"${tex.strip()}$" if tex else _formula(formula))
    for script in reversed(list(root.iter("sup", "sub"))):
        _replace(script, _script(script))
    return root


def _flattened(tag: re.Match[str]) -> str:
    """A block becomes a paragraph, which the next one closes. Of other tags, only those stay that change the text."""
    name = tag[1].lower()
    if name in (*_UNSEEN, "head", "title", "body", "nav", "pre", "br", "sup", "sub"):
        return tag[0]
    return "<p>" if name in BLOCKS else ""


def _replace(element: Element, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = "span", _CONTROLS.sub("", text)


def grouped(text: str) -> str:
    """As an operand of ^, _ or /."""
    return text if re.fullmatch(r"[−+-]?[\w.]*|.|\([^()]*\)", text) else f"({text})"


def _script(element: Element) -> str:
    text = element.text_content()
    if not text.strip():
        return text
    before, core, after = text.partition(text.strip())
    if element.tag == "sub":
        return before + (core.translate(_LOWERED) if core.isdigit() else f"_{grouped(core)}") + after
    if element.xpath(".//a[@href] | parent::a[@href]") and core.isdigit():  # a footnote's mark
        return f"{before}[{core}]{after}"
    is_bracketed_power = core.startswith("(") and len(core) < 12
    return text if _NO_EXPONENT.fullmatch(core) and not is_bracketed_power else f"{before}^{grouped(core)}{after}"


def _formula(element: Element, depth: int = 0) -> str:
    """MathML on one line."""
    tag = element.tag.rpartition(":")[2]
    if tag.startswith("annotation"):
        return ""
    if not len(element) or depth > 100:
        return element.text_content().strip()
    parts = [_formula(child, depth + 1) for child in element]
    if tag in _FORMULAS and len(parts) == _FORMULAS[tag].count("{"):
        return _FORMULAS[tag].format(*map(grouped, parts))
    if tag == "msqrt":
        return f"√({''.join(parts)})"
    return {"mtable": "; ", "mtr": ", "}.get(tag, "").join(parts)


def to_text(root: Element, gap: str = "\n") -> str:
    """`gap` parts the blocks. The items of a list and the rows of a table are lines of one block."""
    from lxml import etree

    out: list[str] = []
    inline: list[str] = []
    counters: list[int | None] = []  # for each open list: its last number, or None if it has bullets
    marker, separator = "", gap

    def end_block(text: str | None = None) -> None:
        nonlocal marker, separator
        if text is None:
            joined = "".join(inline).replace("\xad", "")  # a soft hyphen is not seen
            text = "\n".join(line.strip() for line in _BLANKS.sub(" ", joined).split(_BREAK)).strip()
            text = re.sub(r"\n\n+", gap, text)
        inline.clear()
        if text:
            out.extend([separator, marker, text])
            marker, separator = "", "\n" if counters else gap

    walk = etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        tag = element.tag
        if tag in BLOCKS:
            end_block()
        if event == "end":
            if tag in ("ul", "ol"):
                counters.pop()
                separator = "\n" if counters else gap
            elif tag == "li":
                marker = ""
            if element is not root:
                inline.append(element.tail or "")
        elif tag == "head":
            walk.skip_subtree()
        elif tag == "pre":
            walk.skip_subtree()
            end_block(_code(element))
        elif tag == "table" and _is_data(element):
            walk.skip_subtree()
            end_block("\n".join(_table_lines(element)))
        else:
            if tag in ("ul", "ol"):
                start = element.get("start", "")
                counters.append(None if tag == "ul" else int(start) - 1 if re.fullmatch(r"\d{1,9}", start) else 0)
            elif tag == "li" and counters and counters[-1] is not None:
                counters[-1] += 1
                marker = "  " * min(len(counters) - 1, 8) + f"{counters[-1]}. "
            elif tag == "li":
                marker = "  " * min(len(counters) - 1, 8) + "- "
            inline.append(_BREAK if tag == "br" else element.text or "")
    end_block()
    return "".join(out[1:])


def _code(pre: Element) -> str:
    """Highlighters may end a line with <br>, or put each in a <div>."""
    for end in pre.iter("br", "div"):
        if end.tag == "br" or not (end.text_content().endswith("\n") or (end.tail or "").startswith("\n")):
            end.tail = _CONTROLS.sub("", "\n" + (end.tail or ""))
    return pre.text_content().replace("\xa0", " ").lstrip("\n").rstrip()


def _is_data(table: Element) -> bool:
    """Other tables lay out a page, and their cells are blocks."""
    if next(table.iterdescendants("table", "pre", "h1", "h2", "h3"), None) is not None:
        return False
    return bool(table.xpath("boolean(.//tr/*[2]) and not(.//tr/*[string-length() > 2000])"))


def _table_lines(table: Element) -> Iterator[str]:
    for part in table.iter("caption", "tr"):
        if part.tag == "caption":
            yield to_text(part)
        elif any(cells := [to_text(cell).replace("\n", " ") for cell in part]):
            yield f"| {' | '.join(cells)} |"
