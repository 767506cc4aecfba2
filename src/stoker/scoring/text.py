"""Loss, perplexity and bits per byte on documents, in windows that do not overlap."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stoker import corpus, kernels
from stoker.corpus import Source, Sources
from stoker.data import is_prepared
from stoker.data.shards import Tokens
from stoker.engine import LanguageModel, load
from stoker.errors import StokerError
from stoker.model import Transformer
from stoker.tokenizer import Tokenizer

_BATCH_TOKENS = {"cuda": 2**15, "mps": 2**13, "cpu": 2**11}


@dataclass(frozen=True)
class Score:
    loss: float  # nats for each token
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int


class Windows:
    """Documents cut into windows of `context` scored tokens. No window spans two documents.

    If the tokenizer has a begin token, each window starts from it alone, and every token is scored.
    Otherwise a window starts from the token before it, and a document's first token is not scored.
    """

    def __init__(self, documents: Iterable[Tokens], text_bytes: int, tokenizer: Tokenizer, context: int) -> None:
        self._windows: list[tuple[int, Tokens]] = []  # the token to start from, and the targets
        begin = tokenizer.begin_id
        for ids in filter(len, documents):
            if begin is None:
                text_bytes -= tokenizer.byte_length(int(ids[0]), first=True)
            for at in range(1 if begin is None else 0, len(ids), context):
                self._windows.append((int(ids[at - 1]) if begin is None else begin, ids[at : at + context]))
        self._windows.sort(key=lambda window: -len(window[1]))  # so that a batch needs little padding
        self.tokens, self.bytes = sum(len(targets) for _, targets in self._windows), text_bytes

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
        for row, (first, targets) in zip(rows, windows, strict=False):
            row[0], row[1 : len(targets) + 1] = first, targets
        ids = torch.from_numpy(rows).to(device)
        return ids[:, :-1].clamp(min=0), ids[:, 1:]

    @torch.no_grad()
    def nats(self, network: Callable[..., Tensor], device: torch.device, batches: Iterable[range]) -> float:
        return math.fsum(torch.stack([network(*self.tensors(batch, device)) for batch in batches]).tolist())

    def from_nats(self, nats: float) -> Score:
        loss = nats / self.tokens
        return Score(loss, math.exp(min(loss, 700)), nats / math.log(2) / self.bytes, self.tokens, self.bytes)

    def score(self, network: Transformer, batch_tokens: int | None = None) -> Score:
        """`network` must be in evaluation mode."""
        batches = self.batches(batch_tokens or _BATCH_TOKENS[network.device.type])
        return self.from_nats(self.nats(network, network.device, batches))


def evaluate(
    model: Source | LanguageModel,
    text: Sources,
    *,
    context: int | None = None,
    limit: int | None = None,
    text_field: str | None = None,
) -> Score:
    """Score the first `limit` documents of `text`, in windows of `context` tokens (the model's own).

    To choose the device or the precision, pass a model from `stoker.load`.
    """
    paths = corpus.as_paths(text)
    if prepared := [path for path in paths if isinstance(path, Path) and is_prepared(path)]:
        raise StokerError(f"{prepared[0]} is prepared data. --text takes the text files themselves.")
    for flag, value in (("--context", context), ("--limit", limit)):
        if value is not None and value < 1:
            raise StokerError(f"{flag} must be at least 1, not {value}.")
    files = corpus.find_files(paths)
    loaded = model if isinstance(model, LanguageModel) else load(model)
    spec, tokenizer = loaded.network.spec, loaded.tokenizer
    if context and context > spec.context and spec.positions == "learned":
        raise StokerError(f"--context {context} is past the {spec.context} positions that this model has.")

    documents, text_bytes = [], 0
    for document in map("".join, islice(corpus.read_documents(files, text_field), limit)):
        documents.append(tokenizer.encode_array(document))
        text_bytes += len(document.encode())
    windows = Windows(documents, text_bytes, tokenizer, context or spec.context)
    if not windows.tokens:
        raise StokerError("The text is too short to score: it needs at least two tokens.")
    with kernels.use(loaded.kernels):
        return windows.score(loaded.network)
