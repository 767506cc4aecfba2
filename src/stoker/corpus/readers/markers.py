"""Text that was written out for a model already: documents between end markers, and chats in the model's template."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from stoker.corpus.readers.raw import Document, Item, Raw
from stoker.records import Example
from stoker.tokenizer.definition import SEPARATOR
from stoker.tokenizer.messages import Message

# The messages of a text that is wholly a chat in the template, and whether it ends by asking for a reply.
ChatParser = Callable[[str], tuple[list[Message], bool] | None]


@dataclass(frozen=True)
class Markers:
    separators: tuple[str, ...] = (SEPARATOR,)  # the spellings of the begin and end tokens
    parse_chat: ChatParser | None = None

    @cached_property
    def _between_documents(self) -> re.Pattern[str]:
        """A marker separates where it stands between sentences or lines. One that is quoted in a sentence does not."""
        one = "|".join(map(re.escape, self.separators))
        run = rf"(?:{one})(?:\s*(?:{one}))*+"
        return re.compile(
            rf"""^[ \t]*{run}(?:[ \t]*$|(?=[^\s.,;:)'"`])|[ ](?=[A-Z]))     # it opens a line
            | (?:(?<=[^\s'"`(=])|(?<=[.!?]['"])|(?<=[.!?][ ])){run}[ \t]*$  # it ends one
            | (?:(?<=[.!?。])|(?<=[.!?]['"]))[ ]?{run}(?=[ ]?["“]?[^\W\d_a-z])""",
            re.MULTILINE | re.VERBOSE,
        )

    def _split(self, text: str) -> list[str]:
        return self._between_documents.split(text) if any(marker in text for marker in self.separators) else [text]

    def apply(self, item: Item) -> Iterator[Item]:
        if isinstance(item, Example):
            yield self._as_chat(item)
        elif not isinstance(item, Document) or item.piece is not None:
            yield item
        elif chat := self._chat(item):
            yield chat
        elif len(parts := self._split(item.text)) == 1:
            yield item
        else:
            texts = [text for part in parts if (text := _trimmed(part))] or [""]
            for number, text in enumerate(texts, 1):
                document = Document(f"{item.id}#{number}" if len(texts) > 1 else item.id, text)
                yield self._chat(document) or document

    def _chat(self, document: Document) -> Example | None:
        if not (found := self.parse_chat and self.parse_chat(document.text)):
            return None
        replies = [at for at, message in enumerate(found[0]) if at and message["role"] == "assistant"]
        return Example(document.id, found[0], replies) if replies else None

    def _as_chat(self, example: Example) -> Example:
        """A pair whose prompt is in the template, up to where the reply begins, is that chat."""
        if not self.parse_chat or len(example.messages) != 2 or not example.replies:
            return example
        prompt, reply = example.messages
        if not (asked := self.parse_chat(prompt["content"])):
            return example
        # The prompt may have opened the reasoning, or have left the reply's own opening to it.
        whole = self.parse_chat(prompt["content"] + reply["content"])
        if whole and len(whole[0]) == len(asked[0]) + 1 and len(reply) == 2:
            messages = whole[0]
        elif asked[0][-1]["role"] != "assistant":
            messages = [*asked[0], reply]
        else:
            return example
        return replace(example, messages=messages, replies=[len(messages) - 1], plain=False)

    def separate_pieces(self, raws: Iterable[Raw]) -> Iterator[Raw]:
        """A large text comes in pieces, which are cut again at its markers. What follows the last waits for more."""
        name, held, number, piece = "", "", 0, 0

        def part(text: str, ends: bool) -> Iterator[Raw]:
            if text.strip():
                place = None if ends and not piece else piece
                yield Raw("text", text, {"id": f"{name}#{number + 1}" if number or not piece else name, "piece": place})

        for raw in raws:
            if raw.kind != "text" or not raw.meta["piece"]:
                yield from part(_trimmed(held), ends=True)
                name, held, number, piece = raw.meta.get("id", ""), "", 0, 0
            if raw.kind != "text" or raw.meta["piece"] is None:
                yield raw
                continue
            *ended, rest = self._split(held + raw.payload)
            for text in ended:
                yield from part(text.rstrip() if piece else _trimmed(text), ends=True)
                number, piece = number + bool(piece or text.strip()), 0
            held = rest if ended else ""
            if not ended:
                yield Raw("text", rest, {"id": f"{name}#{number + 1}" if number else name, "piece": piece})
                piece += 1
        yield from part(_trimmed(held), ends=True)


def _trimmed(text: str) -> str:
    """The blank lines around a marker belong to it. Indentation does not."""
    return text.rstrip().lstrip("\n").removeprefix(" ") if text.strip() else ""
