"""Scripted replies run through a request's own sampler, grammar and readers, with no model."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

from tests.messages import user
from tests.workers.engine.parts import chat
from tests.workers.engine.tools.test_tool_calls import ARGUMENTS, NAME, call, hermes, native
from workers.engine.api.preprocessor import Preprocessor
from workers.engine.api.protocol import ChatRequest, CompletionRequest
from workers.engine.api.replies import ReplyWriter
from workers.engine.errors import RequestError, StartupError
from workers.engine.text.vocabulary import read_vocabulary

VOCAB_SIZE = 49_200  # a model may have more rows than its tokenizer has tokens
# Were all its text forced, the grammar would also choose how that is cut into tokens.
ONLY_ROME = {"type": "string", "pattern": "^Rome+$"}
CITY = {"type": "object", "properties": {"city": ONLY_ROME}, "required": ["city"]}
ROME = '{"city": "Rome"}'
THINKS = "{# <think> #}"
FORMATS = {
    "hermes": (hermes("{{ c.function | tojson }}"), hermes(call("f", ROME)), "{0}\n{0}"),
    "llama": (call(NAME, ARGUMENTS, "parameters"), call("f", ROME, "parameters"), "{0}; {0}"),
    "mistral": (
        "[TOOL_CALLS][{{ c.function | tojson }}]",
        call("f", ROME),
        "[TOOL_CALLS][{0}, {0}]",
    ),
    "by name": (f"[TOOL_CALLS]{NAME}", f"[TOOL_CALLS]f[ARGS]{ROME}", "{0}{0}"),
}


def tools(**more):
    return [{"type": "function", "function": {"name": "f", "parameters": CITY, **more}}]


def normalized(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


class Scripted:
    """A model that always wants the script's next token, and then to end."""

    def __init__(self, folder):
        self.vocabulary = read_vocabulary(folder)
        self.preprocessor = Preprocessor(self.vocabulary, VOCAB_SIZE, 4096)

    async def prepare(self, **fields):
        body = json.dumps(chat([user("Go.")], max_tokens=200) | fields).encode()
        return await self.preprocessor.prepare(ChatRequest, body, alone=True)

    async def says(self, text, **fields):
        """The reply's only choice, or None if the request does not let the model say this."""
        prepared, deltas = await self.prepare(**fields), []
        (choice,) = prepared.choices
        for token in [*self.vocabulary.tokenizer.encode(text).ids, 2]:
            logits = np.zeros(VOCAB_SIZE, np.float32)
            logits[token] = 1
            if (sampled := choice.sequence.sample_from(logits)).token != token:
                return None
            deltas.append(choice.read(sampled, choice.sequence.append(sampled)))
            if deltas[-1].finish_reason:
                break
        reply = json.loads(
            ReplyWriter(prepared, "m", self.preprocessor.compiler.token_bytes, {}).whole(deltas)
        )
        return reply["choices"][0] | reply["usage"]["completion_tokens_details"]


@pytest.fixture(scope="module")
def marked(tmp_path_factory, model_folder):
    """A folder whose tokenizer has the markers as tokens, special where the real ones are."""
    folder = tmp_path_factory.mktemp("marked")
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(model_folder / "tokenizer_config.json", folder)
    return folder


@pytest.fixture(scope="module")
def plain(model_folder):
    return Scripted(model_folder)


@pytest.fixture(scope="module", params=[*FORMATS, "prompted"])
def speaker(request, marked, plain):
    """A model, and how it writes two calls."""
    writes_call, one, two = FORMATS.get(request.param, FORMATS["hermes"])
    if request.param == "prompted":
        return plain, two.format(one)
    (marked / "chat_template.jinja").write_text(native(writes_call) + THINKS)
    return Scripted(marked), two.format(one)


def calls_of(choice):
    return [each["function"] for each in choice["message"].get("tool_calls", ())]


