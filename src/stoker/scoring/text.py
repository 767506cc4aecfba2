"""Loss, perplexity and bits per byte on documents, in windows that do not overlap."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stoker import corpus, kernels
from stoker.corpus import Markers, Sources
from stoker.data import is_prepared
from stoker.data.preview import show_ids
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.messages import log
from stoker.model import ModelSpec, Transformer
from stoker.records import Example, Reading
from stoker.scoring.likelihood import BATCH_TOKENS
from stoker.scoring.progress import counted
from stoker.scoring.uncertainty import ratio_error
from stoker.tokenizer import Tokenizer

_FEW_DOCUMENTS = 20


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


@dataclass(frozen=True)
class TextScore(Score):
    """With standard errors over the documents, or over the windows if there are few. One window has none."""

    loss_stderr: float | None
    perplexity_stderr: float | None
    bits_per_byte_stderr: float | None
    scope: str = "text"  # or "replies", or "replies and text"


class Windows:
    """Documents cut into windows of `context` scored tokens. No window spans two documents.

    If the tokenizer has a begin token, each window starts from it alone, and every token is scored.
    Otherwise a window starts from the token before it, and a document's first token is not scored.
    """

    scope = "text"  # what is scored, in words

    def __init__(self, documents: Iterable[Tokens], text_bytes: int, tokenizer: Tokenizer, context: int) -> None:
        self._windows: list[tuple[int, Tokens, int]] = []  # the token to start from, the targets, the document
        self._tokenizer, begin = tokenizer, tokenizer.begin_id
        for number, ids in enumerate(filter(len, documents)):
            if begin is None:
                text_bytes -= tokenizer.byte_length(int(ids[0]), first=True)
            for at in range(1 if begin is None else 0, len(ids), context):
                self._windows.append((int(ids[at - 1]) if begin is None else begin, ids[at : at + context], number))
        self._windows.sort(key=lambda window: -len(window[1]))  # so that a batch needs little padding
        self.tokens, self.bytes = sum(len(targets) for _, targets, _ in self._windows), text_bytes

    @staticmethod
    def of_texts(texts: Sequence[str], tokenizer: Tokenizer, context: int) -> "Windows":
        text_bytes = sum(len(text.encode()) for text in texts)
        return Windows(map(tokenizer.encode_array, texts), text_bytes, tokenizer, context)

    def batches(self, batch_tokens: int) -> list[range]:
        """Runs of windows that fit in `batch_tokens` with their padding."""
        runs = [range(0)]
        while (done := runs[-1].stop) < len(self._windows):
            rows = max(1, batch_tokens // len(self._windows[done][1]))
            runs.append(range(done, min(done + rows, len(self._windows))))
        return runs[1:]

    def tensors(self, batch: range, device: torch.device) -> tuple[Tensor, Tensor]:
        """The tokens and the targets. An empty batch gives one row with nothing to score."""
        windows = self._windows[batch.start : batch.stop]
        rows = np.full((max(1, len(windows)), len(windows[0][1]) + 1 if windows else 2), -1, np.int64)
        for row, (first, targets, _) in zip(rows, windows, strict=False):
            row[0], row[1 : len(targets) + 1] = first, targets
        ids = torch.from_numpy(rows).to(device)
        return ids[:, :-1].clamp(min=0), ids[:, 1:]

    @torch.no_grad()
    def nats(self, network: Callable[..., Tensor], device: torch.device, batches: Iterable[range]) -> float:
        return math.fsum(torch.stack([network(*self.tensors(batch, device)) for batch in batches]).tolist())

    def show_first(self) -> None:
        """The first window of the first document or example."""
        at = min(range(len(self._windows)), key=lambda index: self._windows[index][2])
        tokens, targets = (each[0].tolist() for each in self.tensors(range(at, at + 1), torch.device("cpu")))
        edges = np.flatnonzero(np.diff([False, False, *(target >= 0 for target in targets), False]))
        ids = [*tokens, targets[-1]] if targets[-1] >= 0 else tokens
        show_ids("The start of --text", ids, edges.reshape(-1, 2).tolist(), self._tokenizer, "scored")

    def from_nats(self, nats: float) -> Score:
        loss = nats / self.tokens
        return Score(loss, math.exp(min(loss, 700)), nats / math.log(2) / self.bytes, self.tokens, self.bytes)

    @torch.no_grad()
    def score(self, network: Transformer, batch_tokens: int | None = None) -> TextScore:
        """`network` must be in evaluation mode."""
        sums = []
        for batch in counted(self.batches(batch_tokens or BATCH_TOKENS[network.device.type]), "Scoring the text"):
            tokens, targets = self.tensors(batch, network.device)
            losses = partial(kernels.linear_cross_entropy, targets=targets, cap=network.spec.logit_cap)
            sums.append(losses(*network.head_operands(network(tokens)), reduction="none").sum(1))
        nats = torch.cat(sums).cpu().double().numpy()
        score = self.from_nats(math.fsum(nats))

        sizes = cache(self._tokenizer.byte_length)
        labels = [targets[targets >= 0] for _, targets, _ in self._windows]  # a chat's prompt has none
        tokens_in, bytes_in = list(map(len, labels)), [sum(map(sizes, ids.tolist())) for ids in labels]
        units = np.unique([document for *_, document in self._windows], return_inverse=True)[1]
        units = units if units.max() + 1 >= _FEW_DOCUMENTS else np.arange(len(units))
        loss, per_byte = (ratio_error(np.bincount(units, nats), np.bincount(units, n)) for n in (tokens_in, bytes_in))
        perplexity, bits = loss and loss * score.perplexity, per_byte and per_byte / math.log(2)
        return TextScore(
            **vars(score), loss_stderr=loss, perplexity_stderr=perplexity, bits_per_byte_stderr=bits, scope=self.scope
        )


def check_context(spec: ModelSpec, context: int) -> None:
    """Only a model without attention or learned positions is meant to read past its own context."""
    if context > spec.context and spec.positions == "learned":
        raise StokerError(f"--context {context} is past the {spec.context} positions that this model has.")
    if context > spec.context and spec.attends:
        log.warning("--context %d is past the model's own, %d, so it may do badly there.", context, spec.context)


def read_text(text: Sources, limit: int | None, reading: Reading | None) -> list[str | Example]:
    """Documents and examples, with any markers of a model's still in them."""
    paths = corpus.as_paths(text)
    if prepared := [path for path in paths if isinstance(path, Path) and is_prepared(path)]:
        raise StokerError(f"{prepared[0]} is prepared data. --text takes the text files themselves.")
    items = corpus.read_items(corpus.find_files(paths), reading or Reading(), Markers(separators=()))
    return [item if isinstance(item, Example) else "".join(item) for item in islice(items, limit)]


def english_sample(tokenizer: Tokenizer) -> list[str]:
    """The paragraphs of a page that a model wrote. A character model gets only those that it can write."""
    paragraphs = (files("stoker.scoring") / "general.txt").read_text(encoding="utf-8").strip().split("\n\n")
    return list(filter(tokenizer.round_trips, paragraphs)) if tokenizer.kind == "char" else paragraphs
