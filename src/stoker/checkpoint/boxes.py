"""The geometry of boxes: parts of a tensor that span a range of indices in each dimension."""

import math
from collections.abc import Iterable, Iterator, Sequence

Box = tuple[range, ...]


def box_at(at: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(range(start, start + size) for start, size in zip(at, shape, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(shape_of(box))


def spell(box: Box) -> str:
    return "[" + ",".join(f"{side.start}:{side.stop}" for side in box) + "]"


def whole(boxes: Sequence[Box]) -> Box:
    """The tensor that these are parts of. An empty shard may start past its end, so it does not count."""
    counted = [box for box in boxes if volume(box)] or boxes
    return tuple(range(max(side.stop for side in sides)) for sides in zip(*counted, strict=True))


def overlap(one: Box, other: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))


def within(part: Box, box: Box) -> tuple[slice, ...]:
    """The index of `part` in a tensor that holds `box`."""
    return tuple(slice(p.start - b.start, p.stop - b.start) for p, b in zip(part, box, strict=True))


def _around(part: Box, box: Box) -> Iterator[Box]:
    for axis, (inner, outer) in enumerate(zip(part, box, strict=True)):
        for side in (range(outer.start, inner.start), range(inner.stop, outer.stop)):
            if side:
                yield (*part[:axis], side, *box[axis + 1 :])


def cover(box: Box, sources: Iterable[Box]) -> list[tuple[int, Box]] | None:
    """Disjoint parts that make up `box`, each with the index of the first source that has it. None if some lack."""
    parts, gaps = [], [box] if volume(box) else []
    for index, source in enumerate(sources):
        left: list[Box] = []
        for gap in gaps:
            if volume(part := overlap(gap, source)):
                parts.append((index, part))
                left += _around(part, gap)
            else:
                left.append(gap)
        gaps = left
    return None if gaps else parts


def slabs(box: Box, most: int) -> Iterator[Box]:
    """Runs of rows, of at most `most` elements unless one row has more."""
    if not box:
        yield box
    elif volume(box):
        rows = max(1, most // volume(box[1:]))
        for start in range(0, len(box[0]), rows):
            yield (box[0][start : start + rows], *box[1:])
