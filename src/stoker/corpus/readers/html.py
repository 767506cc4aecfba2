"""Web pages: from their bytes to their markup, and from that to the article in them.

trafilatura (Barbaresi 2021) finds where the main text is, but leaves out parts of it: a section whose name sounds
like a page's furniture, short blocks, captions. So its text only serves to choose an element, and all of that element
is kept but for the furniture inside it.
"""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from stoker.corpus.decoding import decode_page, empty
from stoker.corpus.readers.markup import BLOCKS, Element, parse, to_text
from stoker.corpus.readers.raw import Raw
from stoker.corpus.unpacking import BLOCK, Stream
from stoker.errors import StokerError

_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_NOT_LETTERS = re.compile(r"[\W_]+")
_KEY = 24  # letters by which a block is recognised in trafilatura's text
_LEAST_SECTION = 160  # characters
_MOST = 0.9  # of the main text lies in the element that is chosen

_CONTROLS = frozenset({"nav", "menu", "button", "input", "textarea", "label", "dialog", "noscript"})
_CONTROL_ROLES = frozenset({"navigation", "search", "menu", "menubar", "toolbar", "dialog", "banner", "contentinfo"})
_HIDDEN = re.compile(r"display:\s*none|visibility:\s*hidden")
_FURNITURE = re.compile(
    r"comment(?!ary)|disqus|(?<!cor)respond(?!ent)|repl(y|ies)|related|recommend|shar(e(?!d\b|holder)|ing)|social"
    r"|newsletter|subscri|sign-?up|promo|sponsor|author(?!it|i[sz])|follow(?!ing)"
    r"|advert|(?<![a-z])(ads?|tags?|meta|date|bio|more|cta|print|rating)(?![a-z])|sidebar|widget|footer|menu|(?<![a-z])nav(?!ie|al)"
    r"|breadcrumb|cookie|consent|popup|modal|banner|byline|pagina|pager|outbrain|taboola|trending|popular|teaser"
    r"|toolbar|screen-reader|sr-only|visually-?hidden|editsection|linenos|timestamp|credit|gallery|slideshow"
    r"|latest"
)
_SURE_FURNITURE = re.compile(r"newsletter|advert|related|read-more|cookie-|comments?-(list|area)")
_CONTENT = re.compile(r"footnote|endnote|admonition|callout|toctree|references|bibliograph")
_OF_READERS = re.compile(r"comment|reply|avatar|author|user")

MAX_PAGE = 2**23  # bytes
MAX_TAGS = 200_000  # extraction copies the tree several times

