"""What a chat template reads of a message, found by giving it sample chats, and messages put into that form.

Templates agree on roles and content, and on little else: reasoning has several keys, arguments are an object or a
JSON string, and some insist on ids. Nothing here knows a template by its name or its text.
"""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from stoker.errors import StokerError
from stoker.tokenizer.messages import REASONING_KEYS, ROLES, Message, Tool
from stoker.tokenizer.sandbox import OverBudgetError
from stoker.tokenizer.template import Template

# The texts of sample chats are digits, which no template trims, escapes or changes the case of.
SYSTEM, QUESTION, ANSWER, REASONING, FUNCTION, ARGUMENT, RESULT, SCHEMA = (f"7390{n}0937" for n in range(1, 9))

_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_STRICT_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's rule, which is the only one that templates enforce


def turn(role: str, content: str | None, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def sample_tool(name: str = SCHEMA) -> Tool:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "F", "parameters": parameters}}


def sample_call(name: str = FUNCTION, argument: str = ARGUMENT) -> dict[str, Any]:
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"x": argument}}}


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


def shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071  (character by character is what is wanted)


_ASKS = turn("user", QUESTION)


class _CallForm(NamedTuple):
    arguments_as_text: bool
    content_as_none: bool  # beside calls, where there is none

    def written(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.arguments_as_text:
            texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
            calls = [
                call | {"function": call["function"] | {"arguments": text}}
                for call, text in zip(calls, texts, strict=True)
            ]
        if self.content_as_none and not message["content"]:
            return message | {"content": None, "tool_calls": calls}
        return message | {"tool_calls": calls}


class Conventions:
    """Each is found when it is first needed."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._endless_with_tools: set[bool] = set()  # each further sample of that kind would take as long

    def sample(
        self, messages: Sequence[Message], reply: bool = False, tools: Sequence[Tool] | None = None, **variables: Any
    ) -> str:
        """What the template writes, or nothing if it refuses."""
        if bool(tools) in self._endless_with_tools:
            return ""
        try:
            return self._template.render(messages, reply, tools, **variables)
        except OverBudgetError:
            self._endless_with_tools.add(bool(tools))
            return ""
        except StokerError:
            return ""

    def frame(self) -> str:
        """What the template writes around ordinary turns."""
        chats = ([_ASKS], [_ASKS, turn("assistant", ANSWER), _ASKS], [turn("system", SYSTEM), _ASKS])
        return "".join(self.sample(chat) for chat in chats)

    def own_text(self) -> str:
        """All that it adds to ordinary chats, with a reasoning block if it opens one."""
        text = self.frame() + self.sample([_ASKS, turn("assistant", ANSWER)]) + self.sample([_ASKS], True)
        if "<think>" in text:
            text += think_block("")
        return re.sub(f"{SYSTEM}|{QUESTION}|{ANSWER}", "", text)

    def tool_frame(self) -> str:
        """What it writes around schemas, calls and results."""
        return self._tool_sample([sample_call()]) + self._tool_sample([sample_call(), sample_call()])

    @cached_property
    def roles(self) -> tuple[str, ...]:
        return (*ROLES, "tool") if self._template.names_tool_role or self.writes_results else ROLES

    @cached_property
    def writes_system(self) -> bool:
        return SYSTEM in self.sample([turn("system", SYSTEM), _ASKS], True)

    @cached_property
    def writes_schemas(self) -> bool:
        return SCHEMA in self.sample([_ASKS], True, [sample_tool()])

    @property
    def writes_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def writes_results(self) -> bool:
        """A template that merely writes any role that it is given has no place for results."""
        if self.writes_calls:
            return RESULT in self._tool_sample([sample_call()])
        chat = [_ASKS, turn("assistant", ANSWER), turn("tool", RESULT)]
        return self._template.names_tool_role and RESULT in self.sample(chat, True)

    @cached_property
    def reasoning_key(self) -> str | None:
        replies = [turn("assistant", ANSWER)]
        if self._call_form:
            replies.append(self._call_form.written(turn("assistant", "", tool_calls=[sample_call()])))
        for reply, key in product(replies, REASONING_KEYS):
            if REASONING in self.sample([_ASKS, reply | {key: REASONING}]):
                return key
        return None

    @cached_property
    def writes_think_tags(self) -> bool:
        """Whether the reasoning under its key goes into a think block, and not between markers of its own."""
        fields = {self.reasoning_key: REASONING} if self.reasoning_key else {}
        return "</think>" in self.sample([_ASKS, turn("assistant", ANSWER, **fields)]).partition(REASONING)[2]

    @cached_property
    def reads_think_blocks(self) -> bool:
        """Whether it looks for a block in a reply's content, if only to drop it, or writes reasoning just so."""
        content = think_block(REASONING) + ANSWER
        with_block = self.sample([_ASKS, turn("assistant", content)])
        key = self.reasoning_key
        if key and with_block == self.sample([_ASKS, turn("assistant", ANSWER, **{key: REASONING})]):
            return True
        chats = ([_ASKS, turn("assistant", ANSWER)], [_ASKS, turn("assistant", ANSWER), _ASKS])
        return any(
            self.sample([_ASKS, turn("assistant", content), *chat[2:]]) != self.sample(chat).replace(ANSWER, content)
            for chat in chats
        )

    @cached_property
    def _keeps_think_blocks(self) -> bool:
        reply = turn("assistant", think_block(REASONING) + ANSWER)
        return self.reads_think_blocks and REASONING in self.sample([_ASKS, reply])

    @property
    def needs_none_beside_calls(self) -> bool:
        return self._call_form is not None and self._call_form.content_as_none

    @cached_property
    def _call_form(self) -> _CallForm | None:
        call = sample_call()
        for as_text, as_none in product((False, True), repeat=2):
            form = _CallForm(as_text, as_none)
            text = self.sample([_ASKS, form.written(turn("assistant", "", tool_calls=[call]))], False, [sample_tool()])
            if FUNCTION in text and ARGUMENT in text and repr(call["function"]["arguments"]) not in text:
                return form
        return None

    def _tool_sample(self, calls: list[dict[str, Any]], named: bool = True) -> str:
        if self._call_form is None:
            return ""
        results = [turn("tool", RESULT) for _ in calls]
        for call, result in zip(calls, results, strict=True):
            if named:
                result["name"] = call["function"]["name"]
            if "id" in call:
                result["tool_call_id"] = call["id"]
        reply = self._call_form.written(turn("assistant", "", tool_calls=calls))
        return self.sample([_ASKS, reply, *results], True, [sample_tool()])

    @cached_property
    def _needs_ids(self) -> bool:
        """Whether it refuses calls without ids, or writes none but needs them to match results to calls."""
        calls = [sample_call(), sample_call(SCHEMA) | {"id": "call00002"}]
        bare = [{key: value for key, value in call.items() if key != "id"} for call in calls]
        with_ids = self._tool_sample(calls)
        return not self._tool_sample(bare[:1]) or (
            calls[0]["id"] not in with_ids and with_ids != self._tool_sample(bare)
        )

    @cached_property
    def _needs_strict_ids(self) -> bool:
        return not self._tool_sample([sample_call() | {"id": "c_1"}])

    @cached_property
    def _reads_result_names(self) -> bool:
        call = sample_call()
        if not self._needs_ids:  # without ids, a template cannot look the name up for itself
            del call["id"]
        return self._tool_sample([call], named=False) != self._tool_sample([call])

    @cached_property
    def _needs_whole_schemas(self) -> bool:
        return not self.sample([_ASKS], True, [{"type": "function", "function": {"name": SCHEMA}}])

    def adapt(self, messages: list[Message]) -> list[Message]:
        """One message for each of the `checked` ones, which it may change."""
        adapted = []
        unanswered: list[dict[str, Any]] = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                self._place_reasoning(message)
            if "tool_calls" in message:
                if self._call_form is None:
                    raise _no_place("tool calls")
                calls = [self._with_id(call, [index, at]) for at, call in enumerate(message["tool_calls"])]
                message, unanswered = self._call_form.written(message | {"tool_calls": calls}), list(calls)
            elif message["role"] == "tool" and self._call_form:
                self._link_result(message, unanswered)
            adapted.append(message)
        return adapted

    def adapt_tools(self, tools: list[Tool] | None) -> list[Tool] | None:
        if tools is None:
            return None
        if not self.writes_schemas:
            raise _no_place("the schemas of tools")
        if not self._needs_whole_schemas:
            return tools
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [tool | {"function": tool["function"] | blank | tool["function"]} for tool in tools]

    def place_system(self, messages: list[Message]) -> list[Message]:
        """For a template with no system turn, the system text opens the first message of the user."""
        if messages[0]["role"] != "system" or self.writes_system:
            return messages
        system, *rest = messages
        if not rest or rest[0]["role"] != "user":
            return [system | {"role": "user"}, *rest]
        return [rest[0] | {"content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]

    def _place_reasoning(self, message: Message) -> None:
        reasoning = message.get("reasoning_content")
        if reasoning is None:
            block = _THINK_BLOCK.match(message["content"])
            if block and self.reasoning_key and not self.reads_think_blocks:
                message["content"] = message["content"][block.end() :]
                if block[1].strip():
                    message["reasoning_content"] = message[self.reasoning_key] = block[1].strip()
        elif self.reasoning_key:
            message[self.reasoning_key] = reasoning
        elif self._keeps_think_blocks and "tool_calls" not in message:
            message["content"] = think_block(reasoning) + message["content"]

    def _with_id(self, call: dict[str, Any], place: list[int]) -> dict[str, Any]:
        if "id" in call:
            return call | {"id": self._accepted_id(call["id"])}
        if self._needs_ids:
            return call | {"id": _made_id([place, call])}
        return call

    def _accepted_id(self, given: Any) -> Any:
        return _made_id(given) if self._needs_strict_ids and not _STRICT_ID.fullmatch(str(given)) else given

    def _link_result(self, result: Message, unanswered: list[dict[str, Any]]) -> None:
        """A result answers the call with its id, or else the first that still waits and has its name."""
        if "tool_call_id" in result:
            result["tool_call_id"] = self._accepted_id(result["tool_call_id"])
        by_id = [call for call in unanswered if "id" in call and call["id"] == result.get("tool_call_id")]
        by_name = [call for call in unanswered if call["function"]["name"] == result.get("name")]
        if not (candidates := by_id or by_name or unanswered):
            return
        call = candidates[0]
        unanswered.remove(call)
        if self._needs_ids:
            result["tool_call_id"] = call["id"]
        elif "id" in call:
            result.setdefault("tool_call_id", call["id"])
        if self._reads_result_names:
            result.setdefault("name", call["function"]["name"])


def _made_id(source: Any) -> str:
    return hashlib.sha256(json.dumps(source).encode()).hexdigest()[:9]


def _no_place(what: str) -> StokerError:
    return StokerError(
        f"The chat template has no place for {what}. Give one that has with --chat-template, or fine-tune the model "
        "on chats with tools, which extends its template."
    )
