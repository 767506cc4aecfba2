"""The messages of a chat, and the plain transcript that a model without a template reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.errors import StokerError

# As transformers has them: role and content, and perhaps name, reasoning_content, tool_calls and tool_call_id.
# A call is {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}, and may lack the id.
Message = dict[str, Any]
Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}

ROLES = ("system", "user", "assistant")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TRANSCRIPT_STOPS = ("\n\nUser:", "\nUser:", "\n\nAssistant:", "\nAssistant:")


def checked(messages: Sequence[Mapping[str, Any]], roles: Sequence[str] = ROLES) -> list[Message]:
    """Copies that hold only valid text, with `developer` as `system`. A field that is None is left out."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise StokerError("A chat is a list of messages, each with a role and content.")
    if not messages:
        raise StokerError("The chat has no messages. Give at least one.")
    return [_checked(message, f"messages[{i}]", roles) for i, message in enumerate(messages)]


def checked_tools(tools: Sequence[Tool] | None) -> list[Tool] | None:
    """None if there are none, since some templates take an empty list for an offer of tools."""
    if not tools:
        return None
    return _checked_functions(tools, "tools")


def _checked(message: Mapping[str, Any], where: str, roles: Sequence[str]) -> Message:
    if not isinstance(message, Mapping):
        raise StokerError(f"{where} is not a mapping with a role and content.")
    fields = {key: value for key, value in message.items() if value is not None}
    if calls := fields.pop("tool_calls", None):
        fields.setdefault("content", "")
    for key in ("role", "content"):
        if key not in fields:
            raise StokerError(f"{where} has no {key}.")
    for key, value in fields.items():
        if not isinstance(value, str):
            raise StokerError(f"{where}.{key} must be text, not {type(value).__name__}.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise StokerError(f"{where}.{key} is not valid Unicode at character {error.start + 1}.") from None
    if fields["role"] == "developer":
        fields["role"] = "system"
    if fields["role"] not in roles:
        raise StokerError(f"{where} has the role {fields['role'][:40]!r}. This model knows: {', '.join(roles)}.")
    reasonings = [fields.pop(key) for key in REASONING_KEYS if key in fields]
    if reasoning := next((text for text in reasonings if text.strip()), None):
        fields["reasoning_content"] = reasoning
    if calls:
        fields["tool_calls"] = _checked_functions(calls, f"{where}.tool_calls")
        if not all(isinstance(call["function"].get("arguments"), dict) for call in calls):
            raise StokerError(f"Each of {where}.tool_calls needs its arguments as an object.")
    return fields


def _checked_functions(entries: Any, where: str) -> list[dict[str, Any]]:
    """Schemas and calls have the same outline."""
    if not isinstance(entries, list | tuple):
        raise StokerError(f"{where} must be a list, not {type(entries).__name__}.")
    for i, entry in enumerate(entries):
        function = entry.get("function") if isinstance(entry, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise StokerError(f"{where}[{i}] has no function with a name.")
    try:
        json.dumps(entries, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        raise StokerError(f"{where} must hold only JSON values and valid Unicode.") from None
    return list(entries)


def transcript(messages: Sequence[Message], reply: bool, tools: Sequence[Tool] | None = None) -> str:
    if tools or any("tool_calls" in message for message in messages):
        raise StokerError("The model has no chat template, so it has no place for tools. Give --chat-template.")
    # A reply comes with the space that follows the colon, and must not gain another when it is sent back.
    turns = [f"{message['role'].title()}: {message['content'].removeprefix(' ')}" for message in messages]
    return "\n\n".join([*turns, "Assistant:"] if reply else turns)
