import bz2
import gzip
import json
import lzma
import random
import tarfile

import pytest

from stoker import StokerError
from stoker.corpus.readers import read_documents
from stoker.corpus.sources import check_outside, find_files
from stoker.corpus.unpacking import zstd
from stoker.records import Reading

TEXT = "Zoë’s café, “the naïve one”, cost €5.\nIt’s a déjà vu.\n\nThe end\n"
TEXTS = [TEXT, "line\u2028separator\x85here", "日本語"]
LINES = "".join(json.dumps({"id": "x", "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PACKERS = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress, ".zst": zstd.compress}


def read(*paths, field=None):
    return ["".join(document) for document in read_documents(find_files(paths), Reading.of(field))]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_as_people_save_it(save, encoding, newline):
    assert read(save("a.TXT", TEXT.replace("\n", newline).encode(encoding))) == [TEXT]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Größere Bücher führen öfter zu schönen Überraschungen, sagte Jürgen später.\n"),
        ("cp1251", "Все люди рождаются свободными и равными в своем достоинстве и правах.\n"),
        ("shift_jis", "すべての人間は、生まれながらにして自由であり、かつ、尊厳と権利とについて平等である。\n"),
    ],
)
def test_legacy_encodings_are_read_with_a_warning(save, encoding, text, capsys):
    assert read(save("a.txt", (text * 20).encode(encoding))) == [text * 20]
    assert "is not UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be"])
def test_short_files(save, encoding):
    for text in ["café", "Müller", "½ cup", "It’s 25°C ± 2", "© 2020 Acme®", "a – b — c…", "São João", "“Läufe”;;"]:
        assert read(save("a.txt", f"{text}\n".encode(encoding))) == [f"{text}\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "cp1251"])
@pytest.mark.parametrize("start", [2**20 - 1, 2**20 + 5000])
def test_the_first_byte_beyond_ascii_comes_late(save, encoding, start):
    tail = "Все люди рождаются свободными и равными в своем достоинстве.\n" if encoding == "cp1251" else "été " + TEXT
    text = ("plain words\n" * 2**17)[: start - 1] + "\n" + tail
    assert read(save("a.txt", text.encode(encoding))) == [text]


def test_text_that_turns_binary_is_an_error_in_a_folder_too(save):
    path = save("a.txt", b"plain words\n" * 2**17 + random.Random(0).randbytes(9000))
    with pytest.raises(StokerError, match=r"a\.txt is a binary file"):
        read(path.parent)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_a_character_of_two_units_anywhere(save, encoding):
    for text in ("😀" * 5000, "a" + "🏘" * 5000):
        assert read(save("a.txt", text.encode(encoding))) == [text]


def test_one_zero_byte_makes_no_binary_file(save):
    assert read(save("a.txt", f"a\0{TEXT}")) == [f"a\0{TEXT}"]


@pytest.mark.parametrize("copies", [1, 500])
def test_a_pasted_byte_is_named(save, copies):
    path = save("a.txt", TEXT.encode() * copies + b"caf\xe9\n")
    with pytest.raises(StokerError, match=rf"line {4 * copies + 1}, is not valid utf-8.*mixes encodings"):
        read(path.parent)


@pytest.mark.parametrize(
    "text", ["日本語" * 5000, "a" + "😀" * 5000, "\x1b[31mréd\x1b[0m\n" * 40, "─┬┐│" * 90], ids=range(4)
)
def test_utf8_that_is_not_like_prose(save, text):
    assert read(save("a.txt", text)) == [text]


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files(save, suffix):
    pack = PACKERS[suffix]
    assert read(save(f"a.txt{suffix}", pack(TEXT.encode()))) == [TEXT]
    assert read(save(f"a.JSONL{suffix.upper()}", pack(LINES.encode()) * 2)) == TEXTS * 2
    with pytest.raises(StokerError, match=r"cut\.txt.* is damaged or cut off"):
        read(save(f"cut.txt{suffix}", pack(TEXT.encode() * 99)[:-9]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.ndjson", "\ufeff" + LINES.rstrip("\n").replace("\n", "\n\ufeff")),
        ("a.jsonl", LINES + '{"text": null}\n{"text": " "}\n'),
        ("a.jsonl", LINES.replace('"text"', '"Content"')),
        ("a.jsonl", LINES.replace('"text"', '"poem"')),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.json", LINES),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
    ],
)
def test_json_as_people_save_it(save, name, content):
    assert read(save(name, content)) == TEXTS


def test_choosing_the_field(save):
    path = save("a.jsonl", '{"question": "q", "answer": "a\\ud800"}\n')
    assert read(path, field="answer") == ["a\ufffd"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "is empty"),
        ("a.txt", "\ufeff \n\n", "is empty"),
        ("a.txt", random.Random(0).randbytes(5000), "binary"),
        ("a.bin", bytes(5000), "binary"),
        ("a.bin", b"".join(n.to_bytes(2, "little") for n in range(65)) * 9, "binary"),
        ("a.jsonl", LINES + '{"text": "cut', "line 4, is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1"),
        ("a.json", '{"text": "a"}\n{"text": "cut', "line 2, is not valid JSON"),
        ("a.tar", tarfile.TarInfo("a.txt").tobuf() + TEXT.encode() * 9999, "damaged"),
    ],
    ids=range(9),
)
def test_bad_files_are_named(save, name, content, message):
    with pytest.raises(StokerError, match=f"{name}.*{message}"):
        read(save(name, content))


def test_a_record_past_the_limit(save, monkeypatch):
    monkeypatch.setattr("stoker.corpus.readers.raw.MAX_RECORD", 100)
    with pytest.raises(StokerError, match="line 1, is over the limit"):
        read(save("a.jsonl", json.dumps("x" * 200)))


def test_folders_and_globs(save, tmp_path, capsys):
    for name, content in {"b.md": "b", "a/z.txt": "a", ".git/x": "no", "c.png": bytes(9), "d.json": '{"n": 1}'}.items():
        save(name, content)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert read(tmp_path, tmp_path / "b.md") == ["a", "b"]
    assert capsys.readouterr().err.count("Skipped") == 2
    assert read(tmp_path / "*.md") == ["b"]


def test_sources_with_nothing(save, tmp_path):
    with pytest.raises(StokerError, match="does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(StokerError, match="is empty"):
        read(tmp_path)
    save("c.png", bytes(9))
    with pytest.raises(StokerError, match="binary"):
        read(tmp_path)


@pytest.mark.parametrize("source", ["texts", "texts/*", "texts/**/*.txt", "*", "link"])
def test_out_is_never_inside_a_source(save, tmp_path, source):
    save("texts/a.txt", "a")
    (tmp_path / "link").symlink_to("texts")
    with pytest.raises(StokerError, match="inside the source"):
        check_outside(tmp_path / "texts" / "run", [tmp_path / source])
    check_outside(tmp_path / "texts" / "run", [tmp_path / "texts/a.txt", tmp_path / "texts/*.txt"])
