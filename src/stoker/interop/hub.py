"""Fetch a model from the Hugging Face hub, in an order that refuses it before its weights download."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from stoker.errors import StokerError
from stoker.interop import peft
from stoker.interop.families import all_families
from stoker.interop.huggingface import spec_in
from stoker.interop.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ORIGIN
from stoker.interop.shards import INDEX, Shards, shard_names
from stoker.messages import log
from stoker.tokenizer.huggingface import (
    CONFIG,
    GENERATION,
    OLDER_FILES,
    TOKENIZER,
    USUAL_FILES,
    read_json,
    require_vocabulary,
    vocabulary_files,
)

_DOWNLOADS_AT_ONCE = 8


def repository(name: str) -> str | None:
    """The hub's repository, if `name` can be one. Any other word is a mistyped folder, and needs no network."""
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not Path(name).parent.exists():
        return name
    return next((family.hub_names[name] for family in all_families() if name in family.hub_names), None)


def download(name: str, revision: str | None = None) -> Path:
    """The model's folder in the Hugging Face cache, fetched if need be."""
    from huggingface_hub.errors import EntryNotFoundError

    with _explaining_failures(name):
        try:
            return _download_model(name, revision)
        except (EntryNotFoundError, StokerError):  # trainers often leave the base's config beside an adapter
            if folder := _download_adapter(name, revision):
                return folder
            raise


def download_config(name: str) -> Path | None:
    """The model's config.json alone, or None if it has none, as an adapter need not."""
    from huggingface_hub.errors import EntryNotFoundError

    with _explaining_failures(name):
        try:
            return _download_file(name, CONFIG, None)
        except EntryNotFoundError:
            return None


@contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between releases
        raise StokerError(_refusal(name, error)) from None


def _download_model(name: str, revision: str | None) -> Path:
    folder = _download_file(name, CONFIG, revision).parent
    spec_in(read_json(folder / CONFIG), name)
    is_cached = vocabulary_files(folder) and all((folder / file).is_file() for file in shard_names(folder))
    if is_cached and not _is_reachable(name, CONFIG, revision):
        return folder
    _fetch(name, folder, [GENERATION, INDEX, *USUAL_FILES])
    if not (folder / TOKENIZER).is_file():
        _fetch(name, folder, OLDER_FILES)
    require_vocabulary(folder, name)
    _fetch(name, folder, shard_names(folder))
    Shards(folder, name)  # which raises if one is absent
    return folder


def _download_adapter(name: str, revision: str | None) -> Path | None:
    from huggingface_hub.errors import EntryNotFoundError

    try:
        folder = _download_file(name, ADAPTER_CONFIG, revision).parent
    except EntryNotFoundError:
        return None
    peft.read_config(folder, name)
    if not (folder / ADAPTER_WEIGHTS).is_file() or _is_reachable(name, ADAPTER_CONFIG, revision):
        _fetch(name, folder, [ORIGIN, GENERATION, *USUAL_FILES, *OLDER_FILES])
        _fetch(name, folder, [ADAPTER_WEIGHTS])
    return folder


def _download_file(name: str, file: str, revision: str | None) -> Path:
    """The hub's client asks again when a server fails on a file's description, but not when it fails on its bytes."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    from stoker.corpus.download import RETRY

    retry = RETRY
    while True:
        try:
            return Path(hf_hub_download(name, file, revision=revision))
        except HfHubHTTPError as error:
            status = getattr(error.response, "status_code", 0)
            if status < HTTPStatus.INTERNAL_SERVER_ERROR or not retry.total:
                raise
        log.info("%s: the hub answered %d for %s. Trying again.", name, status, file)
        retry = retry.increment()
        retry.sleep()


def _is_reachable(name: str, file: str, revision: str | None) -> bool:
    """Whether the hub answers for the file, which a download hides when the cache has it.

    It asks once, so it only decides whether a usable cache is taken as it is. Downloads retry by themselves.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, file, revision=revision))
    except Exception:
        return False
    return True


def _fetch(name: str, folder: Path, files: Sequence[str]) -> None:
    """Adds to a commit's folder in the cache those of `files` that the commit has.

    Each is asked for by name, because `snapshot_download` passes off a partly filled folder as whole when the hub's
    listing fails. Weights come last, so a cache that has them has the rest.
    """
    from huggingface_hub import try_to_load_from_cache

    def fetch(file: str) -> None:
        try:
            if try_to_load_from_cache(name, file, revision=folder.name) is None:  # it remembers absent files too
                _download_file(name, file, folder.name)
        except Exception as error:  # by its status, since a mirror's 404 lacks the header that gives it a type
            answers = (getattr(cause, "response", None) for cause in _causes(error))
            if not any(answer is not None and answer.status_code == HTTPStatus.NOT_FOUND for answer in answers):
                raise

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, files))


def _refusal(name: str, error: BaseException) -> str:
    from huggingface_hub.errors import (
        EntryNotFoundError,
        GatedRepoError,
        LocalEntryNotFoundError,
        RepositoryNotFoundError,
    )

    login = "run `hf auth login` or set HF_TOKEN"
    causes = list(_causes(error))
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} needs a login. Accept its terms at https://huggingface.co/{name}, and then {login}."
    if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
        return f"{name} has no {CONFIG} on the Hugging Face hub. Give a whole model, in transformers' format."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        reason = f"it has no public model of that name. For a private one, {login}."
    else:
        # The outer errors speak only of the cache, whatever went wrong.
        answered = next((cause for cause in causes if getattr(cause, "response", None) is not None), error)
        reason = (str(answered).strip() or type(answered).__name__).splitlines()[0]
    return f"{name} is not a folder here, and the Hugging Face hub did not give it: {reason}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
