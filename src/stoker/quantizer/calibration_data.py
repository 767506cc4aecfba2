"""The text that a model is calibrated on and the text that it is scored on, drawn from any SOURCE as token ids."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import Field

from stoker import corpus
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Count
from stoker.corpus import FieldSettings, Location, Markers, Origin, SourceFile
from stoker.data import Dataset, Sampler, is_prepared
from stoker.data.dataset import KEPT, show_ids
from stoker.data.model_tokenizer import markers_of
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.model import ModelSpec, parameter_table
from stoker.records import Example, Reading
from stoker.scoring import Windows
from stoker.scoring.perplexity import check_context, english_sample
from stoker.tokenizer import Tokenizer

NEEDS_TEXT = ("gptq", "awq", "smoothquant", "llm-int8")
USES_TEXT = (*NEEDS_TEXT, "fp8")
FEWEST_TOKENS = 256  # that can calibrate at all
_USUAL_CONTEXT = 1024
_TOKENS_A_COLUMN, _FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 16, 2**14, 2**18  # of calibration text
_SCORED_TOKENS, _HELD_OUT_TOKENS = 2**15, 2**13
_HELD_OUT_SHARE = 0.2  # of a text that is too short for both uses
_USUAL_TOKEN, _LONGEST_TOKEN = 4, 16  # characters in a token, as the mean over a text
_MOST_READ = 2**28  # characters of one source, however large it is
_LEAST_READ = 2**20  # of a file that is opened at all

Document = Iterable[str] | Example


class Calibration(FieldSettings):
    """How a model is calibrated and compared. What is stored with it is `stoker.quant.Quantization`."""

    calibration_tokens: Count | None = None  # None: by the model's size
    text_tokens: Count | None = None  # the most that are scored
    context: Count | None = None  # of a window of either text
    seed: int = Field(0, ge=0, lt=2**63)  # of the passages that are drawn
    damping: float = Field(0.01, ge=0, le=100)  # GPTQ's
    smoothing: float = Field(0.5, ge=0, le=1)  # SmoothQuant's

    def window(self, spec: ModelSpec) -> int:
        return self.context or min(spec.context, _USUAL_CONTEXT)

    def tokens(self, spec: ModelSpec) -> int:
        by_size = _TOKENS_A_COLUMN * widest_input(spec)
        return self.calibration_tokens or min(max(by_size, _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)


def widest_input(spec: ModelSpec) -> int:
    return max(info.shape[1] for info in parameter_table(spec).values() if info.role == "matrix" and not info.adapter)


@dataclass(frozen=True)
class Texts:
    calibration: Windows | None
    calibration_name: str
    scored: Windows | None
    scored_name: str


def choose_texts(
    model: Bundle,
    home: Path | None,
    method: str,
    calibration: Sequence[Location],
    text: Sequence[Location],
    settings: Calibration,
) -> Texts:
    """`home` is the model's folder, if it has one. If that is a run, its own data stands in for what is not given."""
    spec, tokenizer, reading = model.spec, model.tokenizer, settings.reading(for_model=True)
    context = settings.window(spec)
    wanted = settings.tokens(spec) if method in USES_TEXT else 0
    check_context(spec, context)
    own = [] if calibration or home is None else _data_of(home)
    if method in NEEDS_TEXT and not (calibration or own):
        raise StokerError(
            f"{method} needs --calibration SOURCE: text or chats like those that the model will see. "
            "rtn, nf4 and fp8 need none."
        )
    if calibration and not wanted:
        log.info("%s needs no calibration, so that text is %s.", method, "not used" if text else "only scored")
    if wanted and set(calibration) & set(text):
        log.warning("--text is also the calibration text, so the model will look better than it is.")

    sources, most, held = calibration or own, settings.text_tokens or _SCORED_TOKENS, 0
    unscored = int(tokenizer.begin_id is None)  # without one, nothing predicts a document's first token
    if text or _has_validation(sources, tokenizer):
        scored = _first(_first_documents(text or sources, reading, tokenizer, most + unscored), most, unscored)
        name = _named(text) or f"the validation text of {_named(sources)}"
    elif sources:
        scored, name, held = [], f"a held-out part of {_named(sources)}", settings.text_tokens or _HELD_OUT_TOKENS
    else:
        scored = _first(map(tokenizer.encode_array, english_sample(tokenizer)), most, unscored)
        name = "a built-in page of English"
    drawn: list[Tokens] = []
    if sources and (total := wanted + held):
        drawn = _first(_random_passages(sources, reading, tokenizer, context, total, settings.seed), total, unscored)
    if drawn and calibration:
        show_ids("A calibration passage", drawn[0].tolist(), [], tokenizer)
    if held:
        found = sum(len(ids) - unscored for ids in drawn)
        scored, drawn = _split(drawn, min(held, max(found - wanted, int(_HELD_OUT_SHARE * found))), unscored)

    calibrating, scoring = (Windows(each, 0, tokenizer, context) for each in (drawn, scored))
    if wanted and sources:
        _check_amount(calibrating.tokens, widest_input(spec), sources, settings)
    if text and not scoring.tokens:
        raise StokerError("--text is too short to score: it needs at least two tokens.")
    if not scoring.tokens:
        log.warning("There is no text to score this model on, so the cost is not measured. Give --text SOURCE.")
    return Texts(
        calibrating if wanted and sources else None, _named(sources), scoring if scoring.tokens else None, name
    )