async def test_each_format_is_forced_and_read(speaker):
    model, text = speaker
    wrong, twice = text.replace("Rome", "Oslo"), [{"name": "f", "arguments": ROME}] * 2
    free, strict = {"tools": tools()}, {"tools": tools(strict=True)}
    required = free | {"tool_choice": "required"}
    beside_json = free | {"response_format": normalized(CITY)}
    once = text.replace(", " + call("f", ROME), "")  # a grammar makes Mistral close its list
    for fields in (free, strict, required, beside_json):
        choice = await model.says(text, **fields)
        assert (calls_of(choice), choice["message"]["content"]) == (twice, None)
        assert choice["finish_reason"] == "tool_calls"
        alone = fields | {"parallel_tool_calls": False}
        assert calls_of(await model.says(text if fields is free else once, **alone)) == twice[:1]
        assert (await model.says(wrong, **fields) is not None) == (fields is free)
        assert (await model.says("No.", **fields) is not None) == (fields in (free, strict))
    for answer in (ROME, '{"name": "Ada"}'):
        choice = await model.says(answer, **free, response_format={"type": "json_object"})
        assert choice["message"]["content"] == answer
    unwanted = await model.says(text, **free, tool_choice="none")
    unwanted_plan = await model.prepare(**free, tool_choice="none")
    prompt = model.vocabulary.tokenizer.decode(unwanted_plan.choices[0].sequence.tokens)
    assert (unwanted is None) == ("city" in prompt)  # barred by a token, or else not shown
    assert unwanted is None or not calls_of(unwanted)


async def test_a_call_that_is_cut_short_does_not_finish_as_a_call(plain):
    text = hermes(call("f", ROME))
    short = len(plain.vocabulary.tokenizer.encode(text[: text.index("Rome")]))
    named = {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    for fields in (named, {"parallel_tool_calls": False}):
        choice = await plain.says(text, tools=tools(), max_tokens=short, **fields)
        assert (choice["finish_reason"], len(calls_of(choice))) == ("length", 1)


async def test_stop_strings_cut_no_call(speaker):
    model, text = speaker
    for tool_choice in ("auto", "required"):
        choice = await model.says(text, tools=tools(), tool_choice=tool_choice, stop=["Ro", "\n"])
        assert calls_of(choice) == [{"name": "f", "arguments": ROME}] * 2
        assert choice["finish_reason"] == "tool_calls"
    choice = await model.says("Go to Rome.", tools=tools(), stop="Ro")
    assert (choice["message"]["content"], choice["stop_reason"]) == ("Go to ", "Ro")


async def test_stop_strings_cut_no_thought(plain):
    choice = await plain.says("<think>5 6 7</think>\n\nIt is 5, 6 or 7.", stop=["6", "\n"])
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("5 6 7", "It is 5, ")


@pytest.mark.parametrize("wanted", [{"type": "json_object"}, normalized({"type": "object"})])
async def test_stop_strings_cut_no_json(plain, wanted):
    choice = await plain.says('{"a": 1.5}', response_format=wanted, stop=["."])
    assert (choice["message"]["content"], choice["finish_reason"]) == ('{"a": 1.5}', "stop")


async def test_a_model_that_reasons_may_do_so_before_what_is_forced(speaker, plain):
    model, text = speaker
    thought = "<think>\nHm.\n</think>\n\n"
    called = await model.says(thought + text, tools=tools(), tool_choice="required")
    answered = await model.says(thought + ROME, response_format=normalized(CITY))
    if model is plain:
        assert called is answered is None
        return
    assert (called["message"]["reasoning_content"], len(calls_of(called))) == ("Hm.", 2)
    assert (answered["message"]["reasoning"], answered["message"]["content"]) == ("Hm.", ROME)
    assert answered["reasoning_tokens"] == len(model.vocabulary.tokenizer.encode(thought.strip()))


async def test_json_has_no_endless_padding_and_no_unlisted_keys(plain):
    wanted = {"response_format": normalized(CITY)}
    assert await plain.says('{\n  "city": "Rome"\n}', **wanted)
    assert not await plain.says('{\n\n\n"city": "Rome"}', **wanted)
    assert not await plain.says('{"city": "Rome", "more": 1}', **wanted)
    opened = normalized(CITY | {"additionalProperties": True})
    assert await plain.says('{"city": "Rome", "more": 1}', response_format=opened)
    number = await plain.says("12", response_format=normalized({"type": "integer"}))
    assert (number["message"]["content"], number["finish_reason"]) == ("12", "stop")


async def test_parts_of_a_schema_are_closed_unless_they_are_combined(plain):
    part, text = {"$ref": "#/$defs/city"}, '{"city": "Rome", "more": 1}'
    optional = normalized({"$defs": {"city": CITY}, "anyOf": [part, {"type": "null"}]})
    assert await plain.says(ROME, response_format=optional)
    assert not await plain.says(text, response_format=optional)
    more = {"properties": {"more": {"type": "integer"}}, "required": ["more"]}
    for extended in ({"allOf": [part, more]}, part | more):
        assert await plain.says(
            text, response_format=normalized({"$defs": {"city": CITY}} | extended)
        )


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def doubling(combine, levels=40):
    def both(level):
        return combine({"$ref": f"#/$defs/d{level + 1}"}, level)

    definitions = {f"d{level}": both(level) for level in range(levels)}
    return {"$defs": definitions | {f"d{levels}": {"type": "object"}}, "$ref": "#/$defs/d0"}


def either(rest, level):
    choices = [{"properties": {f"{name}{level}": {"type": "string"}}} for name in "ab"]
    return {"allOf": [rest, {"anyOf": choices}]}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(100), "levels"),
        ({"enum": list(range(30_000))}, "values"),
        ({"const": "a" * 600_000}, "characters"),
        ({"properties": {str(n): {} for n in range(3_000)}}, "keys"),
        ({"type": "array", "minItems": 10**9}, "minItems"),
        (doubling(lambda rest, _: rest, 450) | {"anyOf": [{"$ref": "#"}] * 99}, "ref"),
        (doubling(either), "too large"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^((a{100}b){100,}){100}$"}, "repeats"),
        ({"type": "nonsense"}, "nonsense"),
        ({"$ref": "#"}, "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_schema_that_cannot_be_enforced_is_refused(plain, schema, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        await plain.prepare(response_format=normalized(schema))
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")


@pytest.mark.parametrize(
    ("odd", "value"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 1]"),
        ({"type": "string", "pattern": r"^(?!\.)[a-z]{1,8}$"}, '"notes"'),
        ({"anyOf": [{"type": "string", "pattern": r"(a)\1"}, {"type": "null"}]}, '"aa"'),
        ({"type": "string", "minLength": 10**9}, '"a"'),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "5"),
        ({"type": "text"}, '"a"'),
        ({"$ref": "#/$defs/missing"}, "1"),
        (nested(100), "[]"),
    ],
    ids=range(8),
)
async def test_only_a_strict_tool_is_refused_for_what_no_grammar_can_hold(plain, odd, value):
    parameters = {"properties": {"city": ONLY_ROME, "odd": odd}, "required": ["city", "odd"]}
    with pytest.raises(RequestError, match="strict tool 'f'") as refusal:
        await plain.prepare(tools=tools(parameters=parameters, strict=True))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")

    forced = {"tools": tools(parameters=parameters), "tool_choice": "required"}
    text = hermes(call("f", f'{{"city": "Rome", "odd": {value}}}'))
    assert await plain.says(text, **forced)
    assert not await plain.says(text.replace("Rome", "Oslo"), **forced)  # the rest still holds


