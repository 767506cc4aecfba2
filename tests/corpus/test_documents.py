import gzip
import io
import json
import struct
import textwrap
import zipfile
import zlib

import pytest

from stoker import StokerError
from stoker.corpus.readers import NotText, read_documents
from stoker.corpus.readers.html import main_text
from stoker.corpus.sources import find_files

PROSE = [
    f"The {shift} shift opens the damper before the furnace is lit, and then it checks every gauge on the boiler. "
    f"Nobody on the {shift} shift goes home until the bunker has been filled again and the floor has been swept."
    for shift in ("first", "second", "third", "fourth", "fifth", "sixth")
]


@pytest.fixture
def read(tmp_path):
    def text_of(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        (text,) = ["".join(blocks) for blocks in read_documents(find_files([path]))]
        return text

    return text_of


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content, zipfile.ZIP_STORED if name == "mimetype" else zipfile.ZIP_DEFLATED)
    return out.getvalue()


PICTURE = "q 500 0 0 700 50 50 cm BI /W 1 /H 1 /BPC 8 /CS /G ID a EI Q\n"


def line(text, y, x=72, size=10):
    return f"BT /F {size} Tf {x} {y} Td ({text}) Tj ET\n"


def lines(text, top, x=72, width=70):
    return "".join(line(part, top - 12 * at, x) for at, part in enumerate(textwrap.wrap(text, width)))


def pdf(*pages, trailer=""):
    kids = " ".join(f"{3 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>".encode()]
    for page in pages:
        packed = zlib.compress(page.encode(), 1) if isinstance(page, str) else page
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents %d 0 R" % (len(objects) + 2)
            + b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
            b"<</Filter[/FlateDecode%b]/Length %d>>\nstream\n%b\nendstream"
            % (b"" if isinstance(page, str) else b"/FlateDecode", len(packed), packed),
        ]
    content, table = b"%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(content):010} 00000 n \n"
        content += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(content)}\n%%EOF\n"
    return content + (table + end).encode()


def test_a_pdf_gives_paragraphs_without_running_heads(read):
    pages = [
        line("The Boiler Handbook", 760)
        + line(f"Chapter {at + 1}", 710, size=16)
        + lines(PROSE[2 * at], 680)
        + lines(PROSE[2 * at + 1], 620)
        + line(f"Page {at + 1} of 3", 40, x=280)
        for at in range(3)
    ]
    expected = [text for at in range(3) for text in (f"Chapter {at + 1}", *PROSE[2 * at : 2 * at + 2])]
    assert read("download", pdf(*pages)) == "\n\n".join(expected) + "\n"


def test_a_pdf_has_its_words_mended_across_lines_columns_and_pages(read):
    first = [
        "A well-known stoker once told us that the fur-",
        "nace must never be left alone, which is a well-",
        "known rule on every ship that burns coal, and",
    ]
    left = "".join(line(text, 700 - 12 * at) for at, text in enumerate(first))
    right = line("that it is kept to this day by all who work on", 700, x=320)
    last = "BT /F 10 Tf 72 700 Td (one at 10) Tj /F 7 Tf 4 Ts (6) Tj /F 10 Tf 0 Ts ( pascals.) Tj ET"
    assert read("a.pdf", pdf(left + right, last)) == (
        "A well-known stoker once told us that the furnace must never be left alone, which is a well-known rule on "
        "every ship that burns coal, and that it is kept to this day by all who work on one at 10^6 pascals.\n"
    )


def test_lines_that_only_look_like_running_heads_stay(read):
    texts = [(f"Question {n}", f"The answer is on shelf {n}") for n in range(1, 4)]
    text = read("a.pdf", pdf(*(line(title, 700, size=14) + line(body, 688) for title, body in texts)))
    assert text.strip().split("\n\n") == [part for pair in texts for part in pair]


def test_a_question_and_its_answer_on_each_page_are_no_running_heads(read):
    pages = [line(f"Question {at}", 740) + lines(PROSE[at], 690) + line("Answer: yes", 600) for at in range(1, 6)]
    expected = [text for at in range(1, 6) for text in (f"Question {at}", PROSE[at], "Answer: yes")]
    assert read("a.pdf", pdf(*pages)) == "\n\n".join(expected) + "\n"


def test_damage_inside_a_page_is_an_error(read):
    content = pdf(lines(PROSE[0], 700), lines(PROSE[1], 700))
    at = content.rindex(b"endstream") - 40
    with pytest.raises(StokerError, match=r"a.pdf is damaged"):
        read("a.pdf", content[:at] + bytes(20) + content[at + 20 :])
    with pytest.raises(StokerError, match=r"a.rtf is damaged"):
        read("a.rtf", RTF.replace("Zo", "\0" * 20))


