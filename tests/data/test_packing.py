"""Documents of plain text that share a stream with examples."""

import random

import numpy as np
import pytest

from stoker.data.packing import Examples, PackedRows
from stoker.data.shards import TokenStream, write_stream


def mixed_stream(folder, items):
    """`items` are (is_text, length). Each token's id is its place in the stream."""
    edges = np.cumsum([0] + [length for _, length in items]).tolist()
    entry = write_stream(folder, "train", [(edges[:-1], np.arange(edges[-1]))], 2**16)
    replies, text = [], []
    for (is_text, _), start, stop in zip(items, edges, edges[1:], strict=False):
        replies += [start + (1 if is_text else 3), stop]
        if is_text:
            text.append([start, stop])
    np.array(replies, "<i8").tofile(folder / "replies.bin")
    stream = TokenStream(folder, entry | {"bytes": 1, "replies": "replies.bin", "text": text})
    return stream, [
        token for start, stop in zip(replies[::2], replies[1::2], strict=True) for token in range(start, stop)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_each_token_of_a_document_is_a_target_once_in_a_pass(tmp_path, seed):
    draw, context = random.Random(seed), 16
    items = [(True, length) for length in (2, 16, 17, 18, 33, 34, draw.randint(50, 400))]
    items += [(False, draw.randint(4, 12)) for _ in range(9)]
    draw.shuffle(items)
    stream, expected = mixed_stream(tmp_path, items)
    examples = Examples(stream, context)
    assert (examples.cut, examples.left_out) == (0, 0)
    assert examples.longest == max(length for is_text, length in items if not is_text) - 1
    rows = PackedRows(examples, context, seed)
    tokens, targets, *_ = rows.rows(0, rows.tokens // context)
    assert sorted(targets[targets >= 0]) == expected
    assert (targets == tokens + 1)[targets >= 0].all()


def test_only_pieces_of_documents_start_from_the_begin_token(tmp_path):
    stream, _ = mixed_stream(tmp_path, [(False, 5), (True, 20), (False, 30)])
    examples = Examples(stream, 8, begin=999)
    assert [ids[0] for ids, _ in examples] == [0, 999, 999, 999, 25]
    assert examples.cut == 1