def _data_of(home: Path) -> list[Location]:
    """What a run trained on, if that is still there. `home` may be one of its checkpoints."""
    if not home.exists():
        return []
    for run in map(RunFolder, [home, *home.resolve().parents[1:2]]):
        if run.exists() and (record := run.read()):
            for folder in (run.data, *map(Path, record.get("sources", {}).get("train", [])[:1])):
                if is_prepared(folder) and Dataset(folder).identity == record.get("data"):
                    return [folder]
    return []


def _has_validation(sources: Sequence[Location], tokenizer: Tokenizer) -> bool:
    data = _in_own_ids(sources[0], tokenizer) if len(sources) == 1 else None
    return data is not None and len(data.val) > 0


def _named(sources: Sequence[Location]) -> str:
    return ", ".join(map(corpus.shown, sources))


def _first(documents: Iterable[Tokens], tokens: int, unscored: int) -> list[Tokens]:
    """It reads no further than it must. The first `unscored` tokens of each document do not count."""
    taken: list[Tokens] = []
    for ids in filter(len, documents):
        taken.append(ids[: tokens + unscored])
        tokens -= len(ids) - unscored
        if tokens <= 0:
            break
    return taken


def _split(documents: list[Tokens], tokens: int, unscored: int) -> tuple[list[Tokens], list[Tokens]]:
    first = _first(documents, tokens, unscored)
    ends = [ids[len(start) - unscored :] for ids, start in zip(documents, first, strict=False)]
    return first, ends + documents[len(first) :]


def _check_amount(tokens: int, columns: int, sources: Sequence[Location], settings: Calibration) -> None:
    asked = settings.calibration_tokens
    remedy = "Raise --calibration-tokens" if asked and asked < 2 * tokens else "Give --calibration more text"
    if tokens < FEWEST_TOKENS:
        raise StokerError(
            f"{_named(sources)} gives {plural(tokens, 'token')} to calibrate on, and it takes at "
            f"least {FEWEST_TOKENS}. {remedy}, or use --method rtn, which needs none."
        )
    if tokens < 2 * columns:
        log.warning(
            "%s tokens are few for matrices of %s columns, so the model may suit only that text. %s.",
            f"{tokens:,}",
            f"{columns:,}",
            remedy,
        )


def _first_documents(
    sources: Sequence[Location], reading: Reading, tokenizer: Tokenizer, tokens: int
) -> Iterator[Tokens]:
    """The documents in order, each for `tokens` at least if it is that long. Of prepared data, its validation text."""
    for source in sources:
        if data := _in_own_ids(source, tokenizer):
            yield from (_without_begin(ids, tokenizer) for ids in data.val.documents())
            continue
        for document in corpus.read_items(*_files(source, reading), markers_of(tokenizer)):
            yield _encode(next(_cut_text(document, _LONGEST_TOKEN * tokens)), tokenizer)


def _random_passages(
    sources: Sequence[Location], reading: Reading, tokenizer: Tokenizer, context: int, tokens: int, seed: int
) -> Iterator[Tokens]:
    """Passages of about `context` tokens, drawn evenly from the whole of the sources: `tokens`, or all there are."""
    if len(sources) == 1 and (data := _in_own_ids(sources[0], tokenizer)):
        return (_without_begin(ids, tokenizer) for ids in _as_training_saw(data, context, tokens, seed))
    rng, length = random.Random(seed), context * (1 if tokenizer.kind == "char" else _USUAL_TOKEN)
    passages = chain.from_iterable(
        _passages(*_files(source, reading), markers_of(tokenizer), length, rng) for source in sources
    )
    return (_encode(passage, tokenizer) for passage in _draw(passages, _LONGEST_TOKEN * tokens, rng))


