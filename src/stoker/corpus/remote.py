"""Files behind fsspec URLs: listing and opening them, and keeping credentials out of what is shown."""

import html
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urljoin

from stoker.corpus.changes import Snapshot, Stamp, Verified, require_same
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
_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href=["']([^"']+)""", re.IGNORECASE)
_LARGEST_INDEX = 2**26  # bytes
_DEEPEST_INDEX = 20  # a server's links may form a loop


class RemoteFile(NamedTuple):
    url: str
    name: str
    named: bool
    size: int
    version: str  # changes with the content; empty if the file system tells nothing of the kind
    stamp: Stamp


def without_user(text: str) -> str:
    return _USER.sub("", text)


def without_secrets(text: str) -> str:
    """The text with no user, password or query in its URLs. A signed URL keeps its token in the query."""
    return _QUERY.sub(r"\1", without_user(text))


def is_web(url: str) -> bool:
    return bool(_WEB.match(url))


def list_files(url: str) -> list[RemoteFile]:
    if is_web(url):
        return list(_list_web(url))
    with _reaching(url):
        system, key = _file_system(url)
        system.invalidate_cache()
        return list(_list_store(system, key, url))


@contextmanager
def opened(url: str, listed: Snapshot, seekable: bool = False) -> Iterator[IO[bytes]]:
    """It raises if the file is not as it was `listed`. If it cannot be read in parts, a seekable one is a copy."""
    label = without_secrets(url)
    with ExitStack() as stack:
        file: IO[bytes]
        if is_web(url):
            from stoker.corpus.download import Download

            file = stack.enter_context(io.BufferedReader(Download(url, label, listed.stamp, seekable), 2**16))
        else:
            file = stack.enter_context(_opened_in_store(url, listed.stamp))
        if listed.digest:
            file = io.BufferedReader(Verified(file, listed.digest, label))
        if seekable and not file.seekable():
            copy = stack.enter_context(tempfile.TemporaryFile())
            with _reaching(url):
                shutil.copyfileobj(file, copy)
            file = copy
        yield file


@contextmanager
def _opened_in_store(url: str, stamp: Stamp) -> Iterator[IO[bytes]]:
    with _reaching(url):
        system, key = _file_system(url)  # which must outlive the file
        file = system.open(key, "rb")
    with file:
        yield file
    with _reaching(url):
        system.invalidate_cache()
        now = _described(url, "", False, system.info(key)).stamp
    require_same(stamp, now, without_secrets(url))


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # each driver has exceptions of its own
        if isinstance(error, FileNotFoundError):
            raise _missing(url) from None
        problem = without_secrets(str(error)) or type(error).__name__
        remedy = "Check the URL, your connection and your credentials."
        raise StokerError(f"Cannot read {without_secrets(url)} ({problem}). {remedy}") from None


def _missing(url: str) -> StokerError:
    return StokerError(f"The source {without_secrets(url)} does not exist. Check the URL.")


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    protocols = [match[1].lower() for match in re.finditer(r"(?:^|(?<=::))(\w[\w+]*)(?=://|::)", url)]
    for protocol in protocols:
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            remedy = f"Run: pip install {_DRIVERS[protocol]}" if protocol in _DRIVERS else str(error)
            raise StokerError(f"{without_secrets(url)} needs a driver for {protocol}://. {remedy}") from None
        except ValueError:
            raise StokerError(f"{without_secrets(url)}: there is no protocol {protocol}://. Check the URL.") from None
    # A chain such as zip://*.txt::https://... leaves HTTP to fsspec, which must not quote a signed URL again.
    verbatim = {"encoded": True, "client_kwargs": {"requote_redirect_url": False, "trust_env": True}}
    options = {protocol: verbatim for protocol in protocols if protocol in ("http", "https")}
    return fsspec.core.url_to_fs(url, **options)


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


def _list_web(url: str) -> Iterator[RemoteFile]:
    path = re.split("[?#]", url)[0]
    if "*" not in path:
        yield from _walk_web(url, path.removesuffix("/") + "/")
        return
    from fsspec.utils import glob_translate

    root = path[: path.rindex("/", 0, path.index("*")) + 1]
    pattern = unquote(path.removeprefix(root)).removesuffix("/")
    matches = re.compile(f"{glob_translate(pattern)}|{glob_translate(f'{pattern}/**')}").match
    depth = _DEEPEST_INDEX if "**" in pattern else pattern.count("/")

    def wanted(name: str) -> bool:
        return bool(matches(name)) or (name.endswith("/") and name.count("/") <= depth)

    files = [file for file in _walk_web(root, root, wanted) if not file.named and matches(file.name)]
    if not files:
        raise _missing(url)
    yield from files


def _walk_web(url: str, root: str, wanted: Callable[[str], bool] = bool) -> Iterator[RemoteFile]:
    from stoker.corpus import download

    seen, pending = {url}, [url]
    while pending:
        link = pending.pop()
        answer = download.probe(link, without_secrets(link))
        is_page = answer.headers.get_content_type() == "text/html"
        if is_page and re.split("[?#]", answer.url)[0].endswith("/") and (index := _index(link)):
            folder = re.split("[?#]", link)[0].removesuffix("/") + "/"
            if folder.count("/") - root.count("/") > _DEEPEST_INDEX:
                raise StokerError(f"{without_secrets(url)} has folders over {_DEEPEST_INDEX} deep. Name the files.")
            for child in {urljoin(folder, html.unescape(href)) for href in _LINK.findall(index)} - seen - {folder}:
                name = child.removeprefix(root)
                if child.startswith(folder) and not re.search(r"[?#]|(^|/)\.", name) and wanted(unquote(name)):
                    seen.add(child)
                    pending.append(child)
            continue
        name = link.removeprefix(root) if link != url else without_secrets(root).rstrip("/").rpartition("/")[2]
        size = 0 if answer.headers.get("Content-Encoding", "identity") != "identity" else download.size_of(answer)
        facts = {key: answer.headers.get(key) for key in ("etag", "content-md5", "last-modified")}
        file = _described(link, unquote(name), link == url, facts | {"size": size})
        yield file._replace(stamp=download.stamp_of(answer))


def _index(url: str) -> str:
    """Only a server's own listing is a folder, and any other page gives "". Following its links would be a crawl."""
    with opened(url, Snapshot()) as page:
        start = page.read(2**12)
        return (start + page.read(_LARGEST_INDEX)).decode(errors="replace") if _INDEX_PAGE.search(start) else ""


def _described(url: str, name: str, named: bool, info: dict[str, Any]) -> RemoteFile:
    facts = {key.lower(): value for key, value in info.items()}
    version = " ".join(str(facts[key]) for key in _VERSION_KEYS if facts.get(key))
    size = info.get("size") or 0
    # Only the best of them, since a listing and a single file's answer may round a time differently.
    best = next((key for key in _VERSION_KEYS if facts.get(key)), None)
    stamp = {key: facts[key] for key in (best, "size") if key and facts.get(key)}
    return RemoteFile(url, name, named, size, version, stamp)
