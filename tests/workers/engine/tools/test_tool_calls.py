"""Calls and reasoning are read alike however a reply is cut, and written back into prompts."""

import dataclasses
import json

import pytest

from bus.engine import TOOLS, CacheDirective, Mark
from tests.messages import assistant, system, user
from workers.engine.api.prompts import PromptBuilder
from workers.engine.text.reasoning import ReasoningParser, ReasoningTags
from workers.engine.text.template import ChatTemplate
from workers.engine.tools import FORMATS
from workers.engine.tools.parser import ToolCallParser

HERMES, MISTRAL, BY_NAME, LLAMA, XML, GRANITE = FORMATS
HARD = r'{"s": "} \" { </tool_call> \\", "o": {"é": [1, {}]}}'
BOTH = [("f", HARD), ("g", "{}")]


def hermes(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def call(name, arguments, key="arguments", more=""):
    return f'{{"name": "{name}", "{key}": {arguments}{more}}}'


def cuttings(text):
    return [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]


def read(reader, pieces):
    return [*map(reader.add, pieces), reader.add("", last=True)]


def content_and_calls(call_format, pieces, **options):
    steps, calls = read(ToolCallParser(call_format, {"f": {}, "g": {}}, **options), pieces), {}
    for piece in (piece for _, pieces in steps for piece in pieces):
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    return "".join(content for content, _ in steps), list(calls.values())


F, G = call("f", HARD), call("g", "{}")
WITH_ID = call("f", HARD, more=', "id": "abcdefghi"')


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, f"I will look.\n{hermes(F)}\n{hermes(G)}\n", "I will look.", BOTH),
        (HERMES, f"{hermes(F)} Done <tool", "Done <tool", BOTH[:1]),
        (HERMES, hermes('{"arguments": {"a": 1}, "name": "f"}'), "", [("f", '{"a":1}')]),
        (HERMES, hermes(call("f", r'"{\"a\": 1}"')), "", [("f", '{"a": 1}')]),
        (HERMES, hermes('{"name": "g"}'), "", [("g", "{}")]),
        (HERMES, hermes(call("unknown", "{}")), "", [("unknown", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
        (LLAMA, f"{call('f', HARD, 'parameters')}; {G}", "", BOTH),
        (HERMES, hermes(F) + '\n<tool_call>\n{"name": "g', "", BOTH[:1]),
        (LLAMA, f"<|python_tag|>{G}", "", BOTH[1:]),
        (LLAMA, ' {"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
        (MISTRAL, f"[TOOL_CALLS] [{WITH_ID}, {G}]", "", BOTH),
        (GRANITE, f"<|tool_call|>[{F}, {G}]", "", BOTH),
        (GRANITE, 'So.<tool_call>[{"arguments": {}, "name": "g"}]', "So.", BOTH[1:]),
        (MISTRAL, f"Sure.[TOOL_CALLS][{G}]", "Sure.", BOTH[1:]),
        (BY_NAME, f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{HARD}[TOOL_CALLS]g[ARGS]{{}}", "", BOTH),
    ],
)
def test_calls_are_read_however_the_text_is_cut(call_format, text, content, calls):
    for pieces in cuttings(text):
        assert content_and_calls(call_format, pieces) == (content, calls), pieces


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (HERMES, "a < b, <tool> and <tool_call \n"),
        (HERMES, f"Use the {hermes('tag')} or {hermes('{broken}')}."),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA, call("Ada", "{}", "parameters")),
        (LLAMA, ' {"answer": 42} is it'),
        (LLAMA, f"Write {G}"),
        (MISTRAL, "[1] [TOOL_CALLS] none"),
        (BY_NAME, "[TOOL_CALLS] are not needed"),
    ],
)
def test_what_is_no_call_stays_content(call_format, text):
    for pieces in cuttings(text):
        assert content_and_calls(call_format, pieces) == (text, []), pieces


def test_arguments_are_passed_on_before_the_call_is_whole():
    _, pieces = ToolCallParser(HERMES, {"f": {}}).add(
        '<tool_call>{"name": "f", "arguments": {"a": "lo'
    )
    assert [(each.name, each.arguments) for each in pieces] == [("f", ""), ("", '{"a": "lo')]


def test_without_parallel_calls_the_first_ends_the_reply():
    for pieces in cuttings(hermes(F) + hermes(G)):
        assert content_and_calls(HERMES, pieces, parallel=False) == ("", BOTH[:1])


