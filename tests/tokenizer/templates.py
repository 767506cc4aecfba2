"""Small tokenizers for chat templates, and the parts of chats. Published templates are read from the trl package."""

import importlib.util
import re
from functools import cache
from pathlib import Path

import pytest
import tokenizers

from stoker.tokenizer import Tokenizer, train_bpe
from support import prose

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OPENS_THINK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think>\n"
    "{{ m.reasoning_content or m.thinking or '' }}\n</think>\n\n{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
SYSTEM_IN_LAST_TURN = (
    "{{ bos_token }}{% set sys = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST] {{ sys + '\\n\\n' if sys and loop.last else '' }}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What to find"}}}
TOOLS = [{"type": "function", "function": {"name": "find_item", "description": "Finds it", "parameters": PARAMETERS}}]

_CONTROL = re.compile(r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>")
_DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def published(name):
    if not (found := importlib.util.find_spec("trl")):
        pytest.skip("needs trl, which ships the published chat templates")
    return (Path(found.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def _definition():
    """Two line feeds are one token, as they are for Qwen and Llama."""
    return train_bpe([prose(0, 99) + "user\n\nassistant\n\n" * 50], 400, True).definition


@cache
def tokenizer_for(source, special_tags=False):
    """With the template's control tokens. Like a base model's, it does not know which of them end a reply."""
    backend = tokenizers.Tokenizer.from_str(_definition())
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_CONTROL.findall(source)))])
    (backend.add_special_tokens if special_tags else backend.add_tokens)(TAGS)
    end = backend.token_to_id(_DEEPSEEK_END if _DEEPSEEK_END in source else "</s>")
    return Tokenizer(backend.to_str(), backend.token_to_id("<s>"), end, chat_template=source)


def in_transformers(tokenizer):
    import transformers

    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    options = {"chat_template": tokenizer.chat_template, **tokenizer.template_tokens}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)
    return lambda messages, reply=False, tools=None: theirs.apply_chat_template(
        messages, tools=tools, add_generation_prompt=reply, return_dict=False
    )


def system(text="Be brief."):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, reasoning=None, calls=()):
    """`calls` are the items to find. Each, padded to Mistral's nine characters, is the id of its call."""
    message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": item.ljust(9, "0"),
                "type": "function",
                "function": {"name": "find_item", "arguments": {"item": item}},
            }
            for item in calls
        ]
    return message


def result(text, item):
    return {"role": "tool", "content": text, "tool_call_id": item.ljust(9, "0")}


def replies_of(messages):
    return [at for at, message in enumerate(messages) if message["role"] == "assistant"]


def learnt(tokenizer, sequences):
    return [tokenizer.decode(ids[start:stop]) for ids, ranges in sequences for start, stop in ranges]
