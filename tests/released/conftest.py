import io
import json
import lzma
import tarfile

import pytest

from forking import forked_ranks
from released import cases


@pytest.fixture(scope="session")
def archive_bytes():
    return lzma.decompress(cases.ARCHIVE.read_bytes())


@pytest.fixture
def stored(archive_bytes, tmp_path, monkeypatch):
    """Works in a fresh copy of the archive, links and all, and gives what version 0.1.0 made of it."""
    with tarfile.open(fileobj=io.BytesIO(archive_bytes)) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with forked_ranks():
        yield json.loads((tmp_path / "expected.json").read_text())
