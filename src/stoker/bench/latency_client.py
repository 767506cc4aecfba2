"""The clients of `latency.py`: a script that reads a plan on stdin and prints what it timed.

It parses as little as it can, so that one process keeps up with a GPU.
"""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit


@dataclass
class Timings:
    first: list[float] = field(default_factory=list)
    between: list[float] = field(default_factory=list)
    tokens: int = 0
    seconds: float = 0.0


async def _client(url: str, bodies: Iterator[bytes], timings: Timings) -> None:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    for body in bodies:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
        sent = time.perf_counter()
        writer.write(head.encode() + body)
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            sys.exit((await reader.read(4096)).decode())
        arrivals, last = [], b""
        while size := int(await reader.readline(), 16):  # HTTP's chunks, each of whole events
            last = await reader.readexactly(size + 2)
            arrivals += [time.perf_counter()] * last.count(b'"finish_reason":')
        await reader.readline()
        if b"data: [DONE]" not in last:
            sys.exit(last.decode())
        timings.tokens += json.loads(last.split(b"\n")[0].removeprefix(b"data: "))["usage"]["completion_tokens"]
        timings.first.append(arrivals[0] - sent)
        timings.between += [later - earlier for earlier, later in pairwise(arrivals)]
    writer.close()


async def _drive(url: str, bodies: list[Any], concurrency: int) -> Timings:
    timings, shared = Timings(), iter([json.dumps(body).encode() for body in bodies])
    start = time.perf_counter()
    await asyncio.gather(*(_client(url, shared, timings) for _ in range(concurrency)))
    timings.seconds = time.perf_counter() - start
    return timings


if __name__ == "__main__":
    plan = json.load(sys.stdin)
    asyncio.run(_drive(plan["url"], plan["warm_up"], plan["concurrency"]))
    print(json.dumps(asdict(asyncio.run(_drive(plan["url"], plan["bodies"], plan["concurrency"])))))
