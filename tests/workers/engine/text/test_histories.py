"""What stands in a history never makes a request fail, since the client will send it again."""

import pytest

from tests.messages import assistant, system, user
from tests.workers.engine.text.test_roles import ALTERNATES, NO_SYSTEM
from tests.workers.engine.tools.test_tool_calls import OFFERED, builder, hermes, native, rendered
from workers.engine.errors import RequestError

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def calling(arguments="{}", **fields):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call | fields]}


def result(content="kept"):
    return {"role": "tool", "tool_call_id": "1", "content": content}


# Each holds the word "kept", which must reach the model.
HISTORIES = {
    "image in a result": [calling(), result([text("kept"), IMAGE])],
    "image after a result": [calling(), result(), user([IMAGE])],
    "earlier image": [user([IMAGE, text("kept")]), assistant("I cannot see it.")],
    "cut arguments": [calling('{"path": "no'), result()],
    "arguments that are no object": [calling("[1]"), calling(None), calling(""), result()],
    "deep arguments": [calling('{"a":' * 5000 + "1" + "}" * 5000), result()],
    "custom call": [calling(function=None, custom={"name": "f", "input": "kept"})],
    "legacy call": [
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "kept"},
    ],
    "result without a call": [result()],
    "call without a result": [calling(), user("kept")],
    "unknown role": [{"role": "critic", "content": "kept"}],
    "unknown part": [assistant([{"type": "output_text", "text": "kept"}, {"type": "novel"}])],
    "refusal": [assistant([{"type": "refusal", "refusal": "kept"}])],
    "empty turns": [assistant(None), user([]), assistant(""), user("kept")],
    "odd order": [assistant("a"), assistant("b"), system("kept"), system("c")],
}
HERMES = native(hermes("{{ c.function | tojson }}"))
FUSSY = """
{%- for m in messages %}
  {{- raise_exception('empty') if not m.content and not m.tool_calls }}
  {{- raise_exception('role') if m.role not in ['system', 'user', 'assistant', 'tool'] }}
  {{- raise_exception('stray') if m.role == 'tool' and not messages[loop.index0 - 1].tool_calls }}
  {{- raise_exception('open') if m.tool_calls and not loop.last and loop.nextitem.role != 'tool' }}
{%- endfor %}"""
TEMPLATES = {
    "no tools": None,
    "tools": HERMES,
    "alternates": NO_SYSTEM + ALTERNATES + HERMES,
    "fussy": FUSSY + HERMES,
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_history_is_served_with_its_text(vocabulary, template):
    prompts = builder(vocabulary, TEMPLATES[template])
    for name, history in HISTORIES.items():
        for question in ([], [user("And now?")]):
            prompt = prompts.chat([user("Go."), *history, *question], {"tools": OFFERED}, None)
            assert "kept" in vocabulary.tokenizer.decode(prompt.tokens), name


def test_a_note_stands_for_an_image_and_the_next_turn_extends_it(vocabulary):
    messages = [user("Go."), *HISTORIES["image in a result"]]
    first = rendered(vocabulary, None, messages)
    assert "kept\n[image_url omitted: this model reads only text]" in first
    assert rendered(vocabulary, None, [*messages, assistant("Oh."), user("So?")]).startswith(first)


def test_a_question_about_an_image_is_refused(vocabulary):
    with pytest.raises(RequestError, match="image_url"):
        rendered(vocabulary, None, [user([text("What is this?"), IMAGE])])


def test_text_parts_are_joined_with_line_breaks(vocabulary):
    joined = rendered(vocabulary, None, [user([text("one"), text(""), text("two")])])
    assert joined == rendered(vocabulary, None, [user("one\ntwo")])
