import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from stoker import StokerError
from stoker.corpus import read_documents
from stoker.corpus.readers import NotText
from stoker.corpus.readers.records import open_tables
from stoker.corpus.sources import find_files
from stoker.corpus.unpacking import streams

KNOWN = {"text", "title", "description", "chapters", "question", "answer", "input", "output", "messages", "image"}
TEXTS = [
    "Zoë’s café, on the corner; it cost €5 a cup.",
    'She said "no" twice,\nand then\n\nleft for\tthe night train.',
    "Nothing more was heard of it that year.",
]
ROWS = [["stars", "review", "shop"], *([str(n), text, "Le Coin"] for n, text in enumerate(TEXTS))]
RECORDS = [{"text": text} for text in TEXTS]
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture
def tables(tmp_path):
    def opened(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        for stream in streams(find_files([path])[0]):
            yield from open_tables(stream, lambda name: name.lower() in KNOWN, **options)

    return opened


@pytest.fixture
def read(tables):
    return lambda *file, **options: [record for table in tables(*file, **options) for _, record in table.records]


def delimited(rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


def workbook(formats=(), **sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
    book.save(out)
    return out.getvalue()


def repacked(content, name, change):
    out = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return out.getvalue()


def parquet(columns, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, **{"row_group_size": 40} | options)
    return out.getvalue()


def feather(columns, compression="zstd"):
    out = io.BytesIO()
    options = pyarrow.ipc.IpcWriteOptions(compression=compression)
    with pyarrow.ipc.new_file(out, pyarrow.table(columns).schema, options=options) as writer:
        writer.write_table(pyarrow.table(columns), 40)
    return out.getvalue()


def arrow_stream(columns):
    out = io.BytesIO()
    with pyarrow.ipc.new_stream(out, pyarrow.table(columns).schema) as writer:
        writer.write_table(pyarrow.table(columns), 40)
    return out.getvalue()


@pytest.mark.parametrize("field", ["review", "Text"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.csv", lambda rows: delimited(rows)),
        ("a.CSV", lambda rows: delimited(rows, delimiter=";", lineterminator="\r\n").encode("cp1252")),
        ("a.csv", lambda rows: delimited(rows, quoting=csv.QUOTE_ALL).encode("utf-8-sig")),
        ("a.csv", lambda rows: delimited(rows, delimiter="\t").encode("utf-16")),
        ("a.csv", lambda rows: "sep=|\n" + delimited(rows, delimiter="|")),
        ("a.csv", lambda rows: "Reviews, by shop\nExported today\n\n" + delimited(rows)),
        ("a.csv", lambda rows: delimited([["Reviews", "", ""], ["", "", ""], *rows], delimiter=";")),
        ("a.csv", lambda rows: delimited([rows[0], [], rows[1], ["", " ", ""], *rows[2:], [], []])),
        ("a.csv", lambda rows: delimited([*rows[:2], rows[0], *rows[2:]])),
        ("a.csv", lambda rows: delimited([[*row, "", ""] for row in rows])),
        ("a.csv", lambda rows: delimited([[n or "", row[1]] for n, row in enumerate(rows)])),
        ("a.csv", lambda rows: delimited([[row[1]] for row in rows])),
        ("a.csv", lambda rows: delimited(rows, quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("a.tsv.xz", lambda rows: lzma.compress(delimited(rows, delimiter="\t").encode())),
        ("a.xlsx", lambda rows: workbook(a=rows)),
        ("a.xlsx", lambda rows: workbook(a=[["Reviews"], [], *([None, *row] for row in rows)])),
        ("a.xlsx", lambda rows: workbook(cover=[["Reviews"], ["Exported in May"]], a=rows)),
        ("download.bin", lambda rows: workbook(a=[["Exported", "today"], *rows])),
    ],
)
def test_tables_as_people_save_them(read, name, change, field):
    assert [record[field] for record in read(name, change([["stars", field, "shop"], *ROWS[1:]]))] == TEXTS


def test_tables_that_quote_nothing(read):
    lines = ['"Well," she said, "no."', "one, two; three", '"Unclosed, and on it goes']
    assert read("a.tsv", "n\ttext\n" + "".join(f"1\t{line}\n" for line in lines)) == [
        {"n": "1", "text": line} for line in lines
    ]
    lines = ["one, two", "three, four", "five, six"]
    assert read("a.csv", "\n".join(["text", *lines])) == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS[1:],
        [["Where is the kettle?", "roof", "attic", "lawn", "None", "B"], ["Who lit it?", "I", "we", "he", "she", "A"]],
        [["Which is a port?", "input", "output", "bus", "core", "A"], ["Who lit it?", "Al", "Bo", "Cy", "Di", "C"]],
        [["Go.", "Va !"], ["Run.", "Cours !"], ["Who?", "Qui ?"]],
        [["ham", "Ok then"], ["spam", "Win now"], ["ham", "See you"]],
        [[TEXTS[0], "", "x"], [TEXTS[1], "b", "y"], [TEXTS[2], "c", "z"]],
    ],
)
def test_a_table_with_no_header_keeps_its_first_row(read, rows):
    assert read("a.csv", delimited(rows)) == [{str(at): cell for at, cell in enumerate(row, 1)} for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [["kind", "note"], *([kind, TEXTS[2]] for kind in ["image", "text", "sound"])],
        [["question", "A", "B", "answer"], ["Which letter?", "A", "B", "A"], ["And then?", "C", "D", "B"]],
        [["When", "What did you make of the new boiler?"], ["2024-01-02", TEXTS[0]], ["2024-01-03", TEXTS[2]]],
        [["text", "2019", "2020"], [TEXTS[0], "1", "2"], [TEXTS[2], "3", "4"]],
        [["Frage", "Antwort"], ["Wer?", "Ich."], ["Wo?", "Hier."]],
    ],
)
def test_a_header_is_found(read, rows):
    assert read("a.csv", delimited(rows)) == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def test_a_repeated_name_gets_its_column_number(read):
    assert read("a.csv", "text,n,n\na,1,2\n") == [{"text": "a", "n": "1", "n (3)": "2"}]


def test_random_tables_come_back_as_written(read):
    draw = random.Random(0)
    pieces = ["coal ", "and ", "steam ", "é ", ", ", "; ", '"', "\n", "|", "12 ", "? "]
    for _ in range(60):
        names = draw.sample(["text", "question", "answer"], 1) + draw.sample(["n", "shift", "a b"], draw.randint(1, 3))
        rows = [["x" + "".join(draw.choices(pieces, k=8)) for _ in names] for _ in range(draw.randint(1, 40))]
        titles = [["The log"], []] if draw.random() < 0.5 and len(rows) > 2 else []
        content = delimited([*titles, names, *rows], delimiter=draw.choice(",;\t|"))
        assert read("a.csv", content) == [dict(zip(names, row, strict=True)) for row in rows]


def test_a_ragged_table_passes_its_notes_on(read):
    content = "Runs\nsize;loss\n7B;2,5\n13B;2,25\n70B;2\nMeasured in May\n"
    assert read("a.csv", content, ragged=True)[-2:] == [{"size": "70B", "loss": "2"}, {"size": "Measured in May"}]


def test_workbooks(tables):
    day, moment = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 9, 30)
    row = [3.0, 0.1 + 0.2, day, moment, True, 0.25, 501, "a_x000D_\nb", None]
    content = workbook([("F2", "0%"), ("G2", "00000")], one=[["text", *"bcdefghi"], row], two=[["text"], ["Go"]])
    found = {
        table.name: [(n, list(record.values())) for n, record in table.records] for table in tables("a.xlsx", content)
    }
    assert found == {
        "a.xlsx/one": [(2, ["3", "0.3", "2024-01-31", "2024-01-31 09:30:00", "TRUE", "25%", "00501", "a\nb", ""])],
        "a.xlsx/two": [(2, ["Go"])],
    }


def test_a_sheet_that_states_a_wrong_size_is_read_whole(read):
    content = repacked(workbook(a=ROWS), "xl/worksheets/sheet2.xml", lambda xml: xml.replace(b'"A1:C4"', b'"A1:A1"'))
    assert [record["review"] for record in read("a.xlsx", content)] == TEXTS


@pytest.fixture(params=["parsed", "streamed"])
def many(request, monkeypatch):
    """Records that are past the size up to which a file is parsed at once, or are not."""
    if request.param == "streamed":
        monkeypatch.setattr("stoker.corpus.readers.raw.MAX_RECORD", 1500)
        monkeypatch.setattr("stoker.corpus.readers.json_tables._PIECE", 37)
    return [{"n": -1.5e-9, "big": 2**64, "ok": [False, None], "text": text + '😀": NaN'} for text in TEXTS * 8]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("wrapped", [False, True])
def test_json_lists(read, many, indent, wrapped):
    content = json.dumps({"v": 1.25, "data": many, "tags": ["a"]} if wrapped else many, indent=indent)
    assert read("a.json", content) == many
    for cut in random.Random(0).sample(range(1, len(content)), 20):
        with pytest.raises(StokerError, match=r"a.json, .*(line|record) \d+, is not valid JSON") as caught:
            read("a.json", content[:cut])
        assert not isinstance(caught.value, NotText)


def test_json_as_python_writes_it(read, many):
    records = read("a.json", json.dumps([*many, {"text": "a\udc00\\ud800", "score": float("nan")}]))
    assert records[:-1] == many and records[-1]["text"] in ("a\udc00\\ud800", "a\ufffd\\ud800")
    assert read("a.json", "\n".join(json.dumps(record, indent=1) for record in many)) == many


def test_raw_tabs_and_line_feeds_in_strings(read, many):
    records = [{"text": f'a\t"b, \\\n{record["text"]}\\'} for record in many]
    content = json.dumps(records, indent="\t").replace("a\\t", "a\t").replace("\\\\\\n", "\\\\\n")
    assert read("a.json", content) == records


def test_nothing_beside_a_wrapped_list_is_lost(read, many, capsys):
    assert read("a.json", json.dumps({"poems": many, "essays": RECORDS})) == many + RECORDS
    assert read("a.json", json.dumps({"data": many, "intro": TEXTS[0], "v": 1})) == [*many, {"intro": TEXTS[0]}]
    assert "passed over v, beside the records" in capsys.readouterr().err
    with pytest.raises(StokerError, match="several lists: train, test"):
        read("a.json", json.dumps({"train": many, "test": many}))
    book = {"chapters": many, "text": "A blurb."}
    try:
        assert read("a.json", json.dumps(book)) == [book]
    except StokerError as error:
        assert "the field 'text' beside its lists, and is over the limit of 1,500" in str(error)


@pytest.mark.parametrize(
    ("value", "records"),
    [
        (CHAT, [CHAT]),
        ([CHAT, CHAT], [CHAT, CHAT]),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, None),
        ({"title": "A book", "chapters": RECORDS}, None),
        ({"rules": [{"a": 1}], "plugins": [{"b": 2}]}, None),
        ({"title": "A set", "data": RECORDS}, RECORDS),
        ({"conversations": [{"messages": CHAT}]}, [{"messages": CHAT}]),
        ({"texts": TEXTS}, TEXTS),
        ({"text": dict(zip("012", TEXTS, strict=True))}, RECORDS),
        ({"columns": ["text"], "data": [[text] for text in TEXTS]}, RECORDS),
        ({"text": ["a", "b"], "n": [1, 2]}, [{"text": "a", "n": 1}, {"text": "b", "n": 2}]),
        ({"k": {"text": "a"}, "m": {"text": "b"}}, [{"id": "k", "text": "a"}, {"id": "m", "text": "b"}]),
    ],
)
def test_shapes_of_json(read, value, records):
    assert read("a.json", json.dumps(value, indent=1)) == (records or [value])


