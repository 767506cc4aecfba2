"""DOCX, which mammoth turns into HTML."""

import io
import zipfile
from typing import Any

from stoker.corpus.readers import markup
from stoker.corpus.readers.package import open_package
from stoker.corpus.unpacking import Stream, as_damage

_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_MATH = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_BACK_LINKS = "//li//a[starts-with(@href, '#footnote-ref') or starts-with(@href, '#endnote-ref')]"


def docx_text(stream: Stream) -> str:
    """The body with tracked changes accepted, then the footnotes. Page headers and reviewers' comments stay out."""
    import mammoth

    with open_package(stream) as package, as_damage(stream.label):
        converted = mammoth.convert_to_html(
            _without_equations(package), convert_image=lambda _: [], include_embedded_style_map=False
        )
    page = markup.parse(converted.value)
    for link in page.xpath(_BACK_LINKS):
        link.clear(keep_tail=True)
    return markup.to_text(page, gap="\n\n")


def _without_equations(package: zipfile.ZipFile) -> io.BytesIO:
    """The package's XML with each equation as a run of text, since mammoth would leave it out."""
    from lxml import etree

    changed = io.BytesIO()
    with zipfile.ZipFile(changed, "w") as out:
        for name in dict.fromkeys(name for name in package.namelist() if name.endswith((".xml", ".rels"))):
            content = package.read(name)
            if b":oMath>" in content:
                root = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
                for equation in list(root.iter(f"{_MATH}oMathPara", f"{_MATH}oMath")):
                    text = _equation(equation)
                    equation.clear()
                    equation.tag = f"{_WORD}r"
                    etree.SubElement(equation, f"{_WORD}t").text = text
                content = etree.tostring(root)
            out.writestr(name, content)
    return changed


def _equation(element: Any) -> str:
    """Office's markup for mathematics, on one line."""

    def setting(name: str, default: str) -> str:
        found = element.find(f"*/{_MATH}{name}")
        return default if found is None else found.get(f"{_MATH}val", default)

    tag = str(element.tag).removeprefix(_MATH)
    if tag == "t":
        return (element.text or "").replace("\u2061", " ")  # the unseen sign that applies a function
    parts = [_equation(child) for child in element if not str(child.tag).endswith("Pr")]
    text = "".join(parts)
    match tag, parts:
        case ("sup", _) if text:
            return f"^{markup.grouped(text)}"
        case ("sub" | "lim", _) if text:
            return f"_{markup.grouped(text)}"
        case ("f", [numerator, denominator]):
            return f"{markup.grouped(numerator)}/{markup.grouped(denominator)}"
        case ("rad", [degree, radicand]) if degree:
            return f"{markup.grouped(radicand)}^(1/{degree})"
        case ("rad", _):
            return f"√({text})"
        case ("d", _):
            return setting("begChr", "(") + setting("sepChr", "|").join(parts) + setting("endChr", ")")
        case ("nary", [*limits, operand]):
            return f"{setting('chr', '∫')}{''.join(limits)} {operand}"
    return {"m": "; ", "mr": ", ", "eqArr": "; ", "func": " ", "oMathPara": "; "}.get(tag, "").join(parts)
