"""Which tokens each step computes. It holds no tensors.

A sequence has tokens, and the cache has some of them. Each step gives each sequence some more to compute, which covers
a chunk of a prompt (Agrawal et al. 2023), one new token (Yu et al. 2022) and a draft alike. Within a group it is first
come first served. Between groups, the slots, the blocks and each step's tokens are shared.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from stoker.engine.block_pool import BlockPool, block_hash
from stoker.engine.sequences import LONGEST_TURN, FairQueue, Group, Sequence

SCORED_ROWS = 256  # of prompts in one step, since each needs a row of logits

# A group's only sequence gives way if it has run for this many times the turn of one that waits, and has as long to go.
_TURNS_BEFORE_GIVING_WAY = 4
# What it gives up may have to be computed again. That is held to a share of all the tokens that are computed, beyond a
# burst of some full steps. Short requests have a budget of their own, so that long ones taking turns cannot use it up.
_SHARE_FOR_SHORT, _SHARE_FOR_LONG, _BURST_STEPS = 1 / 2, 1 / 16, 4


@dataclass(slots=True)
class ScheduledChunk:
    """Consecutive positions to compute. The last `num_logits` need logits, and the last `drafts` are draft tokens."""

    sequence: Sequence
    start: int
    stop: int
    num_logits: int
    drafts: int
    num_tokens: int  # the sequence's length before the step. A position from the last of these on draws a token.

    @property
    def num_draws(self) -> int:
        """How many of its positions draw a token. They are the last of those that need logits."""
        return min(self.num_logits, max(0, self.stop - (self.num_tokens - 1)))


@dataclass
class SchedulerOutput:
    chunks: list[ScheduledChunk] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # their tokens and blocks are new to the device
    grown: list[tuple[Sequence, int]] = field(default_factory=list)  # and the index of a new block


class RecomputeBudget:
    """A token bucket for the work that is lost when sequences give way to other groups."""

    def __init__(self, share: float, burst: int) -> None:
        self._share, self._burst, self._debt = share, burst, 0.0
        self._paused: dict[Sequence, tuple[int, int]] = {}  # the positions that each had computed, and its charge

    @property
    def exhausted(self) -> bool:
        return self._debt >= self._burst

    @property
    def paused_tokens(self) -> int:
        return sum(computed for computed, _ in self._paused.values())

    def earn(self, tokens: float) -> None:
        self._debt = max(0.0, self._debt - tokens * self._share)

    def charge(self, sequence: Sequence, computed: int, expected_loss: int) -> None:
        self._paused[sequence] = computed, expected_loss
        self._debt += expected_loss

    def settle(self, sequence: Sequence, kept: float) -> None:
        """Correct its charge, if it has one, now that it is known how many positions it need not compute again."""
        if sequence in self._paused:
            computed, charged = self._paused.pop(sequence)
            self._debt = max(0.0, self._debt - charged + max(0, computed - kept))


class Scheduler:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        slots: int,
        step_tokens: int,
        drafts: Callable[[Sequence, int], int] | None = None,
    ) -> None:
        """`drafts(sequence, most)` says how many draft tokens will be proposed for a sequence."""
        self.pool, self.preemptions = BlockPool(blocks), 0
        self.queue = FairQueue(step_tokens)
        self.running: list[Sequence] = []  # in the order in which they are served, so the last is preempted first
        self._block_size, self._step_tokens, self._drafts = block_size, step_tokens, drafts
        self._slots = list(reversed(range(min(slots, step_tokens))))  # each running sequence needs a token of a step
        self._tokens_left, self._scored_left = step_tokens, SCORED_ROWS  # in the step that is being scheduled
        self._for_short = RecomputeBudget(_SHARE_FOR_SHORT, _BURST_STEPS * step_tokens)
        self._for_long = RecomputeBudget(_SHARE_FOR_LONG, _BURST_STEPS * step_tokens)
        self._budgets = self._for_short, self._for_long
        self._out_of_order = False

    @property
    def scheduled_tokens(self) -> int:
        """Of the latest step."""
        return self._step_tokens - self._tokens_left

    def schedule(self) -> SchedulerOutput:
        """The chunks of the next step: first a token for each sequence that is decoding, and then prompts."""
        scheduled, queue = SchedulerOutput(), self.queue
        queue.step += 1
        self._tokens_left, self._scored_left = self._step_tokens, SCORED_ROWS
        if len(queue.groups) > 1:
            self._make_room(scheduled)
            if self._out_of_order:
                self._interleave_groups()
        preemptions = self.preemptions
        prompts = self._schedule_decodes(scheduled)
        if prompts or queue.waiting:
            self._schedule_prefills(scheduled, prompts, admitting=preemptions == self.preemptions)
        for budget in self._budgets:
            budget.earn(self.scheduled_tokens)
        return scheduled

    def _schedule_decodes(self, scheduled: SchedulerOutput) -> list[Sequence]:
        """A new token for each sequence that is ready for one. Returns the others, whose prompts are unfinished."""
        prompts, budget = [], self._tokens_left
        for index, sequence in enumerate(self.running):  # growing may shorten the list from its end
            start, num_tokens = sequence.num_computed_tokens, sequence.num_tokens
            if num_tokens >= sequence.max_length:  # its last token is on its way back
                continue
            one_new_token = sequence.next_logits_pos == start == num_tokens - 1
            if one_new_token and start % self._block_size > 1 and not self._drafts:
                # Most rows are this one: a new token, with no block to take and none to publish.
                scheduled.chunks.append(ScheduledChunk(sequence, start, num_tokens, 1, 0, num_tokens))
                sequence.num_computed_tokens = sequence.next_logits_pos = num_tokens
                sequence.num_tokens += 1
                budget -= 1
                continue
            if start < num_tokens - 1:
                prompts.append(sequence)
                continue
            drafts = 0
            if self._drafts:
                # A draft preempts nobody, and takes no other sequence's token, nor all that a new prompt could have.
                room = (len(sequence.blocks) + self.pool.free) * self._block_size - num_tokens
                spare = budget - (len(self.running) - index) - len(prompts)
                if len(self.queue.groups) > 1:
                    spare -= self._step_tokens // 8
                drafts = self._drafts(sequence, max(0, min(spare, sequence.max_length - num_tokens - 1, room)))
            stop = num_tokens + drafts
            if stop > len(sequence.blocks) * self._block_size and not self._grow(sequence, stop, scheduled):
                break
            self._add_chunk(scheduled, sequence, stop, drafts)
            budget -= stop - start
        self._tokens_left = budget
        return prompts

    def _schedule_prefills(self, scheduled: SchedulerOutput, prompts: list[Sequence], admitting: bool) -> None:
        """The shortest go first, but each leaves half of what remains of the step to those after it."""
        prompts.sort(key=lambda sequence: sequence.num_tokens - sequence.num_computed_tokens)
        for sequence in prompts:
            if admitting:
                with self._half_of_the_step():
                    self._start_waiting(scheduled, passing=sequence)
            if sequence is prompts[-1]:
                self._schedule_chunk(scheduled, sequence)
            else:
                with self._half_of_the_step():
                    self._schedule_chunk(scheduled, sequence)
        if admitting:
            self._start_waiting(scheduled)

    @contextmanager
    def _half_of_the_step(self) -> Iterator[None]:
        tokens, scored = self._tokens_left // 2, self._scored_left // 2
        self._tokens_left -= tokens
        self._scored_left -= scored
        yield
        self._tokens_left += tokens
        self._scored_left += scored

    def _start_waiting(self, scheduled: SchedulerOutput, passing: Sequence | None = None) -> None:
        """An unfinished prompt is passed only by a much shorter one. One of like length may share its prefix."""
        most_tokens = math.inf if passing is None else (passing.num_tokens - passing.num_computed_tokens) / 2
        while self._tokens_left and self._scored_left and self.queue.waiting and self._slots:
            sequence = self.queue.next()
            if (passing and passing.group is sequence.group) or not self._admit(scheduled, sequence, most_tokens):
                return
            self._schedule_chunk(scheduled, sequence)

    def _schedule_chunk(self, scheduled: SchedulerOutput, sequence: Sequence) -> None:
        """The sequence has had the blocks for it since it was admitted."""
        stop = min(sequence.num_tokens, sequence.num_computed_tokens + self._tokens_left)
        if sequence.next_logits_pos < sequence.num_tokens - 1:
            stop = min(stop, sequence.next_logits_pos + self._scored_left)
            self._scored_left -= max(0, stop - sequence.next_logits_pos)
        if stop > sequence.num_computed_tokens:
            self._tokens_left -= stop - sequence.num_computed_tokens
            self._add_chunk(scheduled, sequence, stop, drafts=0)

    def _add_chunk(self, scheduled: SchedulerOutput, sequence: Sequence, stop: int, drafts: int) -> None:
        start, num_tokens = sequence.num_computed_tokens, sequence.num_tokens
        num_logits = max(0, stop - sequence.next_logits_pos)
        scheduled.chunks.append(ScheduledChunk(sequence, start, stop, num_logits, drafts, num_tokens))
        sequence.num_computed_tokens = stop - drafts
        sequence.next_logits_pos = max(sequence.next_logits_pos, stop - drafts)
        if stop >= num_tokens:
            sequence.num_tokens += 1
        if sequence.cache_salt is not None:
            self._publish(sequence)

    def _make_room(self, scheduled: SchedulerOutput) -> None:
        """While the next sequence lacks a slot or blocks, take them from a group that has had more than its share."""
        while self.queue.waiting:
            sequence = self.queue.next()
            blocks = -(-sequence.num_tokens // self._block_size)
            if self._slots and blocks + len(self.running) <= self.pool.free:
                return
            siblings = sequence.group.running
            if siblings and siblings[-1].num_computed_tokens < siblings[-1].prompt_length:
                return  # it may share that prompt's blocks
            short = not siblings and sequence.group.turn < LONGEST_TURN
            budget = self._for_short if short else self._for_long
            while not self._admit(scheduled, sequence):
                if budget.exhausted or (victim := self._giving_way_to(sequence.group)) is None:
                    return
                computed, free = victim.num_computed_tokens, self.pool.free
                self._preempt(scheduled, victim, turn_is_over=True)
                # The prefix cache should keep all that is paused while that is a small part of the free blocks.
                room = self.pool.free * self._block_size
                likely_kept = victim.cache_salt is not None and budget.paused_tokens + computed < room / 4
                budget.charge(victim, computed, 0 if likely_kept else (self.pool.free - free) * self._block_size)

    def _giving_way_to(self, group: Group) -> Sequence | None:
        if not self.running:
            return None
        largest = max((each.group for each in self.running), key=lambda other: len(other.running))
        if len(largest.running) > len(group.running) + 1:
            return largest.running[-1]
        # A sequence that is about to end frees its place at no cost.
        if group.running or any(each.max_length - each.num_tokens <= group.turn for each in self.running):
            return None
        steps = _TURNS_BEFORE_GIVING_WAY * group.turn
        long_running = (
            each
            for each in self.running
            if min(self.queue.step - each.admitted_at, each.max_length - each.num_tokens) >= steps
        )
        return min(long_running, key=lambda each: each.admitted_at, default=None)

    def _interleave_groups(self) -> None:
        """Every group's first sequence comes before any group's second, and so on."""
        self._out_of_order = False
        if len(self.running) > 1 and any(len(each.group.running) > 1 for each in self.running):
            groups = {each.group for each in self.running}
            ranks = {each: rank for group in groups for rank, each in enumerate(group.running)}
            self.running.sort(key=ranks.__getitem__)

    def accept(self, sequence: Sequence, drafts: int) -> None:
        """This many draft tokens were right, so they are in the cache and the sequence is as much longer."""
        sequence.num_computed_tokens += drafts
        sequence.next_logits_pos += drafts
        sequence.num_tokens += drafts

    def remove(self, sequence: Sequence) -> None:
        """Its slot and blocks are free at once: a step that still uses them runs before any that reuses them."""
        self.queue.remove(sequence)
        if sequence.slot is not None:
            self._release(sequence)
        for budget in self._budgets:
            budget.settle(sequence, kept=math.inf)
            if not self.queue.groups:  # an idle engine starts afresh
                budget.earn(math.inf)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.pool.release(sequence.blocks)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.num_computed_tokens = None, 0
        sequence.blocks, sequence.block_hashes = [], []

    def _preempt(self, scheduled: SchedulerOutput, sequence: Sequence, turn_is_over: bool) -> None:
        """It has no chunk in this step. Later it computes again what the prefix cache has not kept."""
        self.queue.suspend(sequence, turn_is_over)
        self._release(sequence)
        self.preemptions += 1
        if sequence in scheduled.admitted:
            scheduled.admitted.remove(sequence)

    def _admit(self, scheduled: SchedulerOutput, sequence: Sequence, most_tokens: float = math.inf) -> bool:
        """Start it, if all its tokens fit and leave each running sequence a block to grow into.

        `most_tokens` is the most that it may have to compute.
        """
        # A sequence that was preempted may have a token that is still on its way back.
        if not self._slots or len(sequence.tokens) < sequence.num_tokens:
            return False
        blocks: list[int] = []
        hashes: list[bytes] = []
        while sequence.cache_salt is not None and len(hashes) < sequence.next_logits_pos // self._block_size:
            digest = self._next_hash(sequence, hashes)
            if (block := self.pool.share(digest)) is None:
                break
            blocks.append(block)
            hashes.append(digest)
        missing = -(-sequence.num_tokens // self._block_size) - len(blocks)
        uncached = sequence.num_tokens - len(blocks) * self._block_size
        if missing + len(self.running) > self.pool.free or uncached > most_tokens:
            self.pool.release(blocks)
            return False
        sequence.slot = self._slots.pop()
        sequence.block_hashes = hashes
        sequence.num_computed_tokens = len(blocks) * self._block_size
        sequence.blocks = blocks + [self.pool.take() for _ in range(missing)]
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        for budget in self._budgets:
            budget.settle(sequence, kept=sequence.num_computed_tokens)
        self.queue.start(sequence)
        self.running.append(sequence)
        self._out_of_order = True
        scheduled.admitted.append(sequence)
        return True

    def _grow(self, sequence: Sequence, length: int, scheduled: SchedulerOutput) -> bool:
        """When no block is free, the last of the running sequences gives up its own. That may be this one."""
        while len(sequence.blocks) * self._block_size < length:
            while not self.pool.free:
                last = self.running[-1]
                self._preempt(scheduled, last, turn_is_over=False)
                if last is sequence:
                    return False
            scheduled.grown.append((sequence, len(sequence.blocks)))
            sequence.blocks.append(self.pool.take())
        return True

    def _publish(self, sequence: Sequence) -> None:
        """Offer its full blocks, even to sequences in this same step: a layer stores all rows before any attends.

        The last position stays out, because a draft model may not have computed it yet.
        """
        full = (min(sequence.num_computed_tokens, len(sequence.tokens)) - 1) // self._block_size
        while len(sequence.block_hashes) < full:
            digest = self._next_hash(sequence, sequence.block_hashes)
            self.pool.publish(sequence.blocks[len(sequence.block_hashes)], digest)
            sequence.block_hashes.append(digest)

    def _next_hash(self, sequence: Sequence, hashes: list[bytes]) -> bytes:
        assert sequence.cache_salt is not None
        start = len(hashes) * self._block_size
        return block_hash(
            hashes[-1] if hashes else sequence.cache_salt, sequence.tokens[start : start + self._block_size]
        )
