"""Fetch a model from the Hugging Face hub, in an order that refuses it before its weights download."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

from stoker.checkpoint.hf_records import CONFIG, GENERATION, read_json
from stoker.checkpoint.hf_tokenizer import OLDER_FILES, USUAL_FILES, require_vocabulary, vocabulary_files
from stoker.checkpoint.tokenizer_file import TOKENIZER
from stoker.corpus.download import RETRY
from stoker.errors import StokerError
from stoker.interop.families import from_config
from stoker.interop.peft_config import ADAPTER_CONFIG, read_config
from stoker.interop.peft_reading import ADAPTER_WEIGHTS, ORIGIN
from stoker.interop.shards import INDEX, Shards, shard_names
from stoker.messages import log

# The hub gives no new names without an owner, so these are all that a family Stoker loads will ever have.
_BARE_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
_BARE_NAMES["distilgpt2"] = "distilbert/distilgpt2"
_DOWNLOADS_AT_ONCE = 8


def repository(name: str) -> str | None:
    """The hub's repository, if `name` can be one. Any other word is a mistyped folder, and needs no network."""
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not Path(name).parent.exists():
        return name
    return _BARE_NAMES.get(name)


def download(name: str, revision: str | None = None) -> Path:
    """The model's folder in the Hugging Face cache, fetched if need be."""
    from huggingface_hub.errors import EntryNotFoundError

    def whole() -> Path:
        folder = _download_file(name, CONFIG, revision).parent
        from_config(read_json(folder / CONFIG), name)
        usable = vocabulary_files(folder) and all((folder / file).is_file() for file in shard_names(folder))
        if usable and not _answers(name, CONFIG, revision):
            return folder
        _fetch(name, folder, [GENERATION, INDEX, *USUAL_FILES])
        if not (folder / TOKENIZER).is_file():
            _fetch(name, folder, OLDER_FILES)
        require_vocabulary(folder, name)
        _fetch(name, folder, shard_names(folder))
        Shards(folder, name)  # which raises if one is absent
        return folder

    def adapter(otherwise: Exception) -> Path:
        try:
            folder = _download_file(name, ADAPTER_CONFIG, revision).parent
        except EntryNotFoundError:
            raise otherwise from otherwise.__cause__
        read_config(folder, name)
        if not (folder / ADAPTER_WEIGHTS).is_file() or _answers(name, ADAPTER_CONFIG, revision):
            _fetch(name, folder, [ORIGIN, GENERATION, *USUAL_FILES, *OLDER_FILES])
            _fetch(name, folder, [ADAPTER_WEIGHTS])
        return folder

    try:
        try:
            return whole()
        except (EntryNotFoundError, StokerError) as error:  # trainers often leave the base's config beside an adapter
            return adapter(error)
    except StokerError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between releases
        raise StokerError(_refusal(name, error)) from None


def _download_file(name: str, file: str, revision: str | None) -> Path:
    """The hub's client asks again when a server fails on a file's description, but not when it fails on its bytes."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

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


def _answers(name: str, file: str, revision: str | None) -> bool:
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
