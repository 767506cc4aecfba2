"""Loss, perplexity and bits per byte on held-out data. Validation in training and `stoker eval` both use this.

Documents are scored in windows that do not overlap. In chats and pairs, only the replies are scored.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import kernels
from stoker.data.dataset import show_ids
from stoker.data.packing import Examples
from stoker.data.shards import Tokens
from stoker.errors import StokerError
from stoker.messages import log, with_progress
from stoker.model import ModelSpec, Transformer
from stoker.scoring.likelihood import BATCH_TOKENS
from stoker.scoring.uncertainty import ratio_error
from stoker.tokenizer import Tokenizer

_FEW_DOCUMENTS = 20  # with fewer, a standard error is taken over the windows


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


class _Window(NamedTuple):
    first_token: int
    targets: Tokens  # negative where nothing is scored
    document: int


class Windows:
    """Documents cut into windows of `context` scored tokens. No window spans two documents.

    If the tokenizer has a begin token, each window starts from it alone, and every token is scored.
    Otherwise a window starts from the token before it, and a document's first token is not scored.
    """

    scope = "text"  # what is scored, in words

    def __init__(self, documents: Iterable[Tokens], text_bytes: int, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, begin = tokenizer, tokenizer.begin_id
        self._windows: list[_Window] = []
        for document, ids in enumerate(filter(len, documents)):
            if begin is None:
                text_bytes -= tokenizer.byte_length(int(ids[0]), first=True)
            for start in range(1 if begin is None else 0, len(ids), context):
                first_token = int(ids[start - 1]) if begin is None else begin
                self._windows.append(_Window(first_token, ids[start : start + context], document))
        self._windows.sort(key=lambda window: -len(window.targets))  # so that a batch needs little padding
        self.tokens = sum(len(window.targets) for window in self._windows)
        self.bytes = text_bytes

    @staticmethod
    def of_texts(texts: Sequence[str], tokenizer: Tokenizer, context: int) -> "Windows":
        text_bytes = sum(len(text.encode()) for text in texts)
        return Windows(map(tokenizer.encode_array, texts), text_bytes, tokenizer, context)

    def batches(self, batch_tokens: int) -> list[range]:
        """Runs of windows that fit in `batch_tokens` with their padding."""
        batches, start = [], 0
        while start < len(self._windows):
            rows = max(1, batch_tokens // len(self._windows[start].targets))
            batches.append(range(start, min(start + rows, len(self._windows))))
            start += rows
        return batches

    def tensors(self, batch: range, device: torch.device) -> tuple[Tensor, Tensor]:
        """The tokens and the targets. An empty batch gives one row with nothing to score."""
        windows = self._windows[batch.start : batch.stop]
        length = len(windows[0].targets) if windows else 1
        rows = np.full((max(1, len(windows)), length + 1), -1, np.int64)
        for row, (first, targets, _) in zip(rows, windows, strict=False):
            row[0], row[1 : len(targets) + 1] = first, targets
        ids = torch.from_numpy(rows).to(device)
        return ids[:, :-1].clamp(min=0), ids[:, 1:]

    @torch.no_grad()
    def nats(self, network: Callable[..., Tensor], device: torch.device, batches: Iterable[range]) -> float:
        """The summed loss of some batches. `network` maps tokens and targets to a loss sum."""
        return math.fsum(torch.stack([network(*self.tensors(batch, device)) for batch in batches]).tolist())

    def show_first(self) -> None:
        """The first window of the first document or example."""
        first = min(range(len(self._windows)), key=lambda index: self._windows[index].document)
        tokens, targets = (rows[0].tolist() for rows in self.tensors(range(first, first + 1), torch.device("cpu")))
        # The indices into `ids` at which each run of scored tokens starts and stops.
        edges = np.flatnonzero(np.diff([False, False, *(target >= 0 for target in targets), False]))
        ids = [*tokens, targets[-1]] if targets[-1] >= 0 else tokens
        show_ids("The start of --text", ids, edges.reshape(-1, 2).tolist(), self._tokenizer, "scored")

    def from_nats(self, nats: float) -> Score:
        loss = nats / self.tokens
        return Score(loss, math.exp(min(loss, 700)), nats / math.log(2) / self.bytes, self.tokens, self.bytes)

    @torch.no_grad()
    def score(self, network: Transformer, batch_tokens: int | None = None) -> TextScore:
        """`network` must be in evaluation mode."""
        batches, sums = self.batches(batch_tokens or BATCH_TOKENS[network.device.type]), []
        for batch in with_progress(batches, "Scoring the text"):
            tokens, targets = self.tensors(batch, network.device)
            hidden, head = network.head_operands(network(tokens))
            sums.append(kernels.linear_cross_entropy(hidden, head, targets, "none", cap=network.spec.logit_cap).sum(1))
        nats = torch.cat(sums).cpu().double().numpy()
        score = self.from_nats(math.fsum(nats))
        token_error, byte_error = self._standard_errors(nats)
        return TextScore(
            **vars(score),
            loss_stderr=token_error,
            perplexity_stderr=None if token_error is None else token_error * score.perplexity,
            bits_per_byte_stderr=None if byte_error is None else byte_error / math.log(2),
            scope=self.scope,
        )

    def _standard_errors(self, nats: NDArray[np.float64]) -> tuple[float | None, float | None]:
        """Those of the nats for each token and for each byte, given each window's nats."""
        byte_length = cache(self._tokenizer.byte_length)
        scored = [window.targets[window.targets >= 0].tolist() for window in self._windows]
        _, clusters = np.unique([window.document for window in self._windows], return_inverse=True)
        if clusters.max() + 1 < _FEW_DOCUMENTS:
            clusters = np.arange(len(clusters))
        cluster_nats = np.bincount(clusters, nats)
        cluster_tokens = np.bincount(clusters, [len(ids) for ids in scored])
        cluster_bytes = np.bincount(clusters, [sum(map(byte_length, ids)) for ids in scored])
        return ratio_error(cluster_nats, cluster_tokens), ratio_error(cluster_nats, cluster_bytes)


