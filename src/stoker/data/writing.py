"""From files of text, chats and pairs to a folder of token shards."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import stoker
from stoker.checkpoint.atomic import resumable, seal, staged
from stoker.corpus import Origin, Tasks, Workers
from stoker.corpus.examples import SIDES, ExamplePart
from stoker.corpus.pipeline import Corpus, select
from stoker.corpus.readers.serial import RecordCounts
from stoker.corpus.split import probes
from stoker.corpus.spool import Part
from stoker.corpus.tasks import LARGE_BYTES
from stoker.data import card
from stoker.data.dataset import CARD, DROPPED, KEPT
from stoker.data.encoding import REFUSED, encode_examples, encode_part
from stoker.data.inputs import RawText
from stoker.data.mixture import MixtureComponent, report_epochs
from stoker.data.model_tokenizer import StoredTokenizer, for_examples, markers_of
from stoker.data.settings import USUAL_VOCAB_LIMIT, DataSettings
from stoker.data.shards import Tokens, write_stream
from stoker.data.vocabulary import make_tokenizer, model_tokenizer
from stoker.data.warm_up import WARM_UPS
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.startup import rare_collection
from stoker.tokenizer import Tokenizer

_SMALL_BYTES = 2**20  # less takes no longer than starting workers would
_WORK_FORMAT = 2  # of the files in the work folder; a job that left another kind starts again


class _Encoded(NamedTuple):
    """The documents or the examples of one part, as tokens on disk."""

    part: Part
    is_text: bool
    result: dict[str, Any]

    def file(self, kind: str) -> Path:
        return self.part.file(kind if self.is_text else f"example-{kind}")


def write_dataset(
    text: RawText,
    settings: DataSettings,
    out: Path,
    workers: Workers,
    vocab_limit: int = USUAL_VOCAB_LIMIT,
    base: Tokenizer | None = None,
    trained: Tokenizer | None = None,
) -> None:
    """`vocab_limit` caps the vocabulary that is chosen when the settings name no size.

    `base` is the tokenizer of a model to continue. It keeps its ids, and may gain tokens or a chat template.
    `trained` is the tokenizer that an earlier preparation of this text made. It is used as it is.
    """
    origins, model = text.inputs.origins, model_tokenizer(settings, base)
    reading = settings.reading(for_model=model is not None)
    if reading.text_fields and settings.format in ("chat", "completion"):
        raise StokerError(f"--text-field is for text, and data.format is {settings.format}. Leave one of them out.")
    job: list[Any] = [stoker.__version__, _WORK_FORMAT, text.fingerprint, settings.model_dump(), vocab_limit]
    job += [[origin.name, [file.name for file in origin.files]] for origin in origins]
    if model:
        job.append([model.definition, model.begin_id, model.chat_template, sorted(model.stop_ids), base is None])
    if trained:
        job.append(trained.definition)
    if settings.clean == "web":
        from stoker.corpus.web import check_languages

        check_languages(settings.languages)
    if workers == Workers() and text.stored_bytes < _SMALL_BYTES:
        workers = Workers(1)
    warm_ups = () if settings.tokenizer == "char" else WARM_UPS
    is_large = sum(file.size for origin in origins for file in origin.files) >= LARGE_BYTES
    with (
        rare_collection(),
        staged(out) as scratch,
        resumable(out, json.dumps(job)) as work,
        Tasks(work, workers, warm_ups, is_large) as tasks,
    ):
        templated = model.with_chat_template(settings.chat_template) if model and settings.chat_template else model
        found = select(text.inputs, settings, reading, markers_of(templated, work), tasks)
        # For text alone, a new model takes only the vocabulary of --tokenizer MODEL.
        with_stored_base = model if found.examples or settings.new_tokens else base
        tokenizer = trained or _tokenizer(found, origins, settings, vocab_limit, with_stored_base, tasks)
        manifest = _write(found, origins, settings, tokenizer, tasks, scratch)
        seal(scratch, "stoker-data", {"sources": text.fingerprint, "settings": settings.model_dump(), **manifest})


def _tokenizer(
    found: Corpus,
    origins: Sequence[Origin],
    settings: DataSettings,
    vocab_limit: int,
    base: Tokenizer | None,
    tasks: Tasks,
) -> Tokenizer:
    if not found.examples:
        if settings.chat_template:
            raise StokerError("--chat-template is for training on chats, and the sources are text. Leave it out.")
        if settings.format in ("chat", "completion"):
            raise StokerError(f"data.format is {settings.format}, and the sources hold no chat and no pair.")
        if not (found.text and len(found.text.train())):
            raise StokerError("The text is too short to split into training and validation text. Add text.")

    def train() -> list[Any]:
        made = make_tokenizer(found, origins, settings, vocab_limit, base)
        return [made.definition, made.begin_id, made.end_id]

    made = tasks.once("tokenizer", train)
    if base is None:
        tokenizer = Tokenizer(*made)
    else:
        tokenizer = base if made[0] == base.definition else base.changed(definition=made[0])
    features = {feature for part in found.examples for feature in part.features}
    return for_examples(tokenizer, features, settings.chat_template) if found.examples else tokenizer


def _write(
    found: Corpus, origins: Sequence[Origin], settings: DataSettings, tokenizer: Tokenizer, tasks: Tasks, out: Path
) -> dict[str, Any]:
    stored = StoredTokenizer.write(out, tokenizer)
    manifest: dict[str, Any] = {"tokenizer": json.loads(stored.entry)}
    passages = probes(found.text.spool, found.text.val) if found.text else []
    encoded = _encode_examples(found.examples, origins, stored, tasks)
    text_card: card.Card = {}
    if found.text:
        with_ends = bool(found.examples)
        jobs = [(each, origins[each.part.source].name, stored, passages, with_ends) for each in found.text.by_part()]
        finish = tasks.submit("encoding", encode_part, jobs)
        text_card = card.of_text(found.text, tokenizer)  # while the workers encode
        encoded += [_Encoded(part, True, result) for part, result in zip(found.text.spool.parts, finish(), strict=True)]
    encoded.sort(key=lambda each: each.part.source)  # the stream has each source's examples, then its documents
    for side in SIDES:
        manifest[side] = _write_side(out, side, encoded, tokenizer.vocab_size)
    if not manifest["train"]["tokens"]:
        raise StokerError("All of the training text repeats the validation text, so --repeats leaves none.")
    for name, kind in ((KEPT, "kept"), (DROPPED, "dropped")):
        with (out / name).open("wb") as whole:
            for each in encoded:
                with each.file(kind).open("rb") as frame:
                    shutil.copyfileobj(frame, whole)

    lengths = np.diff(np.fromfile(out / manifest["train"]["starts"], "<i8"), append=manifest["train"]["tokens"])
    summary = card.gather(origins, [(each.part.source, each.result) for each in encoded], lengths) | text_card
    (out / CARD).write_text(card.as_markdown(summary, settings.model_dump()), encoding="utf-8", newline="\n")
    sources = [each for each in summary["sources"] if each["train_tokens"]]
    mixture = [MixtureComponent(each["name"], each["train_tokens"], each["share"]) for each in sources]
    if not any(origin.weight for origin in origins):
        mixture = []
    report_epochs(mixture, manifest["train"]["tokens"], "in one pass")
    repeated = {probe for each in encoded for probe in each.result.get("probes", ())}
    _report(summary, encoded, len(repeated) / max(1, len(passages)))
    if found.examples:
        manifest["chats"] = any("chats" in part.features for part in found.examples)
    read = sum(each["documents_read"] for each in summary["sources"])
    counts = {"documents_read": read, "dropped": summary["dropped"]}
    return manifest | counts | {"mixture": list(map(asdict, mixture)), "card": summary}


def _encode_examples(
    parts: Sequence[ExamplePart], origins: Sequence[Origin], stored: StoredTokenizer, tasks: Tasks
) -> list[_Encoded]:
    jobs = [(each, origins[each.part.source].name, stored) for each in parts]
    results = tasks.map("encoding examples", encode_examples, jobs)
    refused = [each["examples"][REFUSED][0]["problem"] for each in results if REFUSED in each["examples"]]
    if refused:
        bad = sum(each["dropped"].get(REFUSED, 0) for each in results)
        good = sum(each["counts"].get("documents_kept", 0) for each in results)
        RecordCounts(good, bad, refused[0]).refuse_mostly_bad()
    return [_Encoded(each.part, False, result) for each, result in zip(parts, results, strict=True)]


def _write_side(out: Path, side: str, encoded: Sequence[_Encoded], vocab_size: int) -> dict[str, Any]:
    size = {"bytes": sum(each.result["counts"].get(f"{side}_bytes", 0) for each in encoded)}
    if all(each.is_text for each in encoded):
        return write_stream(out, side, _tokens(encoded, side), vocab_size) | size
    entry: dict[str, Any] = write_stream(out, side, _tokens(encoded, side), vocab_size) | size
    entry |= {"replies": f"{side}-replies.bin"}
    edges = np.append(np.fromfile(out / entry["starts"], "<i8"), entry["tokens"])
    with (out / entry["replies"]).open("wb") as file:
        text = _write_replies(file, side, encoded, edges)
    return entry | {"text": text} if text else entry


def _tokens(encoded: Sequence[_Encoded], side: str) -> Iterator[tuple[Any, Tokens]]:
    for each in encoded:
        with np.load(each.file(side)) as stored:
            yield stored["starts"], stored["ids"]


def _write_replies(file: BinaryIO, side: str, encoded: Sequence[_Encoded], edges: Tokens) -> list[list[int]]:
    """All of a document but its first token is learnt. Returns the ranges of the stream that hold documents."""
    text: list[list[int]] = []
    start = 0
    for each in encoded:
        stop = start + each.result["counts"].get(f"{side}_tokens", 0)
        if each.is_text:
            opened = np.arange(*np.searchsorted(edges[:-1], [start, stop]))
            replies = np.stack([edges[opened] + 1, edges[opened + 1]], axis=1)
            if text and text[-1][1] == start:
                text[-1][1] = stop
            elif start < stop:
                text.append([start, stop])
        else:
            with np.load(each.file(side)) as stored:
                replies = stored["replies"] + start
        file.write(replies.astype("<i8").tobytes())
        start = stop
    return text


def _report(summary: card.Card, encoded: Sequence[_Encoded], repeated_val: float) -> None:
    of_text, of_examples = Counter[str](), Counter[str]()
    for each in encoded:
        (of_text if each.is_text else of_examples).update(each.result["dropped"])
    for reason, number in of_examples.most_common():
        first = next(each.result["examples"][reason][0] for each in encoded if reason in each.result["examples"])
        where = first.get("problem") or f"The first is {first['id']}."
        log.warning("Dropped %s: %s. %s", plural(number, "example"), reason, where)
    if of_text:
        reasons = ", ".join(f"{reason} ({number:,})" for reason, number in of_text.most_common())
        log.info("Dropped %s: %s.", plural(of_text.total(), "document"), reasons)
        if 2 * of_text.total() > sum(each["documents_read"] for each in summary["sources"]):
            log.warning("Most documents were dropped. `stoker show --dropped` lists them.")
    if not summary.get("round_trips", True):
        log.warning("This tokenizer changes some of the text: its tokens do not decode to the same characters.")
    if repeated_val >= 0.1:
        log.warning(
            "About %.0f%% of the validation text is in the training text too, so its loss will be too low. "
            "Remove the repeats with --repeats 200, or give other text with --val.",
            100 * repeated_val,
        )
