import csv
import gzip
import io
import json
import lzma
import re
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from warcio.archiveiterator import ArchiveIterator
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from stoker import StokerError
from stoker.corpus.readers import Document, Raw, extract, in_pieces, read_documents, scan, scan_every_string
from stoker.corpus.sources import find_files

TEXTS = [
    "Zoë’s café, on the corner; it cost €5 a cup.",
    'She said "no" twice,\nand then\n\nleft for\tthe night train.',
    "Nothing more was heard of it that year.",
]
ROWS = [["stars", "review", "shop"], *([str(n), text, "Le Coin"] for n, text in enumerate(TEXTS))]
ARTICLE = "Le garçon préfère le café à côté de la gare, où l’on paie 5 € la tasse depuis très longtemps. " * 5
PAGE = (
    '<!DOCTYPE html><html><head><meta charset="{}"><script>var hidden = 1;</script></head><body>'
    '<nav><a href="/">Home</a></nav><article><p>{}</p></article><footer>Imprint</footer></body></html>'
)


@pytest.fixture
def read(tmp_path):
    def documents(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return documents_of(path, **options)

    return documents


def documents_of(path, scan=scan):
    stored = [json.dumps(raw, ensure_ascii=False).encode() for raw in scan(find_files([path])[0])]
    return [document for line in stored for document in extract(Raw(*json.loads(line)))]


def texts(documents):
    return [document.text for document in documents]


def table(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


def parquet(columns, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, **options)
    return out.getvalue()


def warc(*responses, compressed=False):
    out = io.BytesIO()
    writer = WARCWriter(out, gzip=compressed)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "test"}))
    for number, (status, headers, body) in enumerate(responses):
        http = StatusAndHeaders(status, list(headers.items()), protocol="HTTP/1.1")
        url = f"http://site.invalid/?page={number}"
        writer.write_record(writer.create_warc_record(url, "response", io.BytesIO(body), len(body), http_headers=http))
    return out.getvalue()


@pytest.mark.parametrize("word", ["stoker ", "кочегар ", "line\n  indented\n", "火"])
def test_a_large_text_comes_in_pieces_that_split_no_word(read, monkeypatch, word):
    monkeypatch.setattr("stoker.corpus.readers.text.PIECE", 1000)
    text = word * 1500
    pieces = read("a.md", text)
    assert [(piece.id, piece.piece) for piece in pieces] == [("a.md", n) for n in range(len(pieces))]
    assert "".join(texts(pieces)) == text and all(0 < len(piece.text) <= 1000 for piece in pieces)
    assert pieces == list(in_pieces(Document("a.md", text)))
    words = re.compile(r" ?\w+|\s*\n+|\s+(?!\S)|\s+").findall
    assert word == "火" or [w for piece in pieces for w in words(piece.text)] == words(text)


def test_pieces_are_one_document_when_read_serially(tmp_path):
    text = "Zoë’s line\n" * 300_000
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert ["".join(blocks) for blocks in read_documents(find_files([tmp_path]))] == [text]


def test_ids_and_blank_records(read):
    lines = '{"id": 7, "text": "a"}\n\n{"text": null}\n{"id": "x", "text": " "}\n'
    assert read("a.jsonl", lines) == [Document("7", "a"), Document("a.jsonl:3", ""), Document("x", "")]
    assert read("a.csv", "ID,text\nk,a\n,b\nm,\n") == [("k", "a", None), ("a.csv:3", "b", None), ("m", "", None)]


def test_line_numbers_hold_across_blocks(read):
    lines = (json.dumps({"text": "x" * 999}) + "\n") * 3000
    assert read("a.jsonl", lines)[-1].id == "a.jsonl:3000"
    with pytest.raises(StokerError, match="line 3001, is not valid JSON"):
        read("a.jsonl", lines + "{\n")
    with pytest.raises(StokerError, match=r"a\.jsonl\.gz is damaged or cut off after line 3000"):
        read("a.jsonl.gz", gzip.compress(lines.encode())[:-4])


def test_every_string(read):
    record = {"query": "q", "gold": 1, "choices": ["a", {"deep": "b"}]}
    assert texts(read("a.jsonl", json.dumps(record), scan=scan_every_string)) == ["q\na\nb"]
    assert texts(read("a.json", json.dumps({"rows": [record]}), scan=scan_every_string)) == ["q\na\nb"]
    assert texts(read("a.parquet", parquet({"q": ["q"], "c": [["a", "b"]]}), scan=scan_every_string)) == ["q\na\nb"]
    assert texts(read("a.csv", "q,a\nwhy,so\n", scan=scan_every_string)) == ["why\nso"]


