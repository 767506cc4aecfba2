"""Which text a model is calibrated on, and which it is scored on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker import corpus
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.corpus import Location
from stoker.data import Dataset, is_prepared
from stoker.data.preview import show_ids
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.quantizer import calibration_data
from stoker.quantizer.methods import NEEDS_TEXT, USES_TEXT
from stoker.quantizer.settings import Calibration, widest_input
from stoker.scoring import Windows
from stoker.scoring.text import check_context, english_sample
from stoker.tokenizer import Tokenizer

FEWEST_TOKENS = 256
_SCORED_TOKENS, _HELD_OUT_TOKENS = 2**15, 2**13
_HELD_OUT_SHARE = 0.2  # of a text that is too short for both uses


@dataclass(frozen=True)
class Texts:
    calibration: Windows | None
    calibration_name: str
    scored: Windows | None
    scored_name: str


def choose_texts(
    model: Bundle,
    home: Path,
    method: str,
    calibration: Sequence[Location],
    text: Sequence[Location],
    settings: Calibration,
) -> Texts:
    """`home` is where the model came from. If that is a run, its own data stands in for what is not given."""
    spec, tokenizer, reading = model.spec, model.tokenizer, settings.reading(for_model=True)
    context, wanted = settings.window(spec), settings.tokens(spec) * (method in USES_TEXT)
    check_context(spec, context)
    own = [] if calibration else _data_of(home)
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
    free = int(tokenizer.begin_id is None)  # then nothing predicts a document's first token
    if text or _has_validation(sources, tokenizer):
        scored = _first(calibration_data.opening(text or sources, reading, tokenizer, most + free), most, free)
        name = _named(text) or f"the validation text of {_named(sources)}"
    elif sources:
        scored, name, held = [], f"a held-out part of {_named(sources)}", settings.text_tokens or _HELD_OUT_TOKENS
    else:
        scored = _first(map(tokenizer.encode_array, english_sample(tokenizer)), most, free)
        name = "a built-in page of English"
    drawn: list[Tokens] = []
    if sources and (total := wanted + held):
        drawn = _first(
            calibration_data.shuffled(sources, reading, tokenizer, context, total, settings.seed), total, free
        )
    if drawn and calibration:
        show_ids("A calibration passage", drawn[0].tolist(), [], tokenizer)
    if held:
        found = sum(len(ids) - free for ids in drawn)
        scored, drawn = _split(drawn, min(held, max(found - wanted, int(_HELD_OUT_SHARE * found))), free)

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
    for run in map(RunFolder, [home, *home.resolve().parents[1:2]] if home.exists() else []):
        if run.exists() and (record := run.read()):
            for folder in (run.data, *map(Path, record.get("sources", {}).get("train", [])[:1])):
                if is_prepared(folder) and Dataset(folder).identity == record.get("data"):
                    return [folder]
    return []


def _has_validation(sources: Sequence[Location], tokenizer: Tokenizer) -> bool:
    data = calibration_data.in_own_ids(sources[0], tokenizer) if len(sources) == 1 else None
    return data is not None and len(data.val) > 0


def _named(sources: Sequence[Location]) -> str:
    return ", ".join(map(corpus.shown, sources))


def _first(documents: Iterable[Tokens], tokens: int, free: int) -> list[Tokens]:
    """It reads no further than it must. The first `free` tokens of each document do not count."""
    taken: list[Tokens] = []
    for ids in filter(len, documents):
        taken.append(ids[: tokens + free])
        if (tokens := tokens + free - len(ids)) <= 0:
            break
    return taken


def _split(documents: list[Tokens], tokens: int, free: int) -> tuple[list[Tokens], list[Tokens]]:
    first = _first(documents, tokens, free)
    ends = [ids[len(start) - free :] for ids, start in zip(documents, first, strict=False)]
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
            *(f"{tokens:,}", f"{columns:,}", remedy),
        )
