"""The sequences that the engine works on, the groups that share it, and the order in which they get their turns."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from stoker.engine.sampling import Sampling

# A turn is taken to last as long as the tokens that are asked for, up to this many, since most replies end early.
LONGEST_TURN = 32
_PROMPT_TOKENS_PER_STEP = 128  # how a prompt counts towards a turn


@dataclass(slots=True, eq=False)
class Group:
    """Sequences that have one share of the engine between them, such as all the choices of an HTTP request."""

    key: Hashable
    waiting_since: int  # the step
    turn: int = 0  # while none of it runs: the steps that its first sequence is expected to take, as a power of two
    waiting: deque["Sequence"] = field(default_factory=deque)
    running: list["Sequence"] = field(default_factory=list)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Sequence:
    """One completion of a request, as the scheduler sees it."""

    tokens: list[int]  # the prompt, and what has come back from the device
    prompt_length: int
    max_length: int  # at which it ends
    sampling: Sampling
    seed: int
    cache_salt: bytes | None  # it shares blocks with the sequences of this salt; None: with none
    num_tokens: int  # counts a token that the device has drawn and not yet handed back
    next_logits_pos: int  # the first position whose logits are still to be computed
    processes_logits: bool  # as its sampling does; a step reads this for every row
    group: Group
    num_computed_tokens: int = 0  # the positions that are in the cache, or will be when the planned steps have run
    num_cached_tokens: int | None = None  # those of its prompt that it found there at first
    slot: int | None = None
    admitted_at: int = 0  # the step
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # of its leading blocks, for the prefix cache


class FairQueue:
    """Says which waiting sequence is next: the first of the group that has the fewest running.

    Among groups with none running, it is the one that has waited longest for the length of its turn (highest response
    ratio next, Brinch Hansen 1971). So a short request passes long ones, and none waits for ever.
    """

    def __init__(self, step_tokens: int) -> None:
        self.groups: dict[Hashable, Group] = {}
        self.waiting = 0  # sequences
        self.step = 0
        self._prompt_tokens_per_step = min(step_tokens, _PROMPT_TOKENS_PER_STEP)
        # A group with waiting sequences is in one of these. Only the first of each turn's queue can be next.
        self._unserved: defaultdict[int, OrderedDict[Group, None]] = defaultdict(OrderedDict)
        self._served: dict[Group, None] = {}

    def group(self, key: Hashable) -> Group:
        """It lasts until its last sequence is removed."""
        if key not in self.groups:
            self.groups[key] = Group(key, self.step)
        return self.groups[key]

    def add(self, group: Group, sequences: Iterable[Sequence]) -> None:
        before = len(group.waiting)
        group.waiting.extend(sequences)
        self.waiting += len(group.waiting) - before
        if not before:
            self._enqueue(group, first=False)

    def next(self) -> Sequence:
        """There must be one."""
        if self._unserved:
            firsts = (next(iter(queue)) for queue in self._unserved.values())
            return max(firsts, key=lambda group: (self.step - group.waiting_since + 1) / group.turn).waiting[0]
        return min(self._served, key=lambda group: len(group.running)).waiting[0]

    def start(self, sequence: Sequence) -> None:
        """`sequence` is the one that was next."""
        group = sequence.group
        self._dequeue(group)
        group.running.append(group.waiting.popleft())
        self.waiting -= 1
        sequence.admitted_at = self.step
        self._enqueue(group, first=True)

    def suspend(self, sequence: Sequence, turn_is_over: bool) -> None:
        """It waits again, as the first of its group. If its turn is over, the group goes to the back."""
        group = sequence.group
        self._dequeue(group)
        group.running.remove(sequence)
        group.waiting.appendleft(sequence)
        self.waiting += 1
        if turn_is_over:
            group.waiting_since = self.step
        self._enqueue(group, first=not turn_is_over)

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence in group.running:
            self._dequeue(group)
            group.running.remove(sequence)
            self._enqueue(group, first=True)
        else:
            if len(group.waiting) == 1:
                self._dequeue(group)
            group.waiting.remove(sequence)
            self.waiting -= 1
        if not (group.running or group.waiting):
            del self.groups[group.key]

    def _enqueue(self, group: Group, first: bool) -> None:
        if group.waiting and group.running:
            self._served[group] = None
        elif group.waiting:
            sequence = group.waiting[0]
            steps = min(sequence.max_length - sequence.num_tokens, LONGEST_TURN)
            steps += sequence.num_tokens // self._prompt_tokens_per_step
            group.turn = 1 << max(0, steps.bit_length() - 1)
            self._unserved[group.turn][group] = None
            self._unserved[group.turn].move_to_end(group, last=not first)

    def _dequeue(self, group: Group) -> None:
        if group.waiting and group.running:
            del self._served[group]
        elif group.waiting:
            del self._unserved[group.turn][group]
            if not self._unserved[group.turn]:
                del self._unserved[group.turn]
