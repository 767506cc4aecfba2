"""The listening socket. It is bound before the model loads, and accepts nobody until the server is ready."""

import errno
import ipaddress
import socket
import sys
from typing import Any

from stoker.errors import StokerError


def bind(host: str, port: int) -> socket.socket:
    """Claim a port. Port 0 takes any that is free."""
    if not 0 <= port < 2**16:
        raise StokerError(f"There is no port {port}. Give --port a number up to 65535, or 0 for any free one.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StokerError(f"Cannot find the host '{host}'. Give --host an address such as 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # every client tries IPv4
    listener = socket.socket(family)
    try:
        _claim(listener, address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise StokerError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise StokerError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None
    return listener


def _claim(listener: socket.socket, address: tuple[Any, ...]) -> None:
    """Reuse lets a restarted server take its port at once. It comes second, as it lets two that load share a port."""
    try:
        listener.bind(address)
    except OSError:
        _allow_reuse(listener)
        listener.bind(address)


def _allow_reuse(listener: socket.socket) -> None:
    if sys.platform != "win32":  # where it would take the port from a live server
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)


def listen(listener: socket.socket) -> None:
    _allow_reuse(listener)
    listener.listen(socket.SOMAXCONN)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
