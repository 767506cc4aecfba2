"""The loss on the replies of chats and pairs. Validation in training and `stoker eval` both take it from here."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.corpus.examples import features_of
from stoker.corpus.readers.serial import refuse_mostly_bad
from stoker.data.example_encoding import labelled
from stoker.data.packing import Examples
from stoker.data.shards import Tokens, TokenStream
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.records import Example
from stoker.scoring.text import Windows
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.extend_vocab import with_end_token
from stoker.tokenizer.replies import Labelled, for_chats


class ReplyWindows(Windows):
    """A window for each example, in which only the replies and their stop tokens are scored."""

    def __init__(self, examples: Examples, tokenizer: Tokenizer) -> None:
        super().__init__([], 0, tokenizer, 1)
        in_order = list(examples)
        longest_first = sorted(range(len(in_order)), key=lambda index: -len(in_order[index][0]))
        self._examples = [in_order[index] for index in longest_first]
        documents = examples.documents[longest_first].tolist()
        self._windows = [
            (int(ids[0]), targets, document) for (ids, targets), document in zip(self._examples, documents, strict=True)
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


class _InMemory(TokenStream):
    """Examples and then documents, as prepared data would hold them."""

    def __init__(self, examples: Sequence[Labelled], documents: Sequence[Labelled]) -> None:
        self._sequences, self._examples = [*examples, *documents], len(examples)
        self._ids = np.fromiter(chain.from_iterable(each.ids for each in self._sequences), np.int64)
        self._tokens = len(self._ids)

    def read(self, start: int, stop: int) -> Tokens:
        return self._ids[start:stop]

    def edges(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(len(each.ids) for each in self._sequences)])

    def replies(self) -> NDArray[np.int64]:
        starts = zip(self.edges(), self._sequences, strict=False)
        return np.array([start + edge for start, each in starts for reply in each.replies for edge in reply], np.int64)

    def is_text(self) -> NDArray[np.bool_]:
        return np.arange(len(self._sequences)) >= self._examples


def reply_windows(
    examples: Sequence[Example], documents: Sequence[str], own: Tokenizer, context: int, name: str
) -> ReplyWindows:
    """The examples are written as fine-tuning would write them for the model `name`, whose tokenizer is `own`."""
    features = {feature for example in examples for feature in features_of(example)}
    tokenizer = with_end_token(own)
    if "chats" in features:
        tokenizer = for_chats(own, tools="tools" in features, reasoning="reasoning" in features)
        if own.chat_template is None:
            log.info("%s has no chat template, so it gets the plain one that fine-tuning would give it.", name)

    sequences, problems = list[Labelled](), list[str]()
    for example in examples:
        try:
            sequences += labelled(example, tokenizer)
        except StokerError as error:
            problems.append(str(error))
    if problems:
        refuse_mostly_bad(len(problems), len(examples) - len(problems), problems[0])
        log.warning("Passed over %s for %s. The first: %s", plural(len(problems), "example"), name, problems[0])
    texts = [_document(text, tokenizer) for text in documents]

    if own.end_id is None:
        log.warning("%s has no end token, so only the text of each reply is scored, and not its end.", name)
        sequences, texts = ([_without(tokenizer.end_id, each) for each in kind] for kind in (sequences, texts))
    if any(max(each.ids) >= own.vocab_size for each in sequences):
        raise StokerError(
            f"The chats need characters that {name} lacks. Fine-tune it on them first, or give --format text."
        )

    fitted = Examples(_InMemory(sequences, texts), context, tokenizer.begin_id)
    if fitted.is_text.all():
        raise StokerError(
            f"In every example, the prompt alone fills the context of {context:,} tokens. Shorten them, or raise "
            "--context as far as the model allows."
        )
    if fitted.cut or fitted.left_out:
        log.warning(
            "The context of %s tokens is too short for some examples: %s are cut off in a reply, and %s left out.",
            *(f"{number:,}" for number in (context, fitted.cut, fitted.left_out)),
        )
    return ReplyWindows(fitted, tokenizer)


def _document(text: str, tokenizer: Tokenizer) -> Labelled:
    """All of it is scored but its first token, which is the begin token if there is one."""
    ids = [tokenizer.begin_id, *tokenizer.encode_array(text).tolist(), tokenizer.end_id]
    present = [token for token in ids if token is not None]
    return Labelled(present, [(1, len(present))])


def _without(token: int | None, sequence: Labelled) -> Labelled:
    places = np.cumsum([0, *(each != token for each in sequence.ids)]).tolist()
    replies = [(places[start], places[stop]) for start, stop in sequence.replies]
    return Labelled([each for each in sequence.ids if each != token], replies)
