"""Which tokens a base has never learnt, so that an adapter must train their rows too."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.replies import reply_endings

# As a share of how far a usual row lies from the mean. SmolLM2-135M's <|im_end|> lies 0.02 from its nearest row, and
# 0.2 after tuning; its <|endoftext|> lies 1.2 away.
_NEAR = 0.1
_CHUNK = 2**14  # rows


def untrained_tokens(used: Collection[int], tokenizer: Tokenizer, weights: Mapping[str, Tensor]) -> set[int]:
    """Those of the added tokens `used` that the base of this tokenizer and these weights may not have been trained on.

    A special token counts unless the base shows that it uses it, since training a row again does no harm.
    """
    untrained = (set(used) & tokenizer.special_ids) - _in_use(tokenizer)
    for name in ("embedding.weight", "head.weight"):
        if name in weights and (others := sorted(set(used) - untrained)):
            untrained |= _indistinct(others, weights[name])
    return untrained


def _in_use(tokenizer: Tokenizer) -> set[int]:
    """The tokens that part documents, and those of a chat model's own template."""
    known = set[int]()
    if tokenizer.begin_id is not None:  # or else it was trained on one long text, which never ended
        known |= {tokenizer.begin_id, *tokenizer.stop_ids}
    if not tokenizer.chat_template or tokenizer.end_id is None:
        return known
    try:
        is_chat_model = reply_endings(tokenizer)[0] in tokenizer.stop_ids  # a base model may have the template too
    except StokerError:
        return known
    if is_chat_model:
        conventions = tokenizer.chat_encoder.conventions
        written = tokenizer.chat_template + conventions.frame()
        known |= tokenizer.stop_ids | {token for token in tokenizer.special_ids if tokenizer.spelling(token) in written}
    return known


def _indistinct(tokens: list[int], table: Tensor) -> set[int]:
    """Tokens that never occur all get the same gradient, so their rows shrink to nothing or end up alike."""
    sample = table[:: 1 + len(table) // _CHUNK].float()
    usual = (sample - sample.mean(0)).norm(dim=1).median()
    rows = table[tokens].float()
    nearest = torch.cat([torch.cdist(rows, chunk.float()) for chunk in table.split(_CHUNK)], 1)
    nearest[range(len(tokens)), tokens] = rows.norm(dim=1)  # in place of a row's distance from itself
    return {token for token, near in zip(tokens, nearest.amin(1) <= _NEAR * usual, strict=True) if near}
