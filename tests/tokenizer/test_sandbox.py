"""A template that would run for ever, or fill the memory, is an error."""

import pytest

from stoker import StokerError
from stoker.tokenizer.parsing import parse_chat
from stoker.tokenizer.replies import for_chats
from stoker.tokenizer.template import Template
from tokenizer.templates import CHATML, TOOLS, assistant, tokenizer_for, user

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set ns = namespace(x=START) %}{% for i in range(99) %}{% set ns.x = TWICE %}{% endfor %}{{ ns.x }}"


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% set s = 'x' * 9999 %}{% for i in s %}{% for j in s if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
        "{% for i in [1, 2] recursive %}{% if loop.depth < 40 %}{{ loop([1, 2]) }}{% endif %}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% for i in range(9999) %}{{ s }}{% endfor %}",
        "{% set s = 'x' * 999999 %}{% set t %}{% for i in range(9999) %}{{ s }}{% endfor %}{% endset %}",
        *(f"{{{{ {value} }}}}" for value in ("'x' * 10 ** 11", "10 ** 11 * [0]", "9 ** (9 ** 9)", "'x' * 9999999")),
        *(f"{{{{ 'x'{call} }}}}" for call in (" | center(10 ** 11)", ".ljust(10 ** 11)", " | indent(10 ** 11, true)")),
        "{{ messages | tojson(indent=10 ** 11) }}",
        "{{ '%99999999999s' % 'x' }}",
        "{{ '{:>99999999999}'.format('x') }}",
        "{{ '%*s' | format(10 ** 11, 'x') }}",
        "{% set s = 'x' * 999999 %}{{ s.replace('x', s) }}",
        "{% set s = 'x' * 999999 %}{{ s.join(s) }}",
        "{% set s = 'x' * 999999 %}{{ s | join(s) }}",
        DOUBLING.replace("START", "'x'").replace("TWICE", "ns.x + ns.x"),
        DOUBLING.replace("START", "'x'").replace("TWICE", "ns.x ~ ns.x"),
        DOUBLING.replace("START", "[0]").replace("TWICE", "ns.x + ns.x"),
        DOUBLING.replace("START", "[0]").replace("TWICE", "[ns.x, ns.x]"),
        DOUBLING.replace("START", "3").replace("TWICE", "ns.x * ns.x"),
    ],
)
def test_work_is_bounded(source):
    with pytest.raises(StokerError, match=r"far more|too large"):
        Template(source + "{{ messages[0].content }}", {}).render([user("Ask")], True)


def test_an_endless_template_is_an_error_wherever_it_is_used():
    tokenizer = tokenizer_for(CHATML).with_chat_template(ENDLESS + CHATML)
    with pytest.raises(StokerError, match="endless loop"):
        tokenizer.encode_chat([user("Ask")])
    with pytest.raises(StokerError, match="endless loop"):
        for_chats(tokenizer)
    assert parse_chat(tokenizer, "Ask") is None


def test_a_long_chat_may_take_more():
    looks_back = "{% for m in messages %}{% for other in messages %}{% endfor %}{% endfor %}"
    chat = [user("Ask " * 1000), assistant("Say")] * 300
    assert len(Template(looks_back + CHATML, {}).render(chat, True, TOOLS)) > 2**20