class ReplyWindows(Windows):
    """A window for each example, in which only the replies and their stop tokens are scored."""

    def __init__(self, examples: Examples, tokenizer: Tokenizer) -> None:
        super().__init__([], 0, tokenizer, 1)
        in_order = list(examples)
        longest_first = sorted(range(len(in_order)), key=lambda index: -len(in_order[index][0]))
        self._examples = [in_order[index] for index in longest_first]
        documents = examples.documents[longest_first].tolist()
        self._windows = [
            _Window(int(ids[0]), targets, document)
            for (ids, targets), document in zip(self._examples, documents, strict=True)
        ]
        # The pieces of a document are decoded together, since a cut may fall inside a character.
        scored = defaultdict[int, list[int]](list)
        for document, (_, targets) in zip(examples.documents.tolist(), in_order, strict=True):
            scored[document] += targets[targets >= 0].tolist()
        replies = list(scored.values())
        texts = (tokenizer.decode([token for token in ids if token not in tokenizer.stop_ids]) for ids in replies)
        self.scope = "replies and text" if examples.is_text.any() else "replies"
        self.tokens, self.bytes = sum(map(len, replies)), max(1, sum(len(text.encode()) for text in texts))

    def tensors(self, batch: range, device: torch.device) -> tuple[Tensor, Tensor]:
        tokens, targets = super().tensors(batch, torch.device("cpu"))
        for row, (ids, _) in zip(tokens, self._examples[batch.start : batch.stop], strict=False):
            row[: len(ids)] = torch.from_numpy(ids)
        return tokens.to(device), targets.to(device)


def check_context(spec: ModelSpec, context: int) -> None:
    """Only a model without attention or learned positions is meant to read past its own context."""
    if context > spec.context and spec.positions == "learned":
        raise StokerError(f"--context {context} is past the {spec.context} positions that this model has.")
    if context > spec.context and spec.attends:
        log.warning("--context %d is past the model's own, %d, so it may do badly there.", context, spec.context)


def english_sample(tokenizer: Tokenizer) -> list[str]:
    """The paragraphs of a page that a model wrote. A character model gets only those that it can write."""
    paragraphs = (files("stoker.scoring") / "general.txt").read_text(encoding="utf-8").strip().split("\n\n")
    return list(filter(tokenizer.round_trips, paragraphs)) if tokenizer.kind == "char" else paragraphs
