"""The messages of a chat, and the plain transcript that a model without a template reads."""

from collections.abc import Mapping, Sequence

from stoker.errors import StokerError

Message = dict[str, str]

ROLES = ("system", "user", "assistant")
TRANSCRIPT_STOPS = ("\n\nUser:", "\nUser:", "\n\nAssistant:", "\nAssistant:")


def checked(messages: Sequence[Mapping[str, str]], roles: Sequence[str] = ROLES) -> list[Message]:
    """Copies that hold only valid text, with `developer` as `system`. A field that is None is left out."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise StokerError("A chat is a list of messages, each with a role and content.")
    if not messages:
        raise StokerError("The chat has no messages. Give at least one.")
    return [_checked(message, f"messages[{i}]", roles) for i, message in enumerate(messages)]


def _checked(message: Mapping[str, str], where: str, roles: Sequence[str]) -> Message:
    if not isinstance(message, Mapping):
        raise StokerError(f"{where} is not a mapping with a role and content.")
    fields = {key: value for key, value in message.items() if value is not None}
    for key in ("role", "content", *fields):
        if key not in fields:
            raise StokerError(f"{where} has no {key}.")
        if not isinstance(fields[key], str):
            raise StokerError(f"{where}.{key} must be text, not {type(fields[key]).__name__}.")
        try:
            fields[key].encode()
        except UnicodeEncodeError as error:
            raise StokerError(f"{where}.{key} is not valid Unicode at character {error.start + 1}.") from None
    role = "system" if fields["role"] == "developer" else fields["role"]
    if role not in roles:
        raise StokerError(f"{where} has the role {role[:40]!r}. This model knows: {', '.join(roles)}.")
    return fields | {"role": role}


def transcript(messages: Sequence[Message], reply: bool) -> str:
    # A reply comes with the space that follows the colon, and must not gain another when it is sent back.
    turns = [f"{message['role'].title()}: {message['content'].removeprefix(' ')}" for message in messages]
    return "\n\n".join([*turns, "Assistant:"] if reply else turns)
