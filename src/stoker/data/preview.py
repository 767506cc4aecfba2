"""One example as the model will see it, so that a misread file shows before any training."""

from collections.abc import Sequence
from itertools import pairwise
from textwrap import indent

import numpy as np

from stoker.data.dataset import Dataset
from stoker.messages import log
from stoker.tokenizer import Tokenizer

_OPEN, _CLOSE = "⟦", "⟧"
_ENDS = 200  # characters that are shown at each end of a long stretch
_STRETCHES = 6
_DOCUMENT_TOKENS = 2000


def show_first(data: Dataset) -> None:
    """The first example of the training stream, or its first document if it has no example."""
    stream, edges = data.train, data.train.edges()
    first = int(np.argmin(stream.is_text())) if stream.has_replies else 0
    start, stop = edges[first : first + 2].tolist()
    if not stream.has_replies:
        ids = stream.read(start, min(stop, start + _DOCUMENT_TOKENS)).tolist()
        text = data.tokenizer.decode(ids)
        log.info("The first document, all of which is learnt:\n%s", _indented(_shortened(text, keep_end=False)))
        return
    replies = stream.replies().reshape(-1, 2)
    inside = replies[(replies[:, 0] >= start) & (replies[:, 0] < stop)] - start
    show_ids("An example", stream.read(start, stop).tolist(), inside.tolist(), data.tokenizer)


def show_ids(
    what: str, ids: Sequence[int], marked: Sequence[Sequence[int]], tokenizer: Tokenizer, use: str = "learnt"
) -> None:
    """`marked` has the ranges of `ids` that are learnt, or put to another `use`."""
    edges = [0, *(edge for reply in marked for edge in reply), len(ids)]
    stretches = [_shortened(tokenizer.decode(list(ids[start:stop]))) for start, stop in pairwise(edges)]
    stretches[1::2] = [f"{_OPEN}{text}{_CLOSE}" for text in stretches[1::2]]
    text = "".join(stretches[:_STRETCHES]) + ("[…]" if any(stretches[_STRETCHES:]) else "")
    legend = f", with what is {use} in {_OPEN} {_CLOSE}" if marked else ""
    log.info("%s as the model sees it%s:\n%s", what, legend, _indented(text))


def _shortened(text: str, keep_end: bool = True) -> str:
    if len(text) <= 3 * _ENDS:
        return text
    return f"{text[:_ENDS]}[…]{text[-_ENDS:]}" if keep_end else f"{text[: 2 * _ENDS]}[…]"


def _indented(text: str) -> str:
    return indent(text, "  | ", lambda line: True)
