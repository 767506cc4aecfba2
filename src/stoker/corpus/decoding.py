"""From the bytes of a file or a web page to text."""

import codecs
import io
from collections.abc import Iterator, Sequence

import webencodings

from stoker.charsets import CODE_PAGES, UNICODE, guess_encoding
from stoker.corpus.unpacking import BLOCK, Damaged, Stream
from stoker.errors import StokerError
from stoker.messages import log


class NotText(StokerError):
    """A file that holds no text. It is an error if the user named it, and is skipped in a folder."""

    def __init__(self, message: str, reason: str = "empty") -> None:
        super().__init__(message)
        self.reason = reason  # as `show --dropped` gives it: "binary", "empty", "secret" and so on


def empty(label: str) -> NotText:
    return NotText(f"{label} is empty: it holds no text.")


def _encoding(data: bytes, label: str, code_pages: Sequence[str] = CODE_PAGES) -> str:
    encoding = guess_encoding(data, code_pages)
    if encoding is None:
        problem = f"{label} is a binary file, or text in an encoding that Stoker cannot tell."
        raise NotText(f"{problem} Save it as UTF-8 text, or leave it out.", "binary")
    return encoding


def _is_plain(data: bytes) -> bool:
    """ASCII reads the same in UTF-8 and in every code page, so it decides nothing."""
    return data.isascii() and b"\0" not in data


def read_text(stream: Stream) -> Iterator[str]:
    """The text in blocks, with every line end as a line feed and no byte-order mark."""
    label, encoding, lines, ended = stream.label, "", 0, False
    decoder, line_ends = codecs.getincrementaldecoder("ascii")(), io.IncrementalNewlineDecoder(None, translate=True)
    while not ended:
        try:
            data = stream.read(BLOCK)
            ended = not data
            if not encoding and not _is_plain(data):
                data += stream.read(2**13)  # its evidence may begin at its very end
                encoding = _encoding(data, label)
                decoder = codecs.getincrementaldecoder(encoding)()
                if encoding not in UNICODE:
                    message = "%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8."
                    log.warning(message, label, encoding)
            block = line_ends.decode(decoder.decode(data, ended), ended).replace("\ufeff", "")
        except NotText as error:
            raise (StokerError(str(error)) if lines else error) from None  # once it has begun, it cannot be skipped
        except UnicodeDecodeError as error:
            line = lines + 1 + error.object[: error.start].count(b"\n")
            raise StokerError(
                f"{label}, line {line}, is not valid {codecs.lookup(encoding).name}, as the rest is. "
                "The file is damaged or cut off, or mixes encodings. Repair that line, or save the file as UTF-8."
            ) from None
        except Damaged as error:
            raise error.after(label, "line", lines) from None
        lines += block.count("\n")
        if block:
            yield block


def joined_surrogates(text: str) -> str:
    """PDF and RTF write a character past U+FFFF as its two halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def decode_page(data: bytes, label: str, declared: list[str]) -> str:
    """A declared charset stands for all code pages. It may lose to UTF-8, since saving a page again leaves it."""
    known = (found.codec_info.name for found in map(webencodings.lookup, declared) if found)
    own = [name for name in known if not name.startswith(("utf", "x-", "replacement"))][:1]
    encoding = (own or ["ascii"])[0] if _is_plain(data) else _encoding(data, label, own or CODE_PAGES)
    return data.decode(encoding, "replace").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
