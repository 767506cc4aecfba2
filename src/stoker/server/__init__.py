"""An OpenAI-compatible HTTP server around the engine."""

from stoker.server.auth import check_key
from stoker.server.server import Server, bind, is_loopback
from stoker.server.settings import ServerSettings

__all__ = ["Server", "ServerSettings", "bind", "check_key", "is_loopback"]
