"""`stoker serve`."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Option

from stoker.cli import options as shared
from stoker.cli.inference import open_engine
from stoker.messages import log, printable


def serve(
    model: shared.Model,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="STOKER_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model's name. Requests for another are then refused.")
    ] = None,
    draft: shared.Draft = None,
    chat_template: shared.ChatTemplate = None,
    max_queue: Annotated[str | None, Option(metavar="N", help="How many sequences may wait (1024).")] = None,
    max_body: Annotated[str | None, Option(metavar="BYTES", help="The size of the largest request (8M).")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server from a browser.")
    ] = None,
    device: shared.Device = None,
    precision: shared.Precision = None,
    kernels: shared.Kernels = None,
    assignments: shared.Assignments = None,
) -> None:
    """Serve a model through OpenAI's HTTP API, with a playground page."""
    from stoker.config import parse_assignment
    from stoker.server import Server, ServerSettings, bind, check_key, is_loopback

    assigned = dict(map(parse_assignment, assignments or []))
    server_keys = [key for key in assigned if key.startswith("server.")]
    server_settings = {key.removeprefix("server."): assigned.pop(key) for key in server_keys}
    flags = shared.given(name=name, max_queue=max_queue, max_body=max_body, allow_origins=allow_origin or None)
    settings = ServerSettings.parse(flags | server_settings, "server.")
    check_key(api_key)

    _on_signals(_begin_to_stop)
    with bind(host, port) as listener, suppress(KeyboardInterrupt):
        if api_key is None and not is_loopback(listener):
            log.warning("Anyone who can reach this machine can use the model. Set --api-key or STOKER_API_KEY.")
        engine = open_engine(
            model, draft, assigned, True, chat_template, device=device, precision=precision, kernels=kernels
        )
        _allow_many_connections()
        with Server(engine, listener, settings, name=_default_name(model), api_key=api_key) as server:
            print(printable(f"Serving {server.name} at {server.url}"), flush=True)
            log.info("Open that address for the playground, or give %s/v1 to a client. Ctrl-C stops.", server.url)
            try:
                server.wait()
            except KeyboardInterrupt:
                log.info("Stopping. Running requests have %g s, and Ctrl-C again ends them now.", settings.grace)
            else:
                raise RuntimeError("The HTTP server ended by itself.")


def _on_signals(act: Callable[[], NoReturn]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts its background jobs with the first ignored
        signal.signal(number, lambda *_: act())


def _begin_to_stop() -> NoReturn:
    """A second signal skips Python's own exit, which would abort while the engine's thread is inside PyTorch."""
    _on_signals(lambda: os._exit(0))
    raise KeyboardInterrupt


def _default_name(model: str) -> str:
    """A hub name in full, and a folder without the path to it, which is no business of the clients."""
    path = Path(model).expanduser()
    return path.resolve().name.encode(errors="replace").decode() if path.exists() else model


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit is no larger than the queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
