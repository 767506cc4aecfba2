"""A chat template, run in a sandbox with what transformers offers it."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from stoker.errors import StokerError
from stoker.tokenizer.messages import Message, Tool
from stoker.tokenizer.sandbox import BoundedSandbox


class _Generation(Extension):
    """`{% generation %}` encloses a reply, and writes it as it is."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(reason: object) -> NoReturn:
    raise StokerError(f"The chat template refuses these messages: {reason}")


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = BoundedSandbox([_Generation, loopcontrols], {"tojson": _to_json})
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class Template:
    """`rewrite` is applied to all the text that the template brings itself: its literals and its named tokens."""

    def __init__(self, source: str, named_tokens: Mapping[str, str], rewrite: Callable[[str], str] = str) -> None:
        self._named = {name: rewrite(token) for name, token in named_tokens.items()}
        try:
            tree = _SANDBOX.parse(source)
            strings = [node for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self.names_tool_role = any(node.value == "tool" for node in strings)
            for string in strings:
                string.value = rewrite(string.value)
            for text in tree.find_all(nodes.TemplateData):
                text.data = rewrite(text.data)
            self._compiled = _SANDBOX.compile_tree(tree)
        except jinja2.TemplateSyntaxError as error:
            raise StokerError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        except (SyntaxError, RecursionError) as error:  # Python's, in the code that Jinja makes of it
            raise StokerError(f"The chat template cannot be compiled: {error.args[0]}.") from None
        if not any(name.name == "messages" for name in tree.find_all(nodes.Name)):
            raise StokerError("The chat template never reads `messages`. Give the text of a Jinja template that does.")

    def render(
        self, messages: Sequence[Message], reply: bool, tools: Sequence[Tool] | None = None, **variables: Any
    ) -> str:
        chat = {"messages": messages, "add_generation_prompt": reply, "tools": tools, "documents": None}
        try:
            return _SANDBOX.render(self._compiled, self._named | chat | variables)
        except StokerError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            raise StokerError(f"The chat template failed: {str(error) or type(error).__name__}.") from None
