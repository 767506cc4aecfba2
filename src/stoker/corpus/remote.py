"""Files behind fsspec URLs: listing and opening them, and keeping credentials out of what is shown."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

from stoker.errors import StokerError

URL = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+]+://", re.IGNORECASE)

_WEB = re.compile(r"https?://", re.IGNORECASE)
# A secret key may hold a slash, but a port is no password, and in hf:// an @ marks a revision.
_USER = re.compile(r"(?<=://)(?<!hf://)([^/\s]*|[^/:\s]*:(?!\d+/)(?:(?!://)[^@\s])*)@")
_QUERY = re.compile(r"(https?://[^?\s]*|://[^?\s]*(?=\?[^/\s]*=))\?[^\s'\"]*", re.IGNORECASE)
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "abfs": "adlfs", "az": "adlfs"}
_DRIVERS |= {"sftp": "paramiko", "ssh": "paramiko", "smb": "smbprotocol", "oci": "ocifs", "oss": "ossfs"}
_VERSION_KEYS = ("etag", "blob_id", "md5hash", "content-md5", "sha", "last-modified", "lastmodified", "mtime", "modify")
_INDEX_PAGE = re.compile(rb"<(title|h1)>\s*(Index of|Directory listing)", re.IGNORECASE)
_DEEPEST_INDEX = 20  # a server's links may form a loop


class RemoteFile(NamedTuple):
    url: str
    name: str
    named: bool
    size: int
    version: str  # changes with the content; empty if the file system tells nothing of the kind


def without_user(text: str) -> str:
    return _USER.sub("", text)


def without_secrets(text: str) -> str:
    """The text with no user, password or query in its URLs. A signed URL keeps its token in the query."""
    return _QUERY.sub(r"\1", without_user(text))


def is_web(url: str) -> bool:
    return bool(_WEB.match(url))


def list_files(url: str) -> list[RemoteFile]:
    with _reaching(url):
        system, key = _file_system(url)
        system.invalidate_cache()
        return sorted(_list_web(system, url) if is_web(url) else _list_store(system, key, url))


@contextmanager
def opened(url: str, seekable: bool = False) -> Iterator[IO[bytes]]:
    """From a server that sends no ranges, a seekable file is a temporary copy."""
    with ExitStack() as stack:
        with _reaching(url):
            system, key = _file_system(url)  # which must outlive the file
            one_request = {"block_size": 0} if is_web(url) and not seekable else {}
            file = stack.enter_context(system.open(key, "rb", **one_request))
            if seekable and not _can_seek(file):
                file = stack.enter_context(tempfile.TemporaryFile())
                with opened(url) as download:
                    shutil.copyfileobj(download, file)
        yield file


def _can_seek(file: IO[bytes]) -> bool:
    try:
        file.seek(-1, os.SEEK_END)
        file.read(1)
    except ValueError:
        return False
    return True


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # each driver has exceptions of its own
        cause = error.__cause__ if is_web(url) and error.__cause__ else error
        if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
            raise StokerError(f"The source {without_secrets(url)} does not exist. Check the URL.") from None
        problem = without_secrets(str(cause)) or type(cause).__name__
        remedy = "Check the URL, your connection and your credentials."
        raise StokerError(f"Cannot read {without_secrets(url)} ({problem}). {remedy}") from None


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    protocols = [match[1].lower() for match in re.finditer(r"(?:^|(?<=::))(\w[\w+]*)(?=://|::)", url)]
    for protocol in protocols[:1] if is_web(url) else protocols:
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            remedy = f"Run: pip install {_DRIVERS[protocol]}" if protocol in _DRIVERS else str(error)
            raise StokerError(f"{without_secrets(url)} needs a driver for {protocol}://. {remedy}") from None
        except ValueError:
            raise StokerError(f"{without_secrets(url)}: there is no protocol {protocol}://. Check the URL.") from None
    if not is_web(url):
        return fsspec.core.url_to_fs(url)
    import aiohttp

    patience = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=120)  # its default ends any long download
    return fsspec.filesystem("http", client_kwargs={"timeout": patience, "trust_env": True}), url


def _list_store(system: Any, key: str, url: str) -> Iterator[RemoteFile]:
    path, link, rest = url.partition("::") if url.index("://") < url.find("::") else (url, "", "")
    wildcard = re.search(r"[*?[]", path) if re.search(r"[*?[]", key) and not system.exists(key) else None
    if wildcard:
        path = path[: path.rindex("/", 0, wildcard.start()) + 1]
        matches = system.glob(key, detail=True)
        if not matches:
            raise FileNotFoundError
    else:
        matches = {key: system.info(key)}
        if matches[key]["type"] != "directory":
            yield _described(url, key.rpartition("/")[2], True, matches[key])
            return
    root = _file_system(path + link + rest)[1].strip("/")
    for match, found in matches.items():
        files = system.find(match, detail=True) if found["type"] == "directory" else {match: found}
        for file, info in files.items():
            name = file.lstrip("/").removeprefix(root).lstrip("/")
            yield _described(f"{path.removesuffix('/')}/{name}{link}{rest}", name, False, info)


def _list_web(system: Any, url: str) -> Iterator[RemoteFile]:
    path = re.split("[?#]", url)[0]
    if "*" in path:
        root = path[: path.rindex("/", 0, path.index("*")) + 1]
        matches = [match for match in system.glob(url) if not re.search("[?#]", match)]
        if not matches:
            raise FileNotFoundError
    else:
        root, matches = path.removesuffix("/") + "/", [url]
    seen = set[str]()
    pending = list(matches)
    while pending:
        if (link := pending.pop()) in seen:
            continue
        seen.add(link)
        info = system.info(link)
        if _is_index(link, info):
            folder = re.split("[?#]", link)[0].removesuffix("/") + "/"
            if folder.count("/") - root.count("/") > _DEEPEST_INDEX:
                raise StokerError(f"{without_secrets(url)} has folders over {_DEEPEST_INDEX} deep. Name the files.")
            children = (child.replace("/./", "/") for child in system.ls(folder, detail=False))
            pending += [child for child in children if child.startswith(folder) and not re.search(r"[?#]|/\.", child)]
        elif link == url:
            yield _described(url, unquote(without_secrets(path).rstrip("/").rpartition("/")[2]), True, info)
        else:
            yield _described(link, unquote(link.removeprefix(root)), False, info)


def _is_index(url: str, info: dict[str, Any]) -> bool:
    """Only a server's own listing is a folder. Following the links of any page would be a crawl."""
    if info.get("mimetype") != "text/html" or not info.get("url", url).endswith("/"):
        return False
    with opened(url) as page:
        return bool(_INDEX_PAGE.search(page.read(2**12)))


def _described(url: str, name: str, named: bool, info: dict[str, Any]) -> RemoteFile:
    facts = {key.lower(): value for key, value in info.items()}
    version = " ".join(str(facts[key]) for key in _VERSION_KEYS if facts.get(key))
    return RemoteFile(url, name, named, info.get("size") or 0, version)
