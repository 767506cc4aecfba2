"""What Ollama needs beyond the GGUF file that suits llama.cpp.

It takes no sampling defaults from the file, and before version 0.30 it runs no Jinja. A Modelfile gives it both: the
defaults as parameters, and the chat template in Go's language.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stoker.checkpoint.bundle import Bundle, sampler_defaults
from stoker.errors import StokerError
from stoker.interop.families import GGUFArchitecture
from stoker.tokenizer import Tokenizer

_NEAR = 100  # the edit distance within which Ollama takes a template for one that it knows
_MARKER = re.compile(r"Message[A-Z]Marker")
_GO_TEMPLATE = (
    '{{ $previous := "" }}{{ range .Messages }}'
    '{{ if eq .Role "system" }}%(before_system)s'
    '{{ else if eq .Role "assistant" }}%(before_reply)s'
    '{{ else if eq $previous "system" }}%(after_system)s'
    '{{ else if eq $previous "assistant" }}%(after_reply)s'
    "{{ else }}%(before_first_user)s{{ end }}"
    "{{ .Content }}{{ $previous = .Role }}{{ end }}"
    '{{ if ne $previous "assistant" }}%(prompt)s{{ end }}'
)


def template_padding(source: str) -> list[str]:
    """A Jinja comment that keeps Ollama from replacing the template by a similar one of its own.

    None of those has a caret, so each caret adds 1 to the distance. Nor does any know `<think>`, and Ollama keeps a
    template that can do more than its own.
    """
    if "<think>" in source and "</think>" in source:
        return []
    return [f"{{# This line keeps Ollama from replacing the template. {'^' * _NEAR} #}}"]


def warnings(architecture: GGUFArchitecture, tokenizer: Tokenizer) -> list[str]:
    """What older versions get wrong whatever the files say."""
    faults = list(architecture.ollama_faults(tokenizer))
    if tokenizer.chat_template is not None and _delimiters(tokenizer) is None:
        faults.append("run no Jinja, and this model's chat template cannot be put into their own language")
    return [f"Use Ollama 0.30 or later. Older ones {fault}." for fault in faults]


def modelfile(bundle: Bundle, file_name: str) -> bytes | None:
    """The Modelfile to put beside the GGUF file, or None if that file is all that Ollama needs."""
    parameters = sampler_defaults(bundle.sampling)
    if "repetition_penalty" in parameters:
        parameters["repeat_penalty"] = parameters.pop("repetition_penalty")
        parameters["repeat_last_n"] = bundle.spec.context
    lines = [f"PARAMETER {key} {value}" for key, value in parameters.items()]
    if template := _go_template(bundle.tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    if not lines:
        return None
    if '"' in file_name or not file_name.isprintable():
        raise StokerError(f"Ollama's Modelfile cannot name {file_name!r}. Choose an --out without quotes or controls.")
    return "\n".join([f'FROM "./{file_name}"', *lines, ""]).encode()


class _Delimiters(NamedTuple):
    """What a template writes between the messages of a plain chat."""

    before_system: str
    after_system: str
    before_first_user: str  # if no system message comes first
    before_reply: str
    after_reply: str
    prompt: str  # after the last message, which asks for a reply

    def around(self, roles: Sequence[str]) -> list[str]:
        texts, previous = [], ""
        before_user = {"": self.before_first_user, "system": self.after_system, "assistant": self.after_reply}
        for role in roles:
            if role == "user":
                texts.append(before_user[previous])
            else:
                texts.append(self.before_system if role == "system" else self.before_reply)
            previous = role
        return [*texts, self.prompt]


def _go_template(tokenizer: Tokenizer) -> str | None:
    if (delimiters := _delimiters(tokenizer)) is None:
        return None
    return _GO_TEMPLATE % {name: _go_text(text) for name, text in delimiters._asdict().items()}


def _delimiters(tokenizer: Tokenizer) -> _Delimiters | None:
    """Read off short chats and checked on longer ones. None if the template does more than put text between turns."""
    if tokenizer.chat_template is None:
        return None
    begin = "".join(map(tokenizer.spelling, tokenizer.prompt_prefix))  # which Ollama adds by itself

    def around(*roles: str) -> list[str]:
        markers = [f"Message{chr(ord('A') + index)}Marker" for index in range(len(roles))]
        messages = [{"role": role, "content": marker} for role, marker in zip(roles, markers, strict=True)]
        text = tokenizer.chat_text(messages)
        if _MARKER.findall(text) != markers:
            raise StokerError("The template moves, repeats or drops a message.")
        return _MARKER.split(text.removeprefix(begin))

    turns = ["user", "assistant", "user", "assistant", "user"]
    checks = [turns[:1], turns]
    try:
        first, before_reply, after_reply, prompt = around(*turns[:3])
        try:
            before_system, after_system, _ = around("system", "user")
            checks.append(["system", *turns])
        except StokerError:  # it has no place for a system message, which then opens the first turn
            before_system, after_system = first, "\n\n"
        delimiters = _Delimiters(before_system, after_system, first, before_reply, after_reply, prompt)
        return delimiters if all(around(*roles) == delimiters.around(roles) for roles in checks) else None
    except StokerError:
        return None


def _go_text(text: str) -> str:
    """An action that writes `text`. With all else escaped, it can neither end the Modelfile's string nor act."""
    escaped = re.sub(r"[^ !#-\[\]-~]", lambda match: f"\\U{ord(match[0]):08x}", text)
    return '{{ "' + escaped.replace("\\U0000000a", "\\n") + '" }}'