def test_scans_are_named(read, capsys):
    with pytest.raises(NotText, match=r"a\.pdf is a scan"):
        read("a.pdf", pdf(*[PICTURE + line("Scanned by a phone", 20)] * 2))
    assert read("a.pdf", pdf(lines(PROSE[0], 700), PICTURE, PICTURE, "", PICTURE)) == PROSE[0] + "\n"
    assert "a.pdf: no text on pages 2–3, 5 of 5" in capsys.readouterr().err


def test_a_pdf_that_expands_is_refused(read, monkeypatch):
    monkeypatch.setattr("stoker.corpus.unpacking.FREE_EXPANSION", 0)
    packer = zlib.compressobj(1)
    once = b"".join(packer.compress(b" " * 2**20) for _ in range(200)) + packer.flush()
    with pytest.raises(StokerError, match=r"a\.pdf is damaged, or expands past the limit"):
        read("a.pdf", pdf(zlib.compress(once)))


SPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
)


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def docx(body, prolog=""):
    numbering = (
        '<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:numFmt w:val="decimal"/></w:lvl></w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    )
    footnote = f'<w:footnote w:id="1"><w:p>{run("At sea level.")}</w:p></w:footnote>'
    return zipped(
        {
            "[Content_Types].xml": '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"/>',
            "word/document.xml": f"{prolog}<w:document {SPACES}><w:body>{body}</w:body></w:document>",
            "word/numbering.xml": f"<w:numbering {SPACES}>{numbering}</w:numbering>",
            "word/footnotes.xml": f"<w:footnotes {SPACES}>{footnote}</w:footnotes>",
        }
    )


def test_docx(read):
    item = '<w:p><w:pPr><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr></w:pPr>{}</w:p>'.format
    row = ("<w:tr>" + "<w:tc><w:p>{}</w:p></w:tc>" * 2 + "</w:tr>").format
    raised = run("6", '<w:vertAlign w:val="superscript"/>')
    power = "<m:sSup><m:e><m:r><m:t>x</m:t></m:r></m:e><m:sup><m:r><m:t>n+1</m:t></m:r></m:sup></m:sSup>"
    content = docx(
        f'<w:p>{run("Zoë &lt;b&gt; 10")}{raised}{run(" Pa")}<w:r><w:footnoteReference w:id="1"/></w:r></w:p>'
        f"<w:p><w:del>{run('Gone')}</w:del><w:ins>{run('Take ')}</w:ins><m:oMath>{power}</m:oMath></w:p>"
        f"{item(run('Coal'))}{item(run('Water'))}<w:tbl>{row(run('a'), run('b'))}{row(run('1'), run('2'))}</w:tbl>"
    )
    expected = "Zoë <b> 10^6 Pa[1]\n\nTake x^(n+1)\n\n1. Coal\n2. Water\n\n| a | b |\n| 1 | 2 |\n\n1. At sea level.\n"
    assert (
        read("a.docx", content) == read("download", content) == read("a.zip", zipped({"b.DOCX": content})) == expected
    )


def epub(**more):
    page = '<?xml version="1.0"?><html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body>{}</body></html>'
    package = (
        '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
        '<item id="a" href="a.xhtml"/><item id="z" href="text/z%20z.xhtml"/>'
        '<item id="n" href="n.xhtml" properties="nav"/>'
        '</manifest><spine><itemref idref="n"/><itemref idref="z"/><itemref idref="a"/></spine></package>'
    )
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="book/a.opf"/></rootfiles></container>',
        "book/a.opf": package,
        "book/a.xhtml": page.format("<h1>Two</h1><p>A verse,<br/>\n and an&shy;other.</p>"),
        "book/n.xhtml": page.format("<nav>Contents</nav>"),
        "book/text/z z.xhtml": page.format('<h1><a id="one"/>One</h1><p>Zoë <i>lit</i>\nthe fire.</p>'),
    }
    return zipped(members | more)


def test_epub(read):
    assert read("a.epub", epub()) == "One\n\nZoë lit the fire.\n\nTwo\n\nA verse,\nand another.\n"


def test_entities_in_an_epub_are_not_expanded(read):
    page = '<?xml version="1.0"?><!DOCTYPE html [<!ENTITY a "grown">]><html><body><p>&a;</p></body></html>'
    assert read("a.epub", epub(**{"book/a.xhtml": page})).endswith("the fire.\n\n&a;\n")


RTF = (
    r"{\rtf1\ansi\ansicpg1251{\fonttbl{\f0 Arial;}}{\*\generator Pad;}\'c4\'e0, {\b Zo\u235?} \{\u-10179?\u-8704?\par "
    r"{\pict\pngblip 89504e47}10{\super 6}{\footnote\pard A {\i note}.} Pa}"
)


def test_rtf(read):
    assert read("a.rtf", RTF) == read("a.doc.gz", gzip.compress(RTF.encode())) == "Да, Zoë {😀\n10^6 Pa\nA note.\n"


