"""Runs batches through one model. It owns that model's cache and CUDA graphs."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import kernels
from stoker.engine import logits_processors
from stoker.engine.batch import (
    DRAWN_AT,
    POSITION,
    ROW,
    SEED_LOW,
    SLOT,
    SOURCE,
    TARGET,
    TEMPERATURE,
    Batch,
    Tables,
    aligned,
)
from stoker.engine.cuda_graphs import Graphs
from stoker.engine.kv_cache import KVCache
from stoker.model import ForwardContext, ModelSpec, Transformer, parameter_table
from stoker.model.checks import can_capture
from stoker.pinning import upload

Compute = Callable[[], tuple[Tensor, Tensor]]  # gives a batch's logits, and the tokens drawn from them


class SamplerOutput(NamedTuple):
    """For each of a batch's rows of logits. What no sequence in it needs is None."""

    drawn: Tensor
    following: Tensor | None = None  # the prompt's next token, or the draft token for the drawn one
    logprobs: Tensor | None = None  # (rows, 1 + alternatives): the model's own, before any logits processor
    alternatives: Tensor | None = None


def _flops(spec: ModelSpec) -> tuple[int, dict[int, int], int]:
    """Matmul FLOPs for a row, for each key that it sees by the layers' window, and for its logits."""
    for_row = 2 * sum(info.active_size for info in parameter_table(spec).values() if info.role == "matrix")
    for_key: Counter[int] = Counter()
    for layer, count in spec.layer_counts:
        for sublayer in layer.sublayers:
            for_row += count * sublayer.state_flops
            for_key[layer.window] += count * sublayer.key_flops
    return for_row, for_key, 2 * spec.vocab_size * spec.width


