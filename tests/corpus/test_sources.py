import base64
import gzip
import os
import pickle
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from stoker import StokerError
from stoker.corpus import Workers
from stoker.corpus.readers import extract, scan
from stoker.corpus.sources import as_paths, check_outside, find_files, fingerprint, shown
from stoker.data import DataSettings, RawText, write_dataset

DOCUMENTS = [("a b.txt", "one"), ("sub/b.jsonl.gz:1", "two"), ("sub/c.zip/c.txt", "three"), ("t.parquet:1", "four")]


def read(source):
    files = pickle.loads(pickle.dumps(find_files(as_paths(source))))
    return [document[:2] for file in files for raw in scan(file) for document in extract(raw)]


@pytest.fixture
def folder(tmp_path):
    texts = tmp_path / "texts"
    (texts / "sub").mkdir(parents=True)
    (texts / "a b.txt").write_text("one")
    (texts / ".hidden").write_text("no")
    (texts / "sub/b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "two"}'))
    with zipfile.ZipFile(texts / "sub/c.zip", "w") as archive:
        archive.writestr("c.txt", "three")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["four"]}), texts / "t.parquet")
    return texts


@pytest.fixture
def memory(folder):
    system = fsspec.filesystem("memory")
    system.put(str(folder), "/texts", recursive=True)
    yield "memory://texts"
    system.rm("/texts", recursive=True)


@pytest.fixture
def server(folder, monkeypatch):
    """It sends no ranges, and wants a password."""
    downloads = []

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(b"me:secret").decode():
                return self.send_error(401)
            return super().send_head()

        def copyfile(self, source, out):
            downloads.append(self.path)
            out.write(source.read(9 if "dropped" in self.path else -1))

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr("urllib3.util.retry.time.sleep", lambda seconds: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{http.server_port}/texts", downloads
        http.shutdown()


def test_a_folder_reads_the_same_from_anywhere(folder, memory, server):
    for source in (str(folder), folder.as_uri(), memory, server[0]):
        assert read(source) == read(f"{source}/") == DOCUMENTS
        assert read(f"{source}/*.parquet") == read(f"{source}/t.parquet") == DOCUMENTS[3:]
        assert read(f"{source}/**/*.gz") == DOCUMENTS[1:2]
        for absent in ("absent.txt", "*.absent"):
            with pytest.raises(StokerError, match="does not exist"):
                read(f"{source}/{absent}")


def test_a_chained_url(folder):
    assert read(f"zip://*.txt::{(folder / 'sub/c.zip').as_uri()}") == [("c.txt", "three")]


def test_files_outlive_the_working_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (file,) = find_files(as_paths("*.txt"))
    monkeypatch.chdir(folder.parent)
    assert (file.name, file.size, file.named, next(scan(file)).payload) == ("a b.txt", 3, False, "one")


def test_a_name_that_is_not_utf8(tmp_path):
    try:
        (tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text("one")
    except (OSError, UnicodeError):
        pytest.skip("needs a file system that takes any bytes as a name")
    assert read(tmp_path) == [("caf\\xe9.txt", "one")]


def test_out_is_never_inside_a_file_url(folder, memory):
    check_outside(folder / "run", [memory])
    with pytest.raises(StokerError, match="inside the source"):
        check_outside(folder / "run", [folder.as_uri()])


def test_fingerprints(folder, memory, server):
    url, downloads = f"{server[0]}/a%20b.txt", server[1]
    assert fingerprint(find_files([memory])) == fingerprint(find_files([folder]))
    before = fingerprint(find_files([url]))
    assert fingerprint(find_files([url])) == before
    os.utime(folder / "a b.txt", (1e9, 1e9))
    assert fingerprint(find_files([url])) != before
    assert not downloads


def test_a_page_is_not_crawled(folder, server):
    (folder / "index.html").write_text('<html><body><p>A post.</p><a href="t.parquet"></a></body></html>')
    assert read(f"{server[0]}/") == [("texts", "A post.")]


def test_credentials_are_never_shown(folder, server):
    url = server[0]
    (folder / "bad.jsonl").write_text("{")
    (folder / "dropped.txt").write_text("a line\n" * 99)
    assert read(f"{url}/a%20b.txt?token=secret") == DOCUMENTS[:1]
    assert "secret" not in repr(find_files([url]))
    for source, message in [
        (f"{url}/bad.jsonl?token=secret", "bad.jsonl, line 1"),
        (f"{url}/dropped.txt?token=secret", "cut off"),
        (f"{url}/absent?token=secret", "does not exist"),
        (url.replace("secret", "secret2") + "?token=secret", "401"),
    ]:
        with pytest.raises(StokerError, match=message) as caught:
            read(source)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("s3://key:se/cret@bucket/a?.txt", "s3://bucket/a?.txt"),
        ("https://me:p@ss@host:8000/a@b?sig=1", "https://host:8000/a@b"),
        ("https://host:8000/a@b", "https://host:8000/a@b"),
        ("zip://a::ftp://me:pass@host/a.zip", "zip://a::ftp://host/a.zip"),
        ("hf://gpt2@main/a.txt", "hf://gpt2@main/a.txt"),
    ],
)
def test_shown(url, public):
    assert shown(url) == public


def test_missing_drivers():
    with pytest.raises(StokerError, match="there is no protocol nonsense://"):
        read("nonsense://a")
    if not find_spec("s3fs"):
        with pytest.raises(StokerError, match="pip install s3fs"):
            read("s3://bucket/a.txt")


def test_the_hub(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai-community/gpt2", "merges.txt", local_dir=tmp_path)
    except Exception as error:
        pytest.skip(f"needs the model hub ({type(error).__name__})")
    expected = [("merges.txt", (tmp_path / "merges.txt").read_text(encoding="utf-8"))]
    assert read("hf://openai-community/gpt2/merges.txt") == read("hf://openai-community/gpt2/m*.txt") == expected
    assert find_files(["hf://openai-community/gpt2/merges.txt"])[0].version


def append(path):
    with path.open("a") as file:
        file.write('"more"\n')


def swap(path):
    """For another file of the same size and time of modification."""
    other, status = path.with_name("other"), path.stat()
    other.write_bytes(path.read_bytes().upper())
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    while other.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        other.chmod(0o644)
    other.replace(path)


@pytest.mark.parametrize("edit", [append, swap, lambda path: os.truncate(path, 2**21 + 3)])
@pytest.mark.parametrize("started", [False, True])
def test_a_file_that_changes_while_it_is_read(tmp_path, edit, started):
    path = tmp_path / "a.jsonl"
    path.write_text(f'"{"word " * 200}"\n' * 5000)
    raws = scan(find_files([path])[0])
    if started:
        next(raws)
    edit(path)
    with pytest.raises(StokerError, match=r"a\.jsonl changed while"):
        list(raws)


def test_a_file_that_changes_in_a_store(memory):
    files = find_files([f"{memory}/a b.txt"])
    fingerprint(files)
    fsspec.filesystem("memory").pipe("/texts/a b.txt", b"two")
    with pytest.raises(StokerError, match=r"a b\.txt changed while"):
        list(scan(files[0]))


def test_a_change_after_the_fingerprint_leaves_nothing(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('"Some words."\n"Some others."\n')
    text = RawText(path, tmp_path / "out")
    append(path)
    with pytest.raises(StokerError, match=r"a\.jsonl changed while"):
        write_dataset(text, DataSettings(tokenizer="char"), tmp_path / "out", Workers(1))
    assert list(tmp_path.iterdir()) == [path]