LINK = r'{\field{\*\fldinst{HYPERLINK "http://localhost/"}}{\fldrslt{\ul link}}}'


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"{\\rtf1 A {\\pict\\bin4 }\0\xff{}B}", "A B"),
        (rb"{\rtf1 A {\pict\jpegblip \bin ffd8}B in C:\\bin}", r"A B in C:\bin"),
        (rb"{\pard \ql A\par}{\pard \ql B\par}", "A\nB"),
        (rf"{{\rtf1 A {LINK} and a {LINK} too}}", "A link and a link too"),
    ],
)
def test_rtf_with_raw_pictures_no_header_or_links(read, content, text):
    assert read("a.rtf", content) == text + "\n"


def test_notebooks(read):
    cells = [
        {"cell_type": "markdown", "source": ["# Rain\n", "![A chart](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": "draw(rain)\n", "outputs": [{"data": {"image/png": "AAAA"}}]},
        {"cell_type": "code", "source": []},
    ]
    content = json.dumps({"cells": cells, "metadata": {"language_info": {"name": "python"}}, "nbformat": 4})
    assert read("a.ipynb", content) == read("a.json", content) == "# Rain\n![A chart]()\n\n```python\ndraw(rain)\n```\n"


def understated(content):
    """The zip file's list of members gives the last one a size of ten bytes."""
    at = content.rindex(b"PK\x01\x02") + 24
    return content[:at] + struct.pack("<I", 10) + content[at + 4 :]


OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)
LOCK = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'11' * 32}>/U<{'22' * 32}>>>/ID[<00><00>]"
LOCKED = '<encryption><CipherReference URI="book/a.xhtml"/></encryption>'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", pdf(lines(PROSE[0], 700))[:-200], "damaged or cut off"),
        ("a.pdf", "%PDF-1.7\nnothing\n%%EOF", "damaged or cut off"),
        ("a.pdf", pdf("", trailer=LOCK), "encrypted"),
        ("a.docx", docx("")[:-30], "damaged or cut off"),
        ("a.docx", docx("<w:p>"), "damaged or cut off"),
        ("a.docx", docx(""), "empty"),
        ("a.docx", understated(docx("")), "damaged or cut off"),
        ("a.docx", docx("", '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]>'), "declares XML entities"),
        ("a.docx", docx("<w:p/>" * 2000), "over the limit"),
        ("a.docx", docx(" " * 10**7), "expands past the limit"),
        ("a.docx", OLE + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
        ("a.epub", epub(**{"META-INF/encryption.xml": LOCKED}), "encrypted"),
        ("a.epub", epub(**{"book/a.opf": "<package"}), "damaged or cut off"),
        ("a.epub", epub(**{"book/a.xhtml": " " * 10**7}), "expands past the limit"),
        ("a.rtf", RTF[:-9], "damaged or cut off"),
        ("a.rtf", RTF + " " * 10**5, "over the limit"),
        ("a.ipynb", '{"cells": [{"cell_type": "co', "damaged or cut off"),
        ("a.ipynb", '{"cells": [1]}', "damaged or cut off"),
        ("a.doc", OLE, "an old Word document .* Save it as DOCX"),
        ("a.pptx", zipped({"ppt/presentation.xml": "<a/>"}), "a presentation .* Save it as PDF"),
        ("a.odt", zipped({"mimetype": "application/vnd.oasis.opendocument.text"}), "Save it as DOCX"),
    ],
    ids=range(21),
)
def test_bad_documents_are_named(read, monkeypatch, name, content, message):
    monkeypatch.setattr("stoker.corpus.unpacking.FREE_EXPANSION", 10**6)
    monkeypatch.setattr("stoker.corpus.readers.package.MAX_PART_TAGS", 1000)
    monkeypatch.setattr("stoker.corpus.readers.documents.MAX_DOCUMENT", 10**5)
    with pytest.raises(StokerError, match=f"{name} .*{message}"):
        read(name, content)


MENU = '<ul><li><a href="/">Home</a></li><li><a href="/shop">Shop</a></li></ul>'
READERS = (
    '<section id="comments"><h2>2 comments</h2><div class="comment"><p>What a fine piece this is. I have read it three '
    "times now, and I shall send it to all of my friends.</p></div></section>"
)


def page(article, after=""):
    return f"<html><body><nav>{MENU}</nav><main><article>{article}</article>{after}</main><footer>Imprint</footer>"


