"""Which files of a project stay out, as far as names and ignore files tell. `project.py` judges by content.

Leaving out a user's text would be worse than learning a library's code. So a name that texts could have as well, such
as `build` or `vendor`, counts only together with what the folder holds.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

IGNORED, VENDORED, GENERATED, SECRET = "ignored", "vendored", "generated", "secret"
IGNORE_FILES = (".gitignore", ".ignore")  # the later one wins
MAX_IGNORE_FILE = 2**20  # bytes

Entries = Mapping[str, bool]  # the names in a folder, and whether each is a folder

_INSTALLED = {"node_modules", "bower_components", "jspm_packages", "site-packages", "dist-packages", "__pypackages__"}
_MAYBE_VENDORED = re.compile(r"_?vendor(ed|s)?|(third|3rd)[-_]?party|pods|carthage", re.IGNORECASE)
_MAYBE_BUILT = re.compile(
    r"_?build|_site|dist|target|out|obj|coverage|htmlcov|(cmake-)?build[-_](debug|release)", re.IGNORECASE
)
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_OUTPUT_MARKS = {"CACHEDIR.TAG", "CMakeCache.txt", ".ninja_log", ".buildinfo", ".doctrees", "doctrees"}
_PROJECT_MARKS = re.compile(
    r"\.git|\.gitignore|src|package\.json|pyproject\.toml|setup\.(py|cfg)|conf\.py|Cargo\.toml|go\.mod|pom\.xml"
    r"|build\.(gradle(\.kts)?|sbt)|CMakeLists\.txt|meson\.build|Makefile|Gemfile|composer\.json|_config\.yml|.*\.csproj"
)
CODE = re.compile(
    r".*\.([cm]?js|[jt]sx|ts|s?css|map|py[cdi]?|go|rs|rb|php|java|class|jar|kt|swift|cs|lua|sh|c|cc|cpp|h|hpp|m"
    r"|o|a|d|so|dll|exe|lib|rlib|wasm|whl)",
    re.IGNORECASE,
)
# What a build reads and does not write. Projects do have packages called build, target or coverage.
_HANDWRITTEN = re.compile(r".*(?<!\.d)\.(c|cc|cpp|go|rs|java|kt|swift|cs|tsx?|scss)", re.IGNORECASE)
_PAGE = re.compile(r".*\.html?", re.IGNORECASE)
_TEXT = re.compile(
    r"(?!readme|licen[cs]e|copying|notice|change|authors|modules\.txt|robots\.txt)"
    r".*\.(txt|md|rst|tex|org|adoc|eml|srt|vtt|pdf|docx|epub|rtf|ipynb|jsonl|csv|tsv|xlsx|parquet|arrow)(\.\w+)?",
    re.IGNORECASE,
)
_GENERATED_FILE = re.compile(
    r"(package-lock|npm-shrinkwrap|packages\.lock)\.json|(pnpm-lock|conda-lock)\.ya?ml|go(\.work)?\.sum|bun\.lockb"
    r"|(yarn|bun|deno|cargo|poetry|uv|pdm|pixi|pipfile|gemfile|podfile|composer|flake|mix|pubspec|renv|dvc)\.lock"
    r"|pylock(\.\w+)?\.toml|package\.resolved|gradle\.lockfile"
    r"|.*[.-]min\.([cm]?js|css)|.*\.(bundle|chunk)\.(js|css)|.*\.([cm]?js|css|ts)\.map|.*\.(svgz?|tsbuildinfo)",
    re.IGNORECASE,
)
_SECRET_FILE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?(\.pub)?|[._]netrc|\.?(pgpass|htpasswd|pypirc|git-credentials)|\.env(\..*)?"
    r"|.*\.(pem|p12|pfx|jks|keystore|ppk|kdbx|tfstate(\.backup)?)",
    re.IGNORECASE,
)
_SAMPLED_NAMES = 200


def is_installed(path: str) -> bool:
    """Whether it lies in a package manager's folder, which needs no other evidence."""
    return not _INSTALLED.isdisjoint(path.split("/")[:-1])