def test_a_table_with_no_header_gives_its_prose(read):
    assert texts(read("a.csv", table(ROWS[1:]))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\n\n", "is empty"),
        ("a.json", '{"text": "a"}\n{"text": "cut', "line 2, is not valid JSON"),
        ("a.html", "<p>" * 300_000, "over the limit"),
    ],
    ids=range(3),
)
def test_bad_records_are_located(read, name, content, message):
    with pytest.raises(StokerError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\n"' + "x\n" * 200 + '"\n'),
        ("a.json", json.dumps(["x" * 400])),
        ("a.parquet", parquet({"text": ["x" * 200]})),
        ("a.warc", warc(("200 OK", {"Content-Type": "text/plain"}, b"x" * 200))),
    ],
    ids=range(4),
)
def test_records_past_the_limit(read, monkeypatch, name, content):
    monkeypatch.setattr("stoker.corpus.readers.raw.MAX_RECORD", 100)
    with pytest.raises(StokerError, match=r"(line|row|record) \d, is over the limit"):
        read(name, content)


@pytest.mark.parametrize("kind", [pyarrow.string(), pyarrow.large_string(), pyarrow.binary()])
def test_parquet(read, kind):
    column = [*TEXTS * 50, None]
    content = parquet({"picture": [b"\xff"] * 151, "text": pyarrow.array(column).cast(kind)}, row_group_size=40)
    expected = [Document(f"a.parquet:{row}", text or "") for row, text in enumerate(column, 1)]
    assert read("a.parquet", content) == expected
    assert texts(read("a.parquet.gz", gzip.compress(content))) == texts(expected)


@pytest.mark.parametrize(
    ("declared", "encoding", "text"),
    [
        ("utf-8", "utf-8", ARTICLE),
        ("utf-8", "utf-16", ARTICLE),
        ("utf-8", "cp1252", ARTICLE),
        ("ISO-8859-1", "cp1252", ARTICLE),
        ("iso-8859-1", "utf-8", ARTICLE),
        ("nonsense", "utf-8", ARTICLE),
        ("koi8-r", "koi8-r", "Все люди рождаются свободными. " * 12),
        ("iso-2022-jp", "iso-2022-jp", "すべての人間は、生まれながらにして自由である。" * 12),
    ],
    ids=range(8),
)
def test_pages(read, declared, encoding, text):
    assert read("a.HTM", PAGE.format(declared, text).encode(encoding)) == [Document("a.HTM", text.strip())]


def test_fragments_blank_pages_and_source_code(read):
    page = PAGE.format("utf-8", ARTICLE)
    assert texts(read("a.html", "<p>A short note.</p>")) == ["A short note."]
    assert texts(read("a.html", "<html><body><img src=a></body></html>")) == [""]
    assert texts(read("a.php", page)) == [page]
    assert texts(read("a.jsonl", json.dumps({"html": page}))) == texts(read("page", page)) == [ARTICLE.strip()]


def test_the_first_page_of_a_process_prints_no_warning():
    code = "from stoker.corpus.readers.html import main_text; print(main_text('<p>A short note.</p>'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("A short note.\n", "")


@pytest.mark.parametrize("compressed", [False, True])
def test_warc(read, compressed):
    zipped = gzip.compress(PAGE.format("utf-8", ARTICLE).encode())
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(zipped), zipped)
    content = warc(
        ("200 OK", {"Content-Type": "text/html", "Content-Encoding": "gzip", "Transfer-Encoding": "chunked"}, chunked),
        ("404 Not Found", {"Content-Type": "text/html"}, b"<p>Not here</p>"),
        ("200 OK", {"Content-Type": "image/png"}, b"picture"),
        ("200 OK", {"Content-Type": "text/plain; charset=koi8-r"}, "Все люди".encode("koi8-r")),
        compressed=compressed,
    )
    assert read("a.warc", content) == [
        Document("http://site.invalid/?page=0", ARTICLE.strip()),
        Document("http://site.invalid/?page=3", "Все люди"),
    ]


def test_a_warc_cut_anywhere_in_a_record(read):
    content = warc(*[("200 OK", {"Content-Type": "text/plain"}, TEXTS[2].encode())] * 2)
    for cut in range(content.rindex(b"WARC/1.0") + 1, len(content) - 3):
        with pytest.raises(StokerError, match=r"a\.warc is damaged or cut off at record 3"):
            read("a.warc", content[:cut])


def test_real_web_archives(shared_data):
    for path in sorted(shared_data.glob("web/*.warc*.gz")):
        with path.open("rb") as stream:
            expected = {
                record.rec_headers["WARC-Target-URI"]: record.content_stream().read()
                for record in ArchiveIterator(stream)
                if record.rec_type in ("response", "conversion")
            }
        raws = list(scan(find_files([path])[0]))
        assert {raw.meta["id"] for raw in raws} == set(expected)
        if "wet" in path.name:
            assert [raw.payload.encode() for raw in raws] == list(expected.values())
    assert "Escopete" in documents_of(shared_data / "web/whirlwind.warc.gz")[0].text


def test_main_text_of_real_pages(read, shared_data):
    with lzma.open(shared_data / "web/pages_text.jsonl.xz") as lines:
        bodies = {record["id"]: set(record["article_body"].split()) for record in map(json.loads, lines)}
    with lzma.open(shared_data / "web/pages_html.jsonl.xz") as lines:
        pages = [json.loads(next(lines)) for _ in range(8)]
    found = [(set(read("a.html", page["html"])[0].text.split()), bodies[page["id"]]) for page in pages]
    assert sum(len(words & body) / len(words | body) for words, body in found) > 0.85 * len(found)
