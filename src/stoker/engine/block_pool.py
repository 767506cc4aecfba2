"""Who holds each block of the cache, and which blocks can be found again by their tokens."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b


def block_hash(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all earlier ones. The hash is cryptographic because strangers share the cache."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block that nobody holds keeps its hash until it is needed, and the longest idle goes first."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._ref_counts = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, digest: bytes) -> int | None:
        """Hold the block with this hash, if there is one."""
        if (block := self._by_hash.get(digest)) is not None:
            self._idle.pop(block, None)
            self._ref_counts[block] += 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """The block is full, and will not be written again."""
        if self._by_hash.setdefault(digest, block) == block:
            self._hashes[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a sequence's end is of no use without its start, so it goes first
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._empty.append(block)
