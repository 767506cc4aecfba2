"""The clients of `latency.py`: a script that reads a job on stdin and prints what it timed.

While the clock runs it only notes what arrives and when, so that one process keeps up with a GPU.
"""

import json
import re
import socket
import sys
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from selectors import EVENT_READ, DefaultSelector
from typing import Any
from urllib.parse import urlsplit

_OK, _END = b"HTTP/1.1 200", b"\r\n0\r\n\r\n"


@dataclass
class Exchange:
    """One request, and each piece of its reply with the time at which it arrived."""

    request: bytes
    sent: float = 0.0
    times: list[float] = field(default_factory=list)
    reads: list[bytes] = field(default_factory=list)

    def receive(self, connection: socket.socket) -> bool:
        """Reads what has arrived, and returns whether the reply is now complete."""
        self.reads.append(connection.recv(2**16))
        self.times.append(time.perf_counter())
        if not self.reads[-1] or not _OK.startswith(self.reads[0][: len(_OK)]):
            connection.shutdown(socket.SHUT_WR)
            sys.exit((b"".join(self.reads) + connection.makefile("rb").read()).decode() or "The server hung up.")
        return b"".join(self.reads[-len(_END) :]).endswith(_END)

    def arrivals(self) -> Counter[float]:
        """How many events with tokens came at each time."""
        ends = list(accumulate(map(len, self.reads)))
        events = re.finditer(b'"finish_reason":', b"".join(self.reads))
        return Counter(self.times[bisect_left(ends, event.end())] for event in events)

    def tokens(self) -> int:
        reply = b"".join(self.reads)
        usage = re.search(rb'"completion_tokens":(\d+)', reply)
        if not usage:
            sys.exit(reply.rpartition(b"data: ")[2].decode())
        return int(usage[1])


def _send_all(connections: list[socket.socket], bodies: list[Any]) -> list[Exchange]:
    """Each connection sends its next request as soon as its last reply is complete."""
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
    exchanges = [Exchange((head % (len(body), body)).encode()) for body in map(json.dumps, bodies)]
    unsent, selector = iter(exchanges), DefaultSelector()

    def send_next(connection: socket.socket) -> None:
        exchange = next(unsent, None)
        if exchange:
            exchange.sent = time.perf_counter()
            connection.sendall(exchange.request)
            selector.register(connection, EVENT_READ, (connection, exchange))

    for connection in connections:
        send_next(connection)
    while selector.get_map():
        for key, _ in selector.select():
            connection, exchange = key.data
            if exchange.receive(connection):
                selector.unregister(connection)
                send_next(connection)
    return exchanges


def timings(exchanges: list[Exchange]) -> dict[str, Any]:
    tokens, first, between, pauses = 0, [], [], []
    for exchange in exchanges:
        tokens += exchange.tokens()
        arrivals = exchange.arrivals()
        first.append(min(arrivals) - exchange.sent)
        for earlier, later in pairwise(arrivals):
            pauses.append(later - earlier)
            between += [(later - earlier) / arrivals[later]] * arrivals[later]
    seconds = max(exchange.times[-1] for exchange in exchanges) - exchanges[0].sent
    return {"tokens": tokens, "seconds": seconds, "first": first, "between": between, "pauses": pauses}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    address = urlsplit(job["url"])
    clients = [socket.create_connection((address.hostname, address.port or 80)) for _ in range(job["concurrency"])]
    for client in clients:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    _send_all(clients[::-1], job["warm_up"])  # once the last is answered, all have been accepted
    print(json.dumps(timings(_send_all(clients, job["bodies"]))))