_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--.{0,999}?-->\s*)?<(!doctype html|html)", re.I | re.S)
_CHARSET = re.compile(rb"""<(?:meta\s[^>]{0,200}?charset|\?xml\s[^>]{0,50}?encoding)\s*=\s*["']?([\w-]+)""", re.I)
_HEADER_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w-]+)""", re.I)


def looks_like_page(head: bytes) -> bool:
    return bool(_START.match(head))


def scan_html(stream: Stream) -> Iterator[Raw]:
    data = stream.read(MAX_PAGE + BLOCK)
    stream.raise_damage()
    yield page(data, stream.name, stream.label)


def page(data: bytes, name: str, label: str, content_type: str = "") -> Raw:
    check_page(len(data), data.count(b"<"), label)
    declared = header_charsets(content_type) + [charset.decode() for charset in _CHARSET.findall(data[: 2**16])]
    text = decode_page(data, label, declared)
    if not text.strip():
        raise empty(label)
    return Raw("html", text, {"id": name})


def header_charsets(content_type: str) -> list[str]:
    return _HEADER_CHARSET.findall(content_type)


def check_page(size: int, tags: int, label: str) -> None:
    if size > MAX_PAGE or tags > MAX_TAGS:
        raise StokerError(
            f"{label} is over the limit of {MAX_PAGE >> 20} MiB and {MAX_TAGS:,} tags for a page. "
            "Save it as text, or leave it out."
        )


@cache
def _extractor() -> Callable[..., str | None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "SOCKS support")  # for its downloader, which Stoker does not use
        import trafilatura

    return trafilatura.extract


def main_text(markup: str) -> str:
    """Empty if there is none."""
    root = parse(markup)
    for menu in root.xpath("(//nav | //*[@role='navigation'])[not(.//main | .//article | .//h1 | .//p[3])]"):
        menu.clear(keep_tail=True)
    # Its deduplication remembers earlier pages, so the result would depend on which process saw them.
    found = _extractor()(root, include_comments=False, deduplicate=False, fast=True) or ""
    if 4 * len(found) < sum(len(paragraph.text_content()) for paragraph in root.iter("p")):  # worth its slower ways
        found = _extractor()(root, include_comments=False, deduplicate=False) or ""
    sizes = _found_sizes(root, found)
    mains = root.xpath("//main | //*[@role='main']")
    if sizes[root]:
        article = _article(mains[0] if len(mains) == 1 and 3 * sizes[mains[0]] > sizes[root] else root, sizes)
    elif len(marked := mains or root.xpath("//article")) == 1:
        article = marked[0]
    elif found and not _has_prose(root):
        return found
    else:
        article = root
    for element in list(_furniture(article, sizes)):
        element.clear(keep_tail=True)
    return to_text(article)


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text)


def _found_sizes(root: Element, found: str) -> Counter[Element]:
    """For each element, how much of its text trafilatura found."""
    letters = _letters(found)
    keys = {letters[at : at + _KEY] for at in range(len(letters))} if len(letters) > 2**16 else letters
    sizes = Counter[Element]()
    for element in reversed(list(root.iter())):  # children come before their parents
        parent = element.getparent()
        for text, owner in ((element.text, element), (element.tail, parent)):
            if text and len(text) >= _KEY and element.tag != "title":
                key = _letters(text[: 4 * _KEY] if not text[:_KEY].isspace() else text)[:_KEY]
                if len(key) == _KEY and key in keys:
                    sizes[owner] += len(text)
        if element in sizes and element.tag != "head":
            sizes[parent] += sizes[element]
    return sizes


def _article(top: Element, sizes: Counter[Element]) -> Element:
    """The deepest element with most of the main text, widened to the whole of what it is a part of."""
    article = top
    while (child := max(article, key=sizes.__getitem__, default=None)) is not None:
        if sizes[child] < _MOST * sizes[top] or child.tag in ("p", "pre", "ul", "ol", "dl", "blockquote"):
            break
        article = child
    for outer in [article, *article.iterancestors()]:
        is_marked = outer.tag in ("article", "main") or outer.get("role") == "main"
        if outer.tag in ("table", "section") or ((is_marked or outer.tag == "body") and _is_plain(outer)):
            article = outer
        if outer.tag == "article" and any(
            _is_peer(outer, other) for other in outer.getparent().iterchildren("article")
        ):
            return outer.getparent()
        if is_marked:
            has_more = sizes[outer] > sizes[article] or outer.find(".//section") is not None
            return outer if has_more or outer.tag == "article" else article
        if _goes_on(outer) or (outer is article and outer.xpath("parent::*[h1 and p]")):  # a title and an opening
            article = outer.getparent()
    return article


def _is_peer(article: Element, other: Element) -> bool:
    """Whether `other` is a further post or chapter, and no teaser or reader's comment."""
    if other is article or other.get("class", "").split()[:1] != article.get("class", "").split()[:1]:
        return False
    return (
        _has_prose(other) and _link_share(other) < 0.2 and 5 * len(other.text_content()) > len(article.text_content())
    )


def _has_prose(element: Element) -> bool:
    return bool(element.xpath(".//p[string-length() > 200]"))


def _goes_on(part: Element) -> bool:
    """Whether a sibling is a further section, or a further block of paragraphs with the same class."""
    siblings = [*part.itersiblings(part.tag), *part.itersiblings(part.tag, preceding=True)]
    if _is_section(part) and any(map(_is_section, siblings)):
        return True
    alike = [sibling for sibling in siblings if sibling.get("class", "") == part.get("class")]
    return bool(part.xpath("ancestor::article")) and any(map(_has_prose, alike))


def _is_plain(element: Element) -> bool:
    """Whether it has paragraphs of its own, and so is no mere frame."""
    return any(len(paragraph.text_content()) > 80 for paragraph in element.iterchildren("p"))


