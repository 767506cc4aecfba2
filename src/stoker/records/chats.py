"""The turns and tools of a chat, from the layouts that people save into the one that chat templates read."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.records import names
from stoker.records.fields import BadRecord, Row, holds_content, repeats, two_ways
from stoker.records.labels import says_to_learn
from stoker.records.names import key_of
from stoker.records.values import as_text, is_blank, parsed, well_formed
from stoker.tokenizer.messages import Message, Tool

NOT_TEXT = "not only text"  # the reason for dropping a chat about a picture or a sound

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", "chatbot", "bard", "bing"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["toolresponse", "toolresult", "functionresponse", "functioncalloutput"], "tool"),
    **dict.fromkeys(["functioncall", "toolcall"], "call"),
    **dict.fromkeys(["reasoning", "thinking", "thought"], "reasoning"),
}
_ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance", "output", "refusal")
_CALL_KEYS = ("toolcalls", "functioncall", "functioncalls", "toolcall")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PART_TYPE = re.compile(
    r"(input_|output_|redacted_)?(text|refusal|thinking|reasoning|image|audio|video|file|document)(_url)?"
    r"|tool_(use|call|result)|function_call"
)
_BARE_PART = {
    "text",
    "thought",
    "functioncall",
    "functionresponse",
    "inlinedata",
    "filedata",
    "image",
    "audio",
    "video",
}
_PAIRED = (("user", "human", *names.QUESTION, "input"), ("assistant", *names.RESPONSE, "answer"))


@dataclass
class Turn:
    message: Message
    learn: bool = True
    tools: Sequence[Tool] = ()  # some layouts keep them on the system message


def is_chat(value: Any, by_name: bool = False) -> bool:
    """Whether a value is a list of messages. Under a name such as `messages`, one known role is enough."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    if by_name and "role" in value[0]:
        return True
    known = [_role(fields) in _ROLES or _pair_keys(fields) is not None for fields in map(_by_key, value[:8])]
    if by_name:
        return any(known)
    return all(known) and not _pair_keys(_by_key(value[0]))


def read_turns(saved: list[Any], row: Row) -> list[Turn]:
    """Reasoning and calls that were saved as turns of their own join the assistant's message."""
    turns: list[Turn] = []
    for number, item in enumerate(saved, 1):
        if _is_finished(item):
            found = [(item["role"], Turn({"role": item["role"], "content": well_formed(item["content"])}))]
        else:
            found = list(_read_turn(item, f"{row.where}, message {number},", row))
        for role, turn in found:
            last = turns[-1] if turns and turns[-1].message["role"] == "assistant" else None
            only_thought = last and not last.message["content"] and "tool_calls" not in last.message
            if last and (role == "call" or (only_thought and "reasoning_content" in last.message and role != "user")):
                _join(last, turn)
            else:
                turns.append(turn)
    return turns


def _is_finished(item: Any) -> bool:
    """Most messages are in the form that templates read already."""
    is_bare = isinstance(item, dict) and len(item) == 2 and isinstance(item.get("content"), str)
    return is_bare and item.get("role") in ("system", "user", "assistant")


def _join(turn: Turn, more: Turn) -> None:
    for key in ("content", "reasoning_content"):
        if more.message.get(key):
            turn.message[key] = "\n".join(filter(None, [turn.message.get(key), more.message[key]]))
    if "tool_calls" in more.message:
        turn.message["tool_calls"] = turn.message.get("tool_calls", []) + more.message["tool_calls"]
    turn.learn &= more.learn


