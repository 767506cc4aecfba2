"""From bytes to text. Which encoding they are in is charset-normalizer's to say."""

import codecs
import io
import math
import re
from collections.abc import Iterator, Sequence

import webencodings
from charset_normalizer import CharsetMatch, from_bytes

from stoker.corpus.repair import is_binary
from stoker.corpus.unpacking import BLOCK, Damaged, Stream
from stoker.errors import StokerError
from stoker.messages import log

_UNICODE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "koi8_r", "cp866", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"]
_CODE_PAGES += ["cp874", "cp932", "euc_jp", "gb18030", "cp950", "cp949"]
# A short text fits many encodings, so the common ones start ahead. UTF-8 and a byte-order mark never fit by chance.
_PRIORS = {"utf_32": 101, "utf_8": 100, "utf_16": 100, "cp1252": 0.5}
# The library needs whole characters: about 8 KiB from just before the first that is more than ASCII.
_SAMPLE = re.compile(
    rb"""(?:[\x01-\x7f]{64}(?=[\x01-\x7f]{64}))*+ (
        .{1,8192}\Z
      | (?:.{4}){1024,2047} .{3} [\x00-\x2f]              # no character of several bytes goes on after such a byte
      | (?:..){4000,4096} (?![\x80-\xbf]|.?[\xdc-\xdf])  # nor, in UTF-8 or UTF-16, before any other than these
      | .{8000,8192} (?![\x80-\xbf])
    )""",
    re.DOTALL | re.VERBOSE,
)


class NotText(StokerError):
    """A file that holds no text. It is an error if the user named it, and is skipped in a folder."""

    def __init__(self, message: str, reason: str = "empty") -> None:
        super().__init__(message)
        self.reason = reason  # as `show --dropped` gives it: "binary", "empty", "secret" and so on


def empty(label: str) -> NotText:
    return NotText(f"{label} is empty: it holds no text.")


def _encoding(data: bytes, label: str, code_pages: Sequence[str] = _CODE_PAGES) -> str:
    def rank(match: CharsetMatch) -> tuple[bool, float, str]:
        name = max(match.could_be_from_charset, key=lambda name: _PRIORS.get(name, 0))
        score = match.chaos - match.coherence - _PRIORS.get(name, 0)
        return score > 0.5 or is_binary(match.output()), score, name

    sample = found[1] if (found := _SAMPLE.match(data)) else data
    matches = from_bytes(sample, threshold=math.inf, cp_isolation=[*_UNICODE, *code_pages], preemptive_behaviour=False)
    is_unreadable, _, name = min(map(rank, matches), default=(True, 0, ""))
    if (is_unreadable or name not in _UNICODE) and _is_broken_utf8(sample):
        return "utf_8"  # whose decoder then says where
    if is_unreadable:
        problem = f"{label} is a binary file, or text in an encoding that Stoker cannot tell."
        raise NotText(f"{problem} Save it as UTF-8 text, or leave it out.", "binary")
    return name


def _is_broken_utf8(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    return 0 < 4 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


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
                decoder = codecs.getincrementaldecoder(encoding := _encoding(data, label))()
                if encoding not in _UNICODE:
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
    known = (found.codec_info.name for name in declared if (found := webencodings.lookup(name)))
    own = [name for name in known if not name.startswith(("utf", "x-", "replacement"))][:1]
    encoding = (own or ["ascii"])[0] if _is_plain(data) else _encoding(data, label, own or _CODE_PAGES)
    return data.decode(encoding, "replace").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