class ModelRunner:
    def __init__(
        self, model: Transformer, vocab_size: int, blocks: int, tables: Tables, is_draft: bool, cache_bits: int = 0
    ) -> None:
        """`vocab_size` is the tokenizer's, which a preset's model may exceed."""
        self._model, self._vocab_size, self._tables, self._is_draft = model, vocab_size, tables, is_draft
        spec = model.spec
        num_positions = (blocks + 1) * tables.block_size + spec.adapter.length  # with the spare block and a prefix
        self.kv_cache = KVCache(model, num_positions, tables.spare_slot + 1, cache_bits)
        self._graphs = Graphs(decode_only=bool(spec.unverified))
        self._costs, self.flops = _flops(spec), 0

    def warmup(self) -> None:
        """Launch every variant of every kernel, on padding."""
        for rows, runs in [(1, ()), (2, ()), (1024, ()), (3, (2,)), (16, (2,) * 8)]:
            packed = self._padding(rows)
            logits, _ = self._compute(packed, rows, rows, runs, {})
        _draw(logits.float().contiguous(), packed)  # as after the logits processors

    def capture(self, most_logits: int, most_rows: int) -> None:
        """Graphs for the batches of up to this many rows, of which this many need logits."""
        from stoker.kernels.gpu.paged import tile_rows

        if not can_capture(self._model.spec, self._model.device, generating=True):
            return
        tiles = {
            tile_rows(block.spec.heads, *block.mixer.cache_shape, self._model.dtype)
            for block in self._model.blocks
            if block.mixer.cache_shape and block.mixer.verified
        }
        self._graphs.capture(self._compute, self._padding, most_logits, most_rows, tiles)

    def _padding(self, rows: int) -> Tensor:
        return upload(torch.from_numpy(self._tables.padding(aligned(rows))), self._model.device)

    def run(self, batch: Batch) -> SamplerOutput:
        """Queue the batch. Its draws go into the tables, and the result holds until the next batch."""
        packed, compute = self._upload(batch)
        logits, drawn = compute()
        if batch.processed:
            drawn = self._redraw(batch, packed, logits, drawn)
        output = self._sampler_output(batch, packed, logits, drawn)
        self._store_tokens(packed, drawn)
        self._count_flops(batch, 1)
        return output

    def propose(self, batch: Batch, steps: int = 1) -> None:
        """Only draw into the tables. A batch of one row for each sequence can go on for several steps."""
        packed, compute = self._upload(batch)
        self._count_flops(batch, steps)
        moving = packed[POSITION : TARGET + 1, : len(batch.slots)]
        for step in range(steps):
            if step:
                moving += 1
                batch.positions += 1
            outputs = compute()
            if batch.processed:
                self._store_tokens(packed, self._redraw(batch, packed, *outputs))

    def _store_tokens(self, packed: Tensor, drawn: Tensor) -> None:
        self._tables.flat[packed[TARGET, : len(drawn)]] = drawn.clamp(min=0)

    def _count_flops(self, batch: Batch, steps: int) -> None:
        for_row, for_key, for_logits = self._costs
        self.flops += steps * (for_row * len(batch.slots) + for_logits * len(batch.logits_indices))
        lengths = batch.positions[:, None] + np.arange(1, steps + 1)
        for window, flops in for_key.items():
            self.flops += flops * int(np.minimum(lengths, window or self._tables.width).sum())

    def _upload(self, batch: Batch) -> tuple[Tensor, Compute]:
        if graph := self._graphs.fitting(batch):
            graph.load(batch)
            return graph.packed, partial(graph.replay, len(batch.logits_indices))
        packed = upload(torch.from_numpy(batch.pack(aligned(len(batch.slots)))), self._model.device)
        return packed, partial(self._compute, packed, len(batch.slots), len(batch.logits_indices), batch.runs, {})

    def _redraw(self, batch: Batch, packed: Tensor, logits: Tensor, drawn: Tensor) -> Tensor:
        """No graph holds the logits processors, so the rows that ask for them are drawn again."""
        index = upload(torch.tensor(batch.processed), logits.device)
        again = _draw(self._process_logits(batch, logits[index].float()), packed[:, index])
        return drawn.index_put((index,), again)

    def _compute(
        self, packed: Tensor, rows: int, num_logits: int, runs: tuple[int, ...], tiles: dict[int, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The forward pass and the draw. This is what a CUDA graph holds."""
        tables, positions = self._tables, packed[POSITION, :rows]
        pages = kernels.Pages(tables.blocks, packed[SLOT, :rows], positions, tables.block_size, runs, tiles=tiles)
        if length := self._model.spec.adapter.length:
            pages = pages.after(self.kv_cache.num_positions - length, length)
        tokens = tables.flat.index_select(0, packed[SOURCE, :rows])[None]
        views = self.kv_cache.views(pages)
        for_logits = packed[:, : max(num_logits, 1)]  # a matmul takes no empty operand
        earlier_tokens = self._earlier_tokens(packed[SOURCE, :rows], positions) if self._model.spec.ngram_rows else None
        hidden = self._model(tokens, ForwardContext(positions, views=views, earlier_tokens=earlier_tokens))
        logits = self._model.logits(hidden.index_select(1, for_logits[ROW]))[0, :, : self._vocab_size]
        drawn = _draw(logits, for_logits)[:num_logits]
        if self._is_draft:  # inside the graph, since a draft's steps are shorter than the host's work on them
            self._store_tokens(packed, drawn)
        return logits[:num_logits], drawn

    def _earlier_tokens(self, sources: Tensor, positions: Tensor) -> Tensor:
        """The tables hold each sequence whole, so n-grams need no state, and work with a cached prefix and drafts."""
        distances = torch.arange(1, self._model.spec.ngram_order, device=sources.device)
        tokens = self._tables.flat[(sources[:, None] - distances).clamp(min=0)]
        return tokens.masked_fill(positions[:, None] < distances, -1)[None]

    def _sampler_output(self, batch: Batch, packed: Tensor, logits: Tensor, drawn: Tensor) -> SamplerOutput:
        chunks, device = [chunk for chunk in batch.chunks if chunk.num_logits], logits.device
        scores = not batch.draws.all()
        following = None
        if scores or any(chunk.drafts for chunk in chunks):
            following = self._tables.flat[packed[SOURCE][packed[ROW, : len(drawn)]] + 1]
        asked = [count for chunk in chunks if (count := chunk.sequence.sampling.logprobs) is not None]
        if not (asked or scores):
            return SamplerOutput(drawn, following)
        tokens = drawn.clamp(min=0)
        if scores:
            assert following is not None
            tokens = torch.where(upload(torch.from_numpy(batch.draws), device), tokens, following)
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        best = logprobs.topk(min(max(asked, default=0), self._vocab_size))
        return SamplerOutput(
            drawn, following, torch.cat([logprobs.gather(1, tokens.long()[:, None]), best.values], 1), best.indices
        )

    def _process_logits(self, batch: Batch, logits: Tensor) -> Tensor:
        """`logits` are the rows of `batch.processed`."""
        sequences = [batch.chunks[index].sequence for index in batch.logits_chunks[batch.processed].tolist()]
        samplings = [sequence.sampling for sequence in sequences]
        if any(sampling.penalises for sampling in samplings):
            rows = batch.logits_indices[batch.processed]
            positions = batch.positions[rows].tolist()
            numbers = [batch.slots[rows].tolist(), positions, [sequence.prompt_length for sequence in sequences]]
            slots, last, first = upload(torch.tensor(numbers), logits.device)
            tokens = self._tables.tokens[:, : max(positions) + 1][slots].long()
            position = torch.arange(tokens.shape[1], device=logits.device)
            seen = position <= last[:, None]
            logits = logits_processors.penalise(logits, samplings, seen, seen & (position >= first[:, None]), tokens)
        if any(sampling.logit_bias for sampling in samplings):
            logits = logits_processors.bias(logits, samplings)
        if any(sampling.truncates for sampling in samplings):
            logits = logits_processors.truncate(logits, samplings)
        return logits


def _draw(logits: Tensor, packed: Tensor) -> Tensor:
    return kernels.draw(logits, packed[TEMPERATURE].view(torch.float32), packed[SEED_LOW:TEMPERATURE], packed[DRAWN_AT])