def _by_key(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        return {}
    return {key_of(name): value for name, value in item.items() if value is not None}


def _role(fields: Mapping[str, Any]) -> str | None:
    role = next((fields[key] for key in _ROLE_KEYS if key in fields), None)
    if isinstance(role, dict):
        role = role.get("role")
    return None if role is None else key_of(str(role))


def _pair_keys(fields: Mapping[str, Any]) -> tuple[str, str] | None:
    """Some layouts keep a question and its answer in one object."""
    prompt, reply = (next((key for key in keys if key in fields), None) for keys in _PAIRED)
    return (prompt, reply) if prompt and reply and _role(fields) not in _ROLES else None


def _read_turn(item: Any, where: str, row: Row) -> Iterator[tuple[str, Turn]]:
    """Each turn with the role that it was saved under. One item may hold several, as a message of results does."""
    if not isinstance(item, dict):
        raise BadRecord(f"{where} is not an object with a role and content.")
    fields = _by_key(item)
    for key in row.reading.ignored_keys:
        fields.pop(key, None)
    for key, role in row.reading.given.items():
        if key in fields:
            fields[role] = fields.pop(key)
    if any(not is_blank(fields[key]) for key in names.MEDIA if key in fields):
        raise _not_text(where, "a picture or a sound")
    kept = {name: value for name, value in item.items() if key_of(name) not in row.reading.ignored_keys}
    learn = says_to_learn({row.reading.given.get(key_of(name), name): value for name, value in kept.items()})
    tools = [tool for key in names.TOOLS if key in fields for tool in read_tools(parsed(fields.pop(key)), row)]
    if pair := _pair_keys(fields):
        roles = zip(("system", "user", "assistant"), ("system", *pair), strict=True)
        messages = [{"role": role, "content": as_text(fields.pop(key, ""))} for role, key in roles]
        messages, role = messages[0 if messages[0]["content"] else 1 :], "user"
    else:
        role = _known_role(fields, where)
        messages = _messages(role, fields, where, row.schema.pads_nulls)
    if messages[-1]["role"] != "assistant":
        contexts = [as_text(fields.pop(key)) for key in names.CONTEXT if key in fields and not is_blank(fields[key])]
        messages[-1]["content"] = "\n\n".join([messages[-1]["content"], *contexts])
    for name in item:
        if (key := key_of(name)) in fields and _is_unread(name, fields[key], messages):
            fitting = "reasoning" if messages[-1]["role"] == "assistant" else "context"
            raise two_ways(where.rstrip(","), name, "has text beside the message's content", [fitting])
    for message in messages:
        yield role, Turn(message, learn, tools)


def _is_unread(name: str, value: Any, messages: list[Message]) -> bool:
    if not isinstance(value, str | list | dict) or is_blank(value) or key_of(name) in _ROLE_KEYS:
        return False
    # Taken twice, it is judged as a value that does not vary, which has to be more than a few words.
    return holds_content(name, [value, value]) and not repeats(value, json.dumps(messages, ensure_ascii=False))


def _known_role(fields: dict[str, Any], where: str) -> str:
    if (role := _role(fields)) in _ROLES:
        is_analysis = fields.get("channel") == "analysis" and _ROLES[role] == "assistant"  # as gpt-oss writes them
        return "reasoning" if is_analysis else _ROLES[role]
    problem = "has no role" if role is None else f"has the unknown role {well_formed(role)[:40]!r}"
    raise BadRecord(f"{where} {problem}. The roles are system, user, assistant and tool.")


def _messages(role: str, fields: dict[str, Any], where: str, pads_nulls: bool) -> list[Message]:
    """It takes what it uses out of `fields`."""
    keys = [key for key in _CONTENT_KEYS if key in fields]
    content = fields.pop(next((key for key in keys if not is_blank(fields[key])), keys[0])) if keys else None
    if role == "call":
        saved = parsed(content) if content else {key: fields.pop(key) for key in [*fields] if key not in _ROLE_KEYS}
        return [{"role": "assistant", "content": "", "tool_calls": read_calls(saved, where, pads_nulls)}]
    parts = _Parts(content, where, pads_nulls, is_result=role == "tool")
    for key in names.REASONING:
        thought = fields.pop(key, None)
        if not is_blank(thought) and holds_content(key, [thought]) and as_text(thought) not in parts.thoughts:
            parts.thoughts.append(as_text(thought))
    for key in _CALL_KEYS:
        if key in fields and not is_blank(saved := parsed(fields.pop(key))):
            parts.calls += read_calls(saved, where, pads_nulls)
    if role == "reasoning":
        role, parts.texts, parts.thoughts = "assistant", [], parts.thoughts + parts.texts
    if content is None and not (parts.calls or parts.thoughts):
        raise BadRecord(f"{where} has no content.")
    if role != "assistant" and (parts.calls or parts.thoughts):
        raise BadRecord(f"{where} has calls or reasoning, which only the assistant's messages can have.")
    message: Message = {"role": role, "content": "\n".join(parts.texts)}
    extras = {
        "name": as_text(fields.pop("name", "")),
        "reasoning_content": "\n".join(parts.thoughts),
        "tool_calls": parts.calls,
        "tool_call_id": as_text(fields.pop("toolcallid", None) or fields.pop("callid", "")),
    }
    message |= {key: value for key, value in extras.items() if value}
    return parts.results if parts.results and not parts.texts else [*parts.results, message]


class _Parts:
    """Content as OpenAI, Anthropic and Gemini write it: a text, or a list of typed parts."""

    def __init__(self, content: Any, where: str, pads_nulls: bool, is_result: bool = False) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.results: list[Message] = []
        self._where, self._pads_nulls = where, pads_nulls
        if isinstance(content, dict) and "parts" in content:
            content = content["parts"]
        if is_parts(content) and not (is_result and any(part.get("type") != "text" for part in content)):
            for part in content:
                self._add({key: value for key, value in part.items() if value is not None})
        elif content is not None:
            self.texts.append(as_text(content))

    def _add(self, part: dict[str, Any]) -> None:
        kind, fields = part.get("type", "text"), _by_key(part)
        text = next((as_text(part[key]) for key in ("text", "value", "content", str(kind)) if key in part), None)
        if kind in ("tool_use", "tool_call", "function_call") or "functioncall" in fields:
            self.calls += read_calls(fields.get("functioncall") or parsed(text) or part, self._where, self._pads_nulls)
        elif kind == "tool_result" or "functionresponse" in fields:
            result = fields.get("functionresponse", part)
            result = result if isinstance(result, dict) else {"response": result}
            inner = _Parts(result.get("response", result.get("content")), self._where, False, is_result=True)
            known = {"tool_call_id": result.get("tool_use_id"), "name": result.get("name")}
            self.results.append(
                {"role": "tool", "content": "\n".join(inner.texts)} | {k: as_text(v) for k, v in known.items() if v}
            )
        elif text is not None and (kind in ("thinking", "reasoning") or part.get("thought") is True):
            self.thoughts.append(text)
        elif text is not None and kind in _TEXT_PARTS:
            self.texts.append(text)
        elif kind != "redacted_thinking":
            raise _not_text(self._where, f"a part of the type {well_formed(str(kind))[:40]!r}")


def is_parts(value: Any) -> bool:
    """Whether a list is content in parts, and not data such as a tool returns."""
    if not isinstance(value, list) or not value or not all(isinstance(part, dict) for part in value):
        return False
    return all(_PART_TYPE.fullmatch(str(part.get("type"))) or _by_key(part).keys() <= _BARE_PART for part in value)


def parts_text(parts: list[Any], where: str) -> str:
    return "\n".join(_Parts(parts, where, pads_nulls=False).texts)


def _not_text(where: str, what: str) -> BadRecord:
    return BadRecord(f"{where} has {what}, and a language model reads only text. Remove it, or the chat.", NOT_TEXT)


def read_calls(saved: Any, where: str, pads_nulls: bool) -> list[dict[str, Any]]:
    calls = []
    for call in saved if isinstance(saved, list) else [saved]:
        call = parsed(call)
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord(f"{where} has a tool call that names no function.")
        given: Any = next((function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))), {})
        arguments = parsed(given)
        if not isinstance(arguments, dict):
            raise BadRecord(f"{where} has a tool call whose arguments are not a JSON object.")
        if pads_nulls and isinstance(given, dict):
            arguments = _without_nulls(arguments)
        identity = call.get("call_id") or call.get("id")
        normal = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(_valid({"id": as_text(identity)} | normal if identity else normal))
    return calls


def read_tools(saved: Any, row: Row) -> list[Tool]:
    tools: list[Tool] = []
    if is_blank(saved) or saved == "null":
        return tools
    for tool in saved if isinstance(saved, list) else [saved]:
        tool = parsed(tool)
        if isinstance(tool, dict) and (declared := _by_key(tool).get("functiondeclarations")):
            tools += read_tools(declared, row)
            continue
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecord(f"{row.where}, has a tool that is not a JSON schema with a name.")
        function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
        function.pop("type", None)
        tools.append(_valid({"type": "function", "function": _without_nulls(function)}))
    return tools


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return value


def _valid(value: dict[str, Any]) -> dict[str, Any]:
    return json.loads(as_text(value))
