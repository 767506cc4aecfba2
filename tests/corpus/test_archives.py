import bz2
import gzip
import io
import random
import tarfile
import zipfile

import pytest

from stoker import StokerError
from stoker.corpus.readers import NotText, extract, scan
from stoker.corpus.sources import find_files

MEMBERS = {
    "a.txt": b"first",
    "b/c.jsonl.gz": gzip.compress(b'{"text": "second"}\n'),
    "b/d.png": bytes(99),
    "b/empty.txt": b"",
    "b/settings.json": b'{\n// a comment\n"size": 1, "other": "and more of them"}',
    "__MACOSX/._a.txt": b"clutter",
}


def tar(members, mode="w"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode, format=tarfile.USTAR_FORMAT) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(f"./{name}")
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


@pytest.fixture
def raws(tmp_path):
    def scanned(name, content):
        (tmp_path / name).write_bytes(content)
        return scan(find_files([tmp_path / name])[0])

    return scanned


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.tar", tar(MEMBERS)),
        ("x.TGZ", tar(MEMBERS, "w:gz")),
        ("x.tar.xz", tar(MEMBERS, "w:xz")),
        ("x.tar", tar(dict(list(MEMBERS.items())[:1])) + tar(dict(list(MEMBERS.items())[1:]))),
        ("x.ZIP", zipped(dict(reversed(MEMBERS.items())))),
        ("x.zip", zipped(MEMBERS, zipfile.ZIP_BZIP2)),
        ("x.zip", zipped(MEMBERS, zipfile.ZIP_LZMA)),
        ("x.zip.gz", gzip.compress(zipped(MEMBERS))),
    ],
    ids=range(8),
)
def test_members(raws, name, content):
    found = list(raws(name, content))
    documents = [document[:2] for raw in found for document in extract(raw)]
    assert documents == [(f"{name}/a.txt", "first"), (f"{name}/b/c.jsonl.gz:1", "second")]
    assert [(raw.meta["id"], raw.meta["reason"]) for raw in found if raw.kind == "skipped"] == [
        (f"{name}/b/d.png", "binary"),
        (f"{name}/b/empty.txt", "empty"),
        (f"{name}/b/settings.json", "no text field"),
    ]


def test_what_only_looks_like_an_archive(raws):
    assert [raw.kind for raw in raws("a.txt", b"." * 256 + b"mustard")] == ["text"]
    with pytest.raises(NotText, match="binary"):
        list(raws("a.jar", zipped({"notes.txt": b"words"})))
    with pytest.raises(NotText, match=r"a\.zip holds no text.*a\.png is a binary"):
        list(raws("a.zip", zipped({"a.png": bytes(99)})))


@pytest.mark.parametrize("name", ["x.tar", "x.tgz", "x.zip"])
def test_an_archive_cut_anywhere(raws, name):
    members = {"a.txt": b"words " * 200, "b.png": random.Random(0).randbytes(900), "c.txt": b"more"}
    content = {"x.tar": tar(members)[: 9 * 512 + 1], "x.tgz": tar(members, "w:gz"), "x.zip": zipped(members)}[name]
    for cut in {*range(2, len(content), 61), *range(512, len(content), 512), len(content) - 1}:
        with pytest.raises(StokerError, match=f"{name}.* is damaged or cut off"):
            list(raws(name, content[:cut]))


def test_damage_inside_an_archive(raws):
    with pytest.raises(StokerError, match=r"x\.zip/a\.txt is damaged"):
        list(raws("x.zip", zipped({"a.txt": b"words"}, zipfile.ZIP_STORED).replace(b"words", b"wards")))
    with pytest.raises(StokerError, match=r"x\.tar is damaged.*a\.txt"):
        list(raws("x.tar", tar({"a.txt": b"a", "b.txt": b"b"}).replace(b"b.txt", b"c.txt")))
    with pytest.raises(StokerError, match=r"x\.tar/a\.jsonl, line 2, is not valid JSON"):
        list(raws("x.tar", tar({"a.jsonl": b'"a"\n{'})))
    with pytest.raises(StokerError, match=r"x\.tar/a\.txt\.gz is damaged or cut off after line 2"):
        list(raws("x.tar", tar({"a.txt.gz": gzip.compress(b"a\nb\n")[:-4]})))


def test_expansion_is_limited(raws, monkeypatch):
    text = b"All work and no play.\n" * 50_000
    assert sum(len(raw.payload) for raw in raws("a.bz2", bz2.compress(text[:22_000]) * 500)) == 11_000_000
    monkeypatch.setattr("stoker.corpus.unpacking.FREE_EXPANSION", 2**20)
    with pytest.raises(StokerError, match=r"a\.zip expands past the limit"):
        next(raws("a.zip", zipped({"a.txt": b"a" * 2**23})))
    with pytest.raises(StokerError, match=r"a\.gz expands past the limit"):
        list(raws("a.gz", gzip.compress(gzip.compress(text) * 10_000, 1)))
    with pytest.raises(StokerError, match=r"a\.tar expands past the limit"):
        list(raws("a.tar", tar({f"{n}.gz": gzip.compress(b"a" * 2**20) for n in range(9)})))


def test_nesting_is_limited(raws, monkeypatch):
    content = zipped({"a.txt": b"deep"})
    for _ in range(4):
        content = zipped({"a.zip": content})
    assert [raw.payload for raw in raws("a.zip", content)] == ["deep"]
    with pytest.raises(StokerError, match="more than 5 layers"):
        list(raws("a.zip.gz", gzip.compress(content)))
    monkeypatch.setattr("stoker.corpus.unpacking.MAX_HELD", 100)
    with pytest.raises(StokerError, match=r"a\.zip/a\.zip is over the limit"):
        list(raws("a.zip", content))


@pytest.mark.parametrize("layout", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_in_a_tar(raws, layout):
    def archive(name):
        return tarfile.TarInfo("a.txt").tobuf(layout) + tarfile.TarInfo(name).tobuf(layout) + bytes(1024)

    with pytest.raises(NotText, match=r"holds no text"):
        list(raws("x.tar", archive("n" * 300)))
    with pytest.raises(StokerError, match="a header is over 1 MiB"):
        list(raws("x.tar", archive("n" * 2**21)))


def test_a_tar_that_is_larger_than_what_is_held(raws, monkeypatch):
    monkeypatch.setattr("stoker.corpus.unpacking.LOOK_AHEAD", 3000)
    texts = {f"{number}.txt": f"text {number} " * 64 * number for number in range(1, 9)}
    content = tar({name: text.encode() for name, text in texts.items()})
    assert [raw.payload for raw in raws("x.tar", content)] == list(texts.values())
    with pytest.raises(StokerError, match=r"x\.tar.* is damaged or cut off"):
        list(raws("x.tar", content[:15_000]))
