"""An OpenAI-compatible HTTP server around the engine."""

from stoker.server.auth import check_key
from stoker.server.listening import bind, is_loopback
from stoker.server.running import Server
from stoker.server.settings import ServerSettings

__all__ = ["Server", "ServerSettings", "bind", "check_key", "is_loopback"]