async def test_ignore_eos_is_refused_where_a_grammar_would_end_the_reply(plain):
    with pytest.raises(RequestError, match="ignore_eos"):
        await plain.prepare(tools=tools(strict=True), ignore_eos=True)


async def test_stops_wait_for_min_tokens(plain):
    assert (await plain.says("a b a b", stop=" b"))["message"]["content"] == "a"
    assert (await plain.says("a b a b", stop=" b", min_tokens=2))["message"]["content"] == "a b a"
    assert await plain.says("a b", min_tokens=2)
    assert not await plain.says("a b", min_tokens=3)
    token = plain.vocabulary.tokenizer.encode(" b").ids[0]
    stopped = await plain.says("a b c", stop_token_ids=[token])
    assert (stopped["message"]["content"], stopped["stop_reason"]) == ("a", token)


async def test_a_null_max_tokens_is_a_completions_default(plain):
    body = b'{"prompt": "Go", "max_tokens": null}'
    sequence = (
        (await plain.preprocessor.prepare(CompletionRequest, body, alone=True)).choices[0].sequence
    )
    assert sequence.max_length - sequence.length == 16


async def test_the_models_defaults_fill_what_the_request_leaves_out(marked, tmp_path):
    folder = shutil.copytree(marked, tmp_path / "model")
    settings = '{"do_sample": false, "repetition_penalty": 2, "presence_penalty": 1}'
    (folder / "generation_config.json").write_text(f"\ufeff{settings}\r\n")
    model = Scripted(folder)
    assert await model.says("a b c", temperature=None)
    assert not await model.says("a b b", temperature=None)
    assert await model.says("a b b", presence_penalty=0)
    (folder / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(StartupError, match="top_p"):
        read_vocabulary(folder)
