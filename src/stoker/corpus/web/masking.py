"""Replace e-mail addresses and public IP addresses with ones that are reserved for examples."""

import ipaddress
import re
from collections.abc import Callable

EMAIL, IPV4, IPV6 = "email@example.com", "192.0.2.1", "2001:db8::1"

# Every repeat is bounded, so that matching takes linear time. The alphabet is Latin, because an address may
# touch the words around it in a script without spaces.
_ALPHANUMERIC = "A-Za-z0-9À-ÖØ-öø-ɏ"
_EMAIL = re.compile(
    rf"(?<![{_ALPHANUMERIC}])[{_ALPHANUMERIC}](?:[{_ALPHANUMERIC}_%+-]|[.'](?=[{_ALPHANUMERIC}])){{0,63}}+"
    rf"@(?:[{_ALPHANUMERIC}-]{{1,63}}+\.){{1,8}}(?P<ending>[A-Za-z]{{2,24}}+)(?![0-9])"
)
_IPV4 = re.compile(r"(?<!\w)(?<!\w\.)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\w)", re.ASCII)
_IPV6 = re.compile(
    r"(?<!\w)(?<![0-9a-f]{4}:)[23][0-9a-f]{3}(?::{1,2}[0-9a-f]{1,4}){2,7}(?!\w|[:.]\w)", re.ASCII | re.IGNORECASE
)
# These begin with a literal, which makes them many times quicker to search for.
_MAYBE_IPV4 = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]")
_MAYBE_IPV6 = re.compile(r":[0-9a-fA-F]{1,4}:")

_FILE_ENDINGS = frozenset(["png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css", "html", "service"])
_EXAMPLE_HOSTS = ("@example.com", "@example.org", "@example.net")
_CONTEXT = 40
_NUMBERING = re.compile(
    r"(?:\b(?:v|ver|versions?|releases?|build|rev|revision|firmware|kernel|update|patch|"
    r"sections?|sec|chapter|clause|paragraph|table|figure)\b\W{0,3}|§ ?|[=<>~]= ?|[a-z]-)\Z",
    re.IGNORECASE,
)
_NETWORKING = re.compile(
    r"\b(?:ips?|ipv4|inet|addr|address|addresses|dns|host|(?:name)?servers?|gateway|proxy|ping|ssh)\b|://\Z|@\Z",
    re.IGNORECASE | re.ASCII,
)
_PORT = re.compile(r":[0-9]{2}")


def mask_addresses(text: str) -> tuple[str, dict[str, int]]:
    """Mask the two kinds of address that Penedo et al. 2024 do, and count them."""
    emails = old = new = 0
    if "@" in text:
        text, emails = _replace(text, _EMAIL, _is_email, EMAIL)
    if _MAYBE_IPV4.search(text):
        text, old = _replace(text, _IPV4, _is_ipv4, IPV4)
    if _MAYBE_IPV6.search(text):
        text, new = _replace(text, _IPV6, _is_public, IPV6)
    return text, {"masked e-mail addresses": emails, "masked IP addresses": old + new}


def _replace(
    text: str, pattern: re.Pattern[str], accept: Callable[[re.Match[str]], bool], mask: str
) -> tuple[str, int]:
    parts, done = [], 0
    for match in filter(accept, pattern.finditer(text)):
        parts.append(text[done : match.start()])
        done = match.end()
    return mask.join([*parts, text[done:]]), len(parts)


def _is_email(match: re.Match[str]) -> bool:
    address = match[0].lower()
    return not (
        match["ending"].lower() in _FILE_ENDINGS or address.startswith("git@") or address.endswith(_EXAMPLE_HOSTS)
    )


def _is_public(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    return address.is_global and not address.is_multicast


def _is_ipv4(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - _CONTEXT) : match.start()]
    if not _is_public(match) or _NUMBERING.search(before):
        return False
    first, second, _, last = map(int, match[0].split("."))
    # Versions and section numbers begin with small numbers or end in zero. Few hosts do, so those need a sign.
    if (first < 20 and second < 20) or last == 0:
        return bool(_NETWORKING.search(before) or _PORT.match(match.string, match.end()))
    return True