@pytest.mark.parametrize(
    ("header", "text", "reasoning", "answer"),
    [
        ("", "\n<think>\nIs 1 < 2?\n\nYes.\n</think>\n\nIt is. ", "Is 1 < 2?\n\nYes.", "It is. "),
        ("", "<think>\n\n</think>\n\nHi </think>", "", "Hi </think>"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", " <thin", "", " <thin"),
        ("", " Say <think>a</think>", "", " Say <think>a</think>"),
        ("<think>\n", "Hm.</think>So.", "Hm.", "So."),
        ("<think>\n\n</think>\n\n", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_kept_apart_however_the_text_is_cut(header, text, reasoning, answer):
    tags = ReasoningTags()
    for pieces in cuttings(text):
        steps = read(ReasoningParser(tags, tags.stage_after(header)), pieces)
        assert ["".join(each) for each in zip(*steps, strict=True)] == [reasoning, answer], pieces


OFFERED = [{"type": "function", "function": {"name": "find_flight"}}]
CALLS = [
    {"id": f"call_{n}", "function": {"arguments": f'{{"n":{n}}}', "name": "f"}} for n in (1, 2)
]
AGENT = [
    system("Be kind."),
    user("Two flights, please."),
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_1", "name": "f", "content": "AB12"},
    {"role": "tool", "tool_call_id": "call_2", "name": "f", "content": ""},
    assistant("AB12 it is."),
    user("Thanks."),
]


def builder(vocabulary, source=None):
    if source:
        vocabulary = dataclasses.replace(vocabulary, template=ChatTemplate(source, {}))
    return PromptBuilder(vocabulary, 49152, 8192)


def rendered(vocabulary, source, messages, tools=OFFERED):
    prompt = builder(vocabulary, source).chat(messages, {"tools": tools}, None)
    return vocabulary.tokenizer.decode(prompt.tokens, False)


@pytest.mark.parametrize("tools", [None, OFFERED])
@pytest.mark.parametrize("start", [0, 1], ids=["system", "no system"])
def test_without_tools_in_the_template_each_turn_extends_the_last(vocabulary, tools, start):
    first, second, third = (rendered(vocabulary, None, AGENT[start:n], tools) for n in (2, 5, 7))
    assert ("find_flight" in first.partition("<|im_end|>")[0]) == bool(tools)
    assert second == first + (
        "\n".join(hermes(call("f", json.dumps({"n": n}))) for n in (1, 2))
        + "<|im_end|>\n<|im_start|>user\n<tool_response>\nAB12\n</tool_response>\n"
        + "<tool_response>\n\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert third.startswith(second + "AB12 it is.")


def test_marks_and_the_header_fall_in_place_around_calls(vocabulary):
    marks = tuple(Mark(n, n) for n in range(TOOLS, 5))
    directive = CacheDirective(namespace="n", tenant="t", marks=marks)
    prompt = builder(vocabulary).chat(AGENT[:5], {"tools": OFFERED}, directive)
    tools, static, asked, called, answered, whole, history = (
        vocabulary.tokenizer.decode(prompt.tokens[:depth], False)
        for depth in (*prompt.mark_depths, prompt.header_depth)
    )
    assert "kind" not in tools
    assert "find_flight" in static
    assert "Two" not in static
    assert asked == rendered(vocabulary, None, AGENT[:2])
    assert called.endswith("</tool_call><|im_end|>\n<|im_start|>user\n")
    assert answered.endswith("AB12\n</tool_response>\n")
    assert whole == history + "<|im_start|>assistant\n" == rendered(vocabulary, None, AGENT[:5])


def native(writes_call):
    return (
        "{{ tools | tojson }}{% for m in messages %}|{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}" + writes_call + "{% endfor %}{% endfor %}"
    )


NINE = "{{ raise_exception('id') if c.id | length != 9 }}"
ONE = "{{ raise_exception('one') if loop.length > 1 }}"
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"


@pytest.mark.parametrize(
    ("call_format", "writes_call"),
    [
        (HERMES, hermes("{{ c.function | tojson }}")),
        (LLAMA, ONE + call(NAME, ARGUMENTS, "parameters")),
        (MISTRAL, NINE + "[TOOL_CALLS] [{{ c.function | tojson }}]"),
        (BY_NAME, f"{NINE}[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"),
    ],
)
def test_a_template_with_tools_keeps_its_own_format(vocabulary, call_format, writes_call):
    text = rendered(vocabulary, native(writes_call), AGENT)
    assert builder(vocabulary, native(writes_call)).call_format is call_format
    assert text.startswith(json.dumps(OFFERED) + "|Be kind.|Two")
    assert '{"n": 1}' in text
    assert '{"n": 2}' in text


def test_a_format_that_cannot_be_read_is_replaced_by_one_that_can(vocabulary):
    text = rendered(vocabulary, native(f"<function={NAME}>"), AGENT)
    assert text.startswith("null|Be kind.\n\nYou can call")
    assert hermes(call("f", '{"n": 2}')) in text


def test_a_template_without_a_system_role_gets_the_tools_from_the_user(vocabulary):
    source = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    text = rendered(vocabulary, source + "{{ m.content }}{% endfor %}", AGENT[1:2])
    assert "find_flight" in text
    assert text.endswith("Two flights, please.")


def test_calls_are_written_in_granites_format_for_a_template_that_asks_for_it(vocabulary):
    source = "<|tool_call|>{{ tools }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    calls = ", ".join(call("f", json.dumps({"n": n})) for n in (1, 2))
    assert f"|<|tool_call|>[{calls}]|" in rendered(vocabulary, source, AGENT)
    assert builder(vocabulary, source).call_format.start_tag == GRANITE.start_tag