@pytest.mark.parametrize(("name", "value"), [("a.jsonl", RECORDS[0]), ("a.json", RECORDS[0]), ("a.json", CHAT)])
def test_json_lines_are_left_unparsed(tables, name, value):
    content = f"{json.dumps(value)}\n" * 2
    assert [list(table.lines) for table in tables(name, content)] == [[(1, content)]]


@pytest.mark.parametrize("write", [parquet, feather, arrow_stream])
def test_columnar_files_give_json_values(tables, write):
    columns = {
        "image": [b"\xff"],
        "sound": [{"bytes": b"a", "path": "a.wav"}],
        "text": [TEXTS[0].encode()],
        "parts": [[{"day": datetime.date(2024, 1, 31), "binary": decimal.Decimal("1.5")}, None]],
        "counts": pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "kind": pyarrow.array(["note"]).dictionary_encode(),
    }
    parts = [{"day": "2024-01-31", "binary": "1.5"}, None]
    assert [(table.media, list(table.records)) for table in tables("a.gz", gzip.compress(write(columns)))] == [
        (("image", "sound"), [(1, {"text": TEXTS[0], "parts": parts, "counts": {"a": 1}, "kind": "note"})])
    ]


@pytest.mark.parametrize("write", [parquet, feather, arrow_stream])
def test_unwanted_columns_are_left_from_then_on(tables, write):
    texts, records = [*map(str, range(150)), None], []
    for table in tables("a", write({"n": range(151), "text": texts})):
        for number, record in table.records:
            records.append((number, record["text"]))
            if number == 50:
                table.unwanted.add("n")
    assert records == list(enumerate(texts, 1)) and record == {"text": None}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("state.json", '{"_data_files": []}'),
        ("dataset_info.json", '{"features": {}}'),
        ("dataset_dict.json", '{"splits": ["train"]}'),
    ],
)
def test_the_bookkeeping_of_a_saved_data_set_is_no_data(read, name, content):
    with pytest.raises(NotText) as caught:
        read(name, content)
    assert caught.value.reason == "generated"