class Project:
    """The rules below one source. Paths are relative to it, and a folder's ends in a slash.

    `named` are the parts of a glob. What the user has spelt out is read. Ignore files above the source do not count:
    a repository's usually lists its data.
    """

    def __init__(
        self, entries: Callable[[str], Entries], read: Callable[[str], bytes], named: Collection[str] = ()
    ) -> None:
        self._entries, self._read, self._named = entries, read, named
        self._wants_generated = any(_GENERATED_FILE.fullmatch(part) for part in named)  # such as *.svg
        self._obeys_ignore_files = True
        self._patterns = cache(self._patterns_in)
        self._folder = cache(self._judge_folder)

    def left_out(self, path: str) -> tuple[str, str]:
        """The outermost folder that stays out, or else the path itself; and the reason, which is empty if none does."""
        if path.endswith("/"):
            return self._folder(path)
        parent, name = _split(path)
        if (outer := self._folder(parent))[1]:
            return outer
        if name in self._named:
            return path, ""
        if _SECRET_FILE.fullmatch(name):
            return path, SECRET
        if _GENERATED_FILE.fullmatch(name) and not self._wants_generated:
            return path, GENERATED
        return path, IGNORED if self._is_ignored(path) else ""

    def spare_if_all_ignored(self, paths: Iterable[str]) -> bool:
        """Ignore files that leave nothing of a source only keep it out of version control. Returns whether so."""
        any_ignored = False
        for path in paths:
            if not (reason := self.left_out(path)[1]):
                return False
            any_ignored |= reason == IGNORED
        if any_ignored:
            self._obeys_ignore_files = False
            self._folder.cache_clear()
        return any_ignored

    def _judge_folder(self, folder: str) -> tuple[str, str]:
        if not folder:
            return folder, ""
        parent, name = _split(folder)
        if (outer := self._folder(parent))[1]:
            return outer
        if name in self._named:
            return folder, ""
        if name in _INSTALLED:
            return folder, VENDORED
        if self._is_ignored(folder):
            return folder, IGNORED
        inside = self._entries(folder).keys()
        if inside & _ENVIRONMENT_MARKS or (_MAYBE_VENDORED.fullmatch(name) and self._holds_code(folder, built=False)):
            return folder, VENDORED
        if inside & _OUTPUT_MARKS or name.endswith((".egg-info", ".dist-info")):
            return folder, GENERATED
        in_project = _MAYBE_BUILT.fullmatch(name) and any(map(_PROJECT_MARKS.fullmatch, self._entries(parent)))
        is_built = in_project and "__init__.py" not in inside and self._holds_code(folder, built=True)
        return folder, GENERATED if is_built else ""

    def _holds_code(self, folder: str, built: bool) -> bool:
        """Whether there is more code than text among the first names in it. If `built`, only what builds write is."""
        pending, balance, left = deque([folder]), 0, _SAMPLED_NAMES
        while pending and left:
            current = pending.popleft()
            for name, is_folder in islice(sorted(self._entries(current).items()), left):
                left -= 1
                if is_folder:
                    pending.append(f"{current}{name}/")
                elif built and _HANDWRITTEN.fullmatch(name):
                    balance -= 1
                elif CODE.fullmatch(name) or (built and _PAGE.fullmatch(name)):
                    balance += 1
                elif _TEXT.fullmatch(name) or _PAGE.fullmatch(name):
                    balance -= 1
        return balance > 0 or (balance == 0 and len(pending) > _SAMPLED_NAMES // 4)  # so many folders are packages

    def _is_ignored(self, path: str) -> bool:
        """As in git, the nearest ignore file that mentions the path decides."""
        parent, name = _split(path)
        folder = path
        while folder and self._obeys_ignore_files:
            folder = _split(folder)[0]
            patterns = self._patterns(folder)
            if patterns and (ignored := patterns.check_file(path.removeprefix(folder)).include) is not None:
                return bool(ignored) and f"{name}.dvc" not in self._entries(parent)  # DVC has git ignore its data
        return False

    def _patterns_in(self, folder: str) -> Any:
        names = [name for name in IGNORE_FILES if self._entries(folder).get(name) is False]
        if not names:
            return None
        from pathspec import GitIgnoreSpec

        is_source = not folder or _split(folder)[1] in self._named
        patterns: list[Any] = []
        for name in names:
            for line in self._read(folder + name).decode("utf-8-sig", "replace").splitlines():
                if is_source and line.strip() in ("*", "/*", "**"):  # this folder is ignored, and the user named it
                    return None
                with suppress(ValueError, re.error):  # git passes over a malformed pattern too
                    # pathspec takes `a/**` to match the folder itself, which would hide what `!a/b` brings back.
                    patterns += GitIgnoreSpec.from_lines([re.sub(r"/\*\*$", "/**/*", line)]).patterns
        return GitIgnoreSpec(patterns)


class Listing(Project):
    """A project that is known by the paths of its files: an archive, or a folder on a server."""

    def __init__(self, read: Callable[[str], bytes], named: Collection[str] = ()) -> None:
        self._folders: dict[str, dict[str, bool]] = {}
        super().__init__(lambda folder: self._folders.get(folder, {}), read, named)

    def add(self, path: str) -> None:
        if path.endswith(IGNORE_FILES):
            self._patterns.cache_clear()
        while path:
            parent, name = _split(path)
            known = parent in self._folders
            self._folders.setdefault(parent, {})[name] = path.endswith("/")
            path = "" if known else parent


def _split(path: str) -> tuple[str, str]:
    """The folder that holds it, and its own name."""
    parent, slash, name = path.removesuffix("/").rpartition("/")
    return parent + slash, name
