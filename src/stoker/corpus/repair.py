"""What is safe to do to anyone's text: undo a wrong decoding, and tell text from binary data."""

import re

# A first byte of UTF-8 and a following one, as Windows-1252 or Latin-1 shows them.
_MISREAD = re.compile("[Â-ô][\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]")
_PERHAPS = re.compile(rb"\xc3[\x82-\xb4][\xc2\xc5\xc6\xcb\xe2]")  # the same in UTF-8, and ten times as fast to find
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])  # without white space, backspace and escape
_BINARY_SHARE = 0.1


def repair(text: str) -> str:
    """Turns 'cafÃ©' back into 'café', with ftfy (Speer 2019), and drops byte-order marks."""
    if text.isascii():
        return text
    text = text.replace("\ufeff", "")
    if not _PERHAPS.search(text.encode()):
        return text
    from ftfy import TextFixerConfig, fix_encoding

    # ftfy knows other code pages too, and would take some correct Cyrillic for them. It only sees suspect lines.
    cautious = TextFixerConfig(fix_c1_controls=False)
    return "\n".join(fix_encoding(line, cautious) if _MISREAD.search(line) else line for line in text.split("\n"))


def is_binary(text: bytes) -> bool:
    """Whether much of it is control characters, or the mark of bytes that could not be decoded."""
    unreadable = len(text) - len(text.translate(None, _CONTROLS)) + 3 * text.count("\ufffd".encode())
    return unreadable > max(8, _BINARY_SHARE * len(text))