def _link_share(element: Element) -> float:
    linked = sum(len(_letters(link.text_content())) for link in element.iter("a") if link.get("href"))
    return linked / max(1, len(_letters(element.text_content())))


def _names(element: Element) -> str:
    return f"{element.get('class', '')} {element.get('id', '')}".lower()


def _heading(element: Element) -> Element | None:
    return next((child for child in element.xpath("*|*/*")[:4] if child.tag in _HEADINGS), None)


def _is_section(element: Element) -> bool:
    """A heading with the author's own prose below it. Readers' comments have names, dates or a form."""
    if element.tag not in ("section", "div"):
        return False
    if _heading(element) is None and not (element.tag == "section" and _is_plain(element)):
        return False
    if element.xpath("boolean(.//form | .//textarea | .//input[@type='email'] | .//article | .//time)"):
        return False
    if "comment" in _names(element):
        parts = element.iterdescendants("div", "li", "ol", "ul", "p", "img")
        if any(_OF_READERS.search(part.get("class", "")) for part in parts):
            return False
    return element.xpath("boolean(.//p | .//pre | .//dd | .//td | .//li)") and _link_share(element) < 0.5


def _is_among_sections(element: Element) -> bool:
    """Whatever its name, it is then a part of the article. A short box at the end has yet to prove that."""
    if not _is_section(element):
        return False
    is_followed = any(map(_is_section, element.itersiblings(element.tag)))
    has_peers = is_followed or any(map(_is_section, element.itersiblings(element.tag, preceding=True)))
    is_long = len(" ".join(element.text_content().split())) > _LEAST_SECTION
    if "comment" in _names(element):
        return has_peers and (is_long or is_followed)
    heading = _heading(element)
    if heading is not None and _letters(heading.text_content().lower()).endswith(
        _letters(element.get("id", "")) or " "
    ):
        return True  # generators of documents make a section's id of its heading
    return (has_peers or element.tag == "section") and (is_long or is_followed)


def _furniture(article: Element, sizes: Counter[Element]) -> Iterator[Element]:
    """The outermost elements inside the article that are no part of it."""
    pending = list(article)
    while pending:
        element = pending.pop()
        # Where trafilatura finds nothing, as in a forum, what it takes for comments is all that the page has.
        is_main = 2 * sizes[element] > sizes[article] if sizes[article] else _has_prose(element)
        if not is_main and _is_furniture(element, sizes[element] > 0):
            yield element
        elif element.tag not in ("pre", "code") and not _CONTENT.search(_names(element)):  # "comment" is a colour
            pending.extend(element)


def _is_furniture(element: Element, was_found: bool) -> bool:
    tag, names = element.tag, _names(element)
    if tag == "button" and (element.getparent().tag in _HEADINGS or element.text_content().rstrip().endswith("?")):
        return False  # it unfolds a section or an answer
    if tag == "label" and element.xpath("parent::li and not(ancestor::form)"):
        return False  # an item of a checklist
    if tag in _CONTROLS or element.get("role") in _CONTROL_ROLES:
        return not was_found
    if tag in ("pre", "code", "dl", "dt", "dd", "tr", "td", "th", "details", *_HEADINGS) or _CONTENT.search(names):
        return False
    if (_SURE_FURNITURE if was_found else _FURNITURE).search(names):
        if tag not in BLOCKS:
            return not element.xpath("ancestor::p | ancestor::dt | ancestor::td") and bool(element.get("class"))
        if tag != "table" and not element.xpath("blockquote | .//pre"):
            return not _is_among_sections(element)
    if tag in ("ul", "ol", "div", "p", "table", "aside") and _link_share(element) > (0.2 if tag == "aside" else 0.75):
        # In a section, links are its references or its contents.
        return not element.xpath("ancestor::td[../*[2]] | ancestor::dd | ancestor::li | parent::section[h1 | h2 | h3]")
    if was_found:
        return False
    if element.get("hidden") == "" or element.get("aria-hidden") == "true" or _HIDDEN.search(element.get("style", "")):
        return element.get("role") != "tabpanel"
    return tag in ("footer", "form") and element.getparent().tag not in ("blockquote", "figure")
