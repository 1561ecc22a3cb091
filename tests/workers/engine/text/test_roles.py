"""A template that is strict about roles still takes what agents send, and loses none of it."""

import pytest

from tests.messages import assistant, system, user
from workers.engine.text.roles import Roles
from workers.engine.text.template import ChatTemplate

TURN = "[{{ m.role }} {{ m.content }}{{ m.tool_calls | join }}]"
EASY = "{% for m in messages %}" + TURN + "{% endfor %}"
ALTERNATES = """
{%- for m in messages if m.role != 'tool' and not m.tool_calls %}
  {%- set at = loop.index0 - (messages[0].role == 'system') | int %}
  {{- raise_exception('alternate') if at >= 0 and m.role != ['user', 'assistant'][at % 2] }}
{%- endfor %}"""
NO_SYSTEM = "{{ raise_exception('no system') if messages[0].role == 'system' }}"
SYSTEM_LAST = """
{%- for m in messages if m.role != 'system' %}[{{ m.role + ' ' }}
  {%- if loop.last and m.role == 'user' and messages[0].role == 'system' %}
    {{- messages[0].content + '\\n\\n' }}
  {%- endif %}{{ m.content }}]
{%- endfor %}"""

RESULT = {"role": "tool", "content": "r"}
UNRULY = [
    *(system("s"), system("t"), assistant("hi"), user("a"), user("b")),
    *(assistant("x") | {"tool_calls": ["!"]}, assistant("") | {"tool_calls": ["?"]}, RESULT),
    *(user("c"), system("late")),
]
REST = "[assistant hi][user a\n\nb][assistant x!?][tool r][assistant ][user c\n\nlate]"


def rendered(source, messages):
    template = ChatTemplate(source, {})
    return template.render(Roles(template).fit(messages), {})


def test_an_easy_template_gets_the_messages_as_they_are():
    assert Roles(ChatTemplate(EASY, {})).fit(UNRULY) == UNRULY


@pytest.mark.parametrize(
    ("strictness", "opening"),
    [(ALTERNATES, "[system s\n\nt][user ]"), (NO_SYSTEM + ALTERNATES, "[user s\n\nt]")],
    ids=["alternates", "no system"],
)
def test_a_strict_template_gets_every_text_in_order(strictness, opening):
    assert rendered(strictness + EASY, UNRULY) == opening + REST


def test_a_system_message_outlives_a_tools_result():
    asked = [system("s"), user("a"), assistant("b"), user("c")]
    assert rendered(SYSTEM_LAST, asked) == "[user a][assistant b][user s\n\nc]"
    answered = rendered(SYSTEM_LAST, [*asked, assistant("x"), RESULT])
    assert answered == rendered(SYSTEM_LAST, asked) + "[assistant x][tool r]"