def _in_own_ids(source: Location, tokenizer: Tokenizer) -> Dataset | None:
    """The source, if it is prepared data whose ids mean the same to this tokenizer."""
    if not (data := _prepared(source)) or data.tokenizer.vocab_size > tokenizer.vocab_size:
        return None
    ids = range(data.tokenizer.vocab_size)
    return data if all(data.tokenizer.spelling(i) == tokenizer.spelling(i) for i in ids) else None


def _prepared(source: Location) -> Dataset | None:
    return Dataset(source) if isinstance(source, Path) and is_prepared(source) else None


def _as_training_saw(data: Dataset, context: int, tokens: int, seed: int) -> Iterable[Tokens]:
    if len(data.train) <= 2 * context:
        return [data.train.read(0, len(data.train))]
    count = min(-(-tokens // (context - 1)), len(data.train) // context - 1)
    return Sampler(data.train, context, seed, data.mixture).windows(0, count)[:, :-1]


def _files(source: Location, reading: Reading) -> tuple[list[SourceFile], Reading]:
    """Prepared data stands for the documents and examples that it kept."""
    if data := _prepared(source):
        source = data.listing(KEPT)
    files = corpus.find_files([source])
    return files, Origin(corpus.shown(source), files).reading(reading)


def _passages(
    files: list[SourceFile], reading: Reading, markers: Markers, length: int, rng: random.Random
) -> Iterator[str | Example]:
    """Of a source that is too large to read through, the starts of some of its files."""
    parts = [files]
    if sum(file.size or _MOST_READ for file in files if not file.left_out) > _MOST_READ:
        files = [file for file in files if not file.left_out]
        count = min(len(files), _MOST_READ // _LEAST_READ)
        files = rng.sample(files, len(files))
        parts = [files[first::count] for first in range(count)]
    for part in parts:
        left = _MOST_READ // len(parts)
        documents = corpus.read_items(part, reading, markers)
        for passage in chain.from_iterable(_cut_text(document, length) for document in documents):
            yield passage
            left -= _size(passage)
            if left <= 0:
                break


def _cut_text(document: Document, length: int) -> Iterator[str | Example]:
    """A chat stays whole."""
    return iter([document]) if isinstance(document, Example) else _cut(document, length)


def _cut(blocks: Iterable[str], length: int) -> Iterator[str]:
    """Before a space, where there is one in a passage's second half."""
    text = ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > length:
            space = text.rfind(" ", at + (length + 1) // 2, at + length + 1)
            stop = space if space > at else at + length
            yield text[at:stop]
            at = stop
        text = text[at:]
    yield text


def _draw(passages: Iterable[str | Example], characters: int, rng: random.Random) -> list[str | Example]:
    """Each gets a random rank, and only the first are held. So the draw is even, in one pass and in little memory."""
    held: list[tuple[float, int, str | Example]] = []
    total = 0
    for number, passage in enumerate(passages):
        heapq.heappush(held, (rng.random(), number, passage))
        total += _size(passage)
        while total - _size(held[0][2]) >= characters:
            total -= _size(heapq.heappop(held)[2])
    return [passage for *_, passage in sorted(held, reverse=True)]


def _size(passage: str | Example) -> int:
    return len(passage) if isinstance(passage, str) else sum(map(len, passage.texts()))


def _encode(passage: str | Example, tokenizer: Tokenizer) -> Tokens:
    """A chat goes through the model's template, if it has one."""
    if isinstance(passage, str):
        return tokenizer.encode_array(passage)
    try:
        if passage.plain or not tokenizer.chat_template:
            return tokenizer.encode_array(("" if passage.plain else "\n").join(passage.texts()))
        ids = tokenizer.encode_chat(passage.messages, False, passage.tools or None)
        return _without_begin(np.array(ids), tokenizer)
    except StokerError as error:
        raise StokerError(f"{passage.where}: {error}") from None


def _without_begin(ids: Tokens, tokenizer: Tokenizer) -> Tokens:
    """Each window gets its own."""
    return ids[1:] if len(ids) and ids[0] == tokenizer.begin_id else ids