@pytest.mark.parametrize(
    "section",
    ['<section id="{}">{}</section>', '<section class="{}">{}</section>', '<div class="section" id="{}">{}</div>'],
)
@pytest.mark.parametrize("readers_inside", [False, True])
def test_every_section_of_an_article_stays_whatever_its_name(section, readers_inside):
    names = ["introduction", "related-work", "social-impact", "comments", "author-contributions", "navigation"]
    parts = list(zip(names, PROSE, strict=True))
    article = "".join(section.format(name, f"<h2>{name}</h2><p>{text}</p>") for name, text in parts)
    article += f'<div class="share">Share this {MENU}</div>'
    markup = page(article + READERS) if readers_inside else page(article, READERS)
    assert main_text(markup).split("\n") == [text for part in parts for text in part]


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<p>10<sup>6</sup>, 2<sup>n + 1</sup>, m s<sup>−2</sup></p>", "10^6, 2^(n + 1), m s^−2"),
        ('<p>The 2<sup>nd</sup> H<sub>2</sub>O x<sub>i</sub><sup><a href="#n">3</a></sup></p>', "The 2nd H₂O x_i[3]"),
        ("<p>So <math><mfrac><msup><mi>x</mi><mn>2</mn></msup><mn>3</mn></mfrac></math>.</p>", "So (x^2)/3."),
        (r'<p>So <math alttext="\sqrt{x}"><msqrt><mi>x</mi></msqrt></math>.</p>', r"So $\sqrt{x}$."),
        ('<pre>if a &lt; b:\n\n    <span class="comment"># swap</span></pre>', "if a < b:\n\n    # swap"),
        ("<table><caption>Coal</caption><tr><th>a<th>b<tr><td>1<td></table>", "Coal\n| a | b |\n| 1 |  |"),
        ('<dl><dt id="menu">menu()</dt><dd>Opens it.</dd></dl>', "menu()\nOpens it."),
        ("<details><summary>Why?</summary>Heat.</details>", "Why?\nHeat."),
        ('<figure><img src="a"><figcaption>A grate</figcaption></figure>', "A grate"),
        (
            '<ol start="3"><li><p>Rake</p><ul><li>gently</li></ul></li><li>Wait</li></ol>',
            "3. Rake\n  - gently\n4. Wait",
        ),
        ('<aside class="note"><p>Mind the steam.</p></aside>', "Mind the steam."),
    ],
)
def test_the_parts_of_an_article_keep_their_meaning(markup, text):
    assert main_text(page(f"<p>{PROSE[0]}</p>{markup}<p>{PROSE[1]}</p>")) == f"{PROSE[0]}\n{text}\n{PROSE[1]}"


@pytest.mark.parametrize(
    "box",
    [
        '<section class="comments"><h2>Comments</h2><p>Great post, thank you!</p></section>',
        '<section class="newsletter"><h2>Subscribe</h2><p>Get our letter each week.</p></section>',
        f'<section class="related"><h2>Related</h2>{MENU}</section>',
    ],
)
def test_boxes_after_the_sections_go(box):
    sections = f'<section><h2>One</h2><p>{PROSE[0]}</p></section><section class="social"><p>{PROSE[1]}</p></section>'
    assert main_text(page(sections + box)) == f"One\n{PROSE[0]}\n{PROSE[1]}"


@pytest.mark.parametrize(
    "layout",
    [
        "<p>{}</p>" + "<div>" * 3000 + "<p>{}</p><p>{}</p>",
        "<p>{}</p>" + "<font size=2>" * 3000 + "<p>{}<p>{}",
        "<p>{}</p></body></html><p>{}</p><html><body><p>{}</p></body></html>",
        "<main>" + "<article><h2>A post</h2><p>{}</p></article>" * 3 + "</main>",
        "<h1>A thread</h1>" + '<div class="comment"><p>{}</p></div>' * 3,
    ],
    ids=["deep", "never closed", "after the end", "several articles", "only comments"],
)
def test_no_paragraph_is_lost_to_a_layout(layout):
    text = main_text("<html><body>" + layout.format(*PROSE[:3]))
    assert [paragraph for paragraph in text.split("\n") if paragraph in PROSE] == PROSE[:3]


@pytest.mark.parametrize(
    "part",
    [
        '<div class="commentary">Why coal?</div>',
        '<div class="correspondence">Why coal?</div>',
        "<div><button>Why coal?</button><div hidden>It burns.</div></div>",
        '<ul><li><label><input type="checkbox">Why coal?</label></li></ul>',
    ],
)
def test_short_parts_that_look_like_furniture_stay(part):
    assert "Why coal?" in main_text(page(f"<p>{PROSE[0]}</p>{part}<p>{PROSE[1]}</p>"))


def test_a_title_and_an_opening_beside_the_body_stay():
    body = "".join(f"<p>{paragraph}</p>" for paragraph in PROSE)
    text = main_text(f"<body><div><h1>Shifts</h1><p>A lead.</p><div>{body}</div><p>The end.</p></div>")
    assert text.split("\n") == ["Shifts", "A lead.", *PROSE, "The end."]