def test_the_splits_of_a_saved_data_set_are_not_mixed(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(StokerError, match=r"splits \(train, test\).*--val"):
        list(read_documents(find_files([tmp_path])))


ENTITIES = b'<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]>'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", delimited() + '4,"cut off\nhere', "line 8, has a quote that is never closed"),
        ("a.tsv", delimited(delimiter="\t") + '4\t"cut off', "line 8, has a quote that is never closed"),
        ("a.csv", delimited() + '4,"open,x\n5,"next one",x\n', "line 8, has a quote"),
        ("a.csv", delimited() + "4,one, two,x\n", "line 8, has 4 cells where the table has 3"),
        ("a.csv", delimited() + "4,cut o", "line 8, has 2 cells"),
        ("a.json", '[{"text": "a"},\n{"text": oops},\n{"text": "and some more"}]', "line 2, is not valid JSON"),
        ("a.parquet", parquet({"text": TEXTS})[:-20], "damaged or cut off"),
        (
            "a.parquet",
            parquet({"text": TEXTS}, compression=None, write_page_checksum=True).replace(b"heard", b"beard", 1),
            "damaged or cut off at row 1",
        ),
        ("a.arrow", arrow_stream({"text": TEXTS})[:-8], "damaged or cut off after row 3"),
        ("a.arrow", arrow_stream({"text": TEXTS}).replace(b"heard", b"\xffeard"), "damaged or cut off at row 1"),
        ("a.feather", feather({"text": TEXTS})[:-20], "damaged or cut off"),
        ("a.xlsx", workbook(a=ROWS)[:-20], "damaged or cut off"),
        ("a.xlsx", repacked(workbook(a=ROWS), "xl/worksheets/sheet2.xml", lambda xml: xml[:-300]), "damaged"),
        ("a.xlsx", repacked(workbook(a=ROWS), "xl/workbook.xml", lambda xml: ENTITIES + xml), "XML entities"),
        ("a.xlsx", workbook(a=[["text"], ["=== Notes ==="]]), "formula with no saved value, in cell A2"),
    ],
    ids=range(15),
)
def test_bad_records_are_located(read, name, content, message):
    with pytest.raises(StokerError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\n"' + "x\n" * 200 + '"\n'),
        ("a.json", json.dumps(["x" * 4000])),
        ("a.parquet", parquet({"text": ["x" * 2000]})),
        ("a.xlsx", workbook(a=[["text"], ["x" * 200]])),
    ],
    ids=range(4),
)
def test_records_past_the_limit(read, monkeypatch, name, content):
    monkeypatch.setattr("stoker.corpus.readers.raw.MAX_RECORD", 100)
    monkeypatch.setattr("stoker.corpus.readers.json_tables._PIECE", 50)
    with pytest.raises(StokerError, match=r"(line|row|record) \d, is over the limit"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.feather", lambda: feather({"n": [[0] * 10**6]})),
        ("a.arrow", lambda: arrow_stream({"text": pyarrow.array(["x" * 2000] * 2000).dictionary_encode()})),
        ("a.xlsx", lambda: repacked(workbook(a=ROWS), "xl/styles.xml", lambda xml: xml + b" " * 10**7)),
    ],
)
def test_files_that_expand_past_the_limit(read, monkeypatch, name, make):
    monkeypatch.setattr("stoker.corpus.unpacking.FREE_EXPANSION", 10**5)
    monkeypatch.setattr("stoker.corpus.unpacking.MAX_RATIO", 10)
    with pytest.raises(StokerError, match=f"{name} expands past the limit"):
        read(name, make())
