"""Give a chat template a place for tools or reasoning, in the forms that Hermes and DeepSeek-R1 made usual.

The template itself is left as it is. Jinja that runs before it turns schemas, calls, results and reasoning into the
content of ordinary turns, so any other chat is written as before. It keeps to the Jinja that llama.cpp runs too.
"""

from stoker.tokenizer.conventions import Conventions

_START = r"""
{%- set extended = namespace(messages=[], text='', after_result=false) -%}
{%- for message in messages -%}
    {%- set extended.text = message['content'] or '' -%}
    {%- if message['role'] == 'assistant' and (REWRITES_REPLY) -%}
"""
_CALLS = r"""
        {%- for call in message['tool_calls'] or [] -%}
            {%- set arguments = call['function']['arguments'] -%}
            {%- set ends_line = not extended.text or extended.text.endswith('\n') -%}
            {%- set extended.text = extended.text + ('' if ends_line else '\n')
                + '<tool_call>\n{"name": "' + call['function']['name'] + '", "arguments": '
                + (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' -%}
        {%- endfor -%}
"""
_REASONING = r"""
        {%- if message['reasoning_content'] -%}
            {%- set extended.text = '<think>\n' + message['reasoning_content'] | trim + '\n</think>\n\n'
                + extended.text -%}
        {%- endif -%}
"""
_REPLY = r"""
        {%- set extended.messages = extended.messages + [{'role': 'assistant', 'content': extended.text KEPT}] -%}
"""
# Templates test whether a message has the key, so it is there only with calls.
_REPLY_WITH_OWN_CALLS = r"""
        {%- set reply = {'role': 'assistant', 'content': extended.text} -%}
        {%- if message['tool_calls'] -%}
            {%- set reply = {'role': 'assistant', 'content': extended.text, 'tool_calls': message['tool_calls']} -%}
        {%- endif -%}
        {%- set extended.messages = extended.messages + [reply] -%}
"""
# For a template that writes calls only beside a content of none, which not every program lets through.
_BARE_CALLS = r"""
    {%- elif message['tool_calls'] and not extended.text -%}
        {%- set reply = {'role': 'assistant', 'content': none, 'tool_calls': message['tool_calls']} -%}
        {%- set extended.messages = extended.messages + [reply] -%}
"""
# Results, and what the user says straight after them, share one turn, since some templates insist that turns alternate.
_RESULTS = r"""
    {%- elif message['role'] == 'tool' or (message['role'] == 'user' and extended.after_result) -%}
        {%- if message['role'] == 'tool' -%}
            {%- set extended.text = '<tool_response>\n' + extended.text + '\n</tool_response>' -%}
        {%- endif -%}
        {%- if extended.after_result -%}
            {%- set extended.text = extended.messages[-1]['content'] + '\n' + extended.text -%}
            {%- set extended.messages = extended.messages[:-1] -%}
        {%- endif -%}
        {%- set extended.messages = extended.messages + [{'role': 'user', 'content': extended.text}] -%}
"""
_OTHERS = r"""
    {%- else -%}
        {%- set extended.messages = extended.messages + [message] -%}
    {%- endif -%}
"""
_NOTE_RESULT = r"""
    {%- set extended.after_result = message['role'] == 'tool' -%}
"""
_END_OF_LOOP = r"""
{%- endfor -%}
"""
_SCHEMAS = r"""
{%- if tools -%}
    {%- set extended.text = 'You can call these functions:\n<tools>\n' -%}
    {%- for tool in tools -%}
        {%- set extended.text = extended.text + tool | tojson + '\n' -%}
    {%- endfor -%}
    {%- set extended.text = extended.text + '</tools>HOW_TO_CALL' -%}
    {%- if extended.messages[0]['role'] == 'system' -%}
        {%- set extended.text = extended.messages[0]['content'] + '\n\n' + extended.text -%}
        {%- set extended.messages = extended.messages[1:] -%}
    {%- endif -%}
    {%- set extended.messages = [{'role': 'system', 'content': extended.text}] + extended.messages -%}
{%- endif -%}
"""
_HOW_TO_CALL = r'\nTo call one, write:\n<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
_SYSTEM_AS_USER = r"""
{%- if extended.messages | length > 1 and extended.messages[0]['role'] == 'system' -%}
    {%- set extended.text = extended.messages[0]['content'] -%}
    {%- set extended.messages = extended.messages[1:] -%}
    {%- if extended.messages[0]['role'] == 'user' -%}
        {%- set extended.text = extended.text + '\n\n' + extended.messages[0]['content'] -%}
        {%- set extended.messages = extended.messages[1:] -%}
    {%- endif -%}
    {%- set extended.messages = [{'role': 'user', 'content': extended.text}] + extended.messages -%}
{%- endif -%}
"""
# The last tag strips nothing after it, and Jinja drops the line feed that follows a tag.
_END = """
{%- set messages = extended.messages %}
"""


def extended(source: str, conventions: Conventions, tools: bool, reasoning: bool) -> str:
    """`source`, with a place for each thing that is asked for and that it has none for."""
    schemas = tools and not conventions.writes_schemas
    calls = tools and not conventions.writes_calls
    results = tools and not conventions.writes_results
    thoughts = reasoning and not conventions.reasoning_key and not conventions.reads_think_blocks
    if not (schemas or calls or results or thoughts):
        return source

    rewritten, reply, kept = [], [], ""
    if calls:
        rewritten.append("message['tool_calls']")
        reply.append(_CALLS)
        if key := conventions.reasoning_key:
            kept = f", '{key}': message['{key}'] or ''"
    if thoughts:
        rewritten.append("message['reasoning_content']")
        reply.append(_REASONING)
    parts = [_START.replace("REWRITES_REPLY", " or ".join(rewritten) or "false"), *reply]
    if thoughts and conventions.writes_calls:
        parts.append(_REPLY_WITH_OWN_CALLS)
    else:
        parts.append(_REPLY.replace(" KEPT", kept))
    if conventions.needs_none_beside_calls:
        parts.append(_BARE_CALLS)
    parts += [_RESULTS, _OTHERS, _NOTE_RESULT] if results else [_OTHERS]
    parts.append(_END_OF_LOOP)
    if schemas:
        parts.append(_SCHEMAS.replace("HOW_TO_CALL", _HOW_TO_CALL if calls else ""))
    if not conventions.writes_system:
        parts.append(_SYSTEM_AS_USER)
    return "".join(part.removeprefix("\n") for part in [*parts, _END]) + source
