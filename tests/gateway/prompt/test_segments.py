"""What shapes a prompt changes its hashes; what does not, does not."""

import json
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.dialects.dialect import CHAT, COMPLETIONS
from gateway.errors import ApiError, BadRequest
from gateway.prompt import json_limits, segments
from gateway.prompt.fields import parse
from gateway.prompt.segments import segment
from tests.gateway.rig import prose
from tests.messages import system, user

seeded = settings(derandomize=True, max_examples=200, deadline=None)
TOOL = {"type": "function", "function": {"name": "f", "description": "d"}}
MARKED = {"cache_control": {"type": "ephemeral"}}


def prompt_of(*messages, indent=None, **fields):
    body = json.dumps({"messages": messages, **fields}, indent=indent)
    return segment("tenant", CHAT, parse(body.encode()))


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}


def test_whatever_shapes_the_prompt_changes_the_hash():
    reordered = {"function": TOOL["function"], "type": "function"}
    prompts = [
        prompt_of(user("a")),
        prompt_of(system("a")),
        prompt_of({**user("a"), "name": "Ann"}),
        prompt_of(user("a"), tools=[TOOL]),
        prompt_of(user("a"), tools=[reordered]),
        prompt_of(user("a"), chat_template_kwargs={"enable_thinking": False}),
        prompt_of(user("a"), lora_path="adapter"),
        prompt_of(user([text("a"), image("1")])),
        prompt_of(user([text("a"), image("2")])),
        prompt_of(user([image("1"), text("a")])),
        prompt_of(user("a"), calling("1")),
        prompt_of(user("a"), calling("2")),
    ]
    assert len({prompt.hashes[-1] for prompt in prompts}) == len(prompts)


def test_whatever_does_not_is_left_out():
    long = prose("long", 2000)
    plain = prompt_of(user(long), tools=[TOOL]).hashes
    assert prompt_of(user([text(long, **MARKED)]), tools=[TOOL | MARKED]).hashes == plain
    assert (
        prompt_of({**user(long), "refusal": None}, tools=[TOOL], indent=2, seed=1).hashes == plain
    )
    assert prompt_of(user("a"), tools=[]).hashes == prompt_of(user("a")).hashes


def test_text_behind_different_images_shares_nothing():
    first, second = (prompt_of(user([image(url), text(prose("same", 2000))])) for url in "12")
    assert not set(first.hashes) & set(second.hashes)


def test_two_questions_share_most_of_their_document():
    first, second = (prompt_of(user(prose("story", 20_000) + question)) for question in "12")
    assert first.hashes[:-1] == second.hashes[:-1]
    assert sum(first.sizes[:-1]) > 0.88 * first.tokens


def test_a_huge_message_has_few_segments():
    assert len(prompt_of(user("x" * 30_000_000)).hashes) < 100


def test_the_static_prefix_is_tools_and_leading_system_messages():
    prompt = prompt_of(system("a"), system("b"), user("c"), system("d"), tools=[TOOL])
    assert (prompt.static, prompt.opening, len(prompt.hashes)) == (3, 4, 5)
    assert prompt.turn_hash(1) is None


def test_token_ids_are_counted_as_tokens():
    prompt = segment("tenant", COMPLETIONS, parse(b'{"prompt": %a}' % list(range(600))))
    assert prompt.places == [(0, 512), (0, None)]
    assert prompt.sizes[1] == 88


tricky = st.text('[]{}"\\a', max_size=8)
values = st.recursive(
    tricky, lambda inner: st.lists(inner) | st.dictionaries(tricky, inner), max_leaves=8
)


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(values, st.integers(1, 40))
@seeded
def test_depth_is_exact_whatever_the_strings_hold(value, slab):
    body = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLAB", slab)
        patch.setattr(json_limits, "MAX_DEPTH", depth_of([value]))
        json_limits.check_nesting(body)
        patch.setattr(json_limits, "MAX_DEPTH", depth_of(value))
        with pytest.raises(BadRequest, match="nests deeper"):
            json_limits.check_nesting(body)


def count_values(value):
    if isinstance(value, str):
        return 1
    inner = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + (sum(map(count_values, inner)) or 1)


@given(values, st.integers(1, 40))
@seeded
def test_values_are_counted_whatever_the_strings_hold(value, slab):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLAB", slab)
        assert json_limits.weigh(json.dumps([value]).encode()).values == count_values(value)


LONG = json_limits.MAX_TEXT_BYTES + 8
MANY = json_limits.MAX_VALUES


@pytest.mark.parametrize(
    ("template", "piece", "count", "refusal"),
    [
        (b'{"a": [%b[]]}', b"[],", MANY, "values"),
        (b'{"a": [%b1]}', b"1,", MANY, "values"),
        (b'{"prompt": [%b1]}', b"1, ", 3_000_000, None),
        (b'{"prompt": [%b1]}', b"1,", json_limits.MAX_TOKEN_IDS, "token ids"),
        (b'{"prompt": [%b1]}', b'"",', MANY, "values"),
        (b'{"a": "%b"}', b"{[,:7", MANY, None),
        (b'{"a": [%b1]}', b"7" * 300 + b",", 1000, "digits"),
        (b'{"a": "%b"}', b"a", LONG, None),
        (b'{"a": 1%b}', b" ", LONG, None),
        (b'{"a": "%b"}', b"\\n", LONG // 2, "MB of text"),
        (b'{"a": "%b", "b": "\\u4e2d"}', b"a", LONG, "MB of text"),
        (b'{"a": "data:%b\xc3\xa9"}', b"a", LONG, "MB of text"),
        (b'{"url": "data:,%b", "b": "\xc3\xa9"}', b"a", LONG, None),
        (b'{"data": "%b", "b": "\xc3\xa9"}', b"a", LONG, None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_body_that_is_costly_to_decode_is_refused_undecoded(template, piece, count, refusal):
    with pytest.raises(ApiError, match=refusal) if refusal else nullcontext():
        assert parse(template % (piece * count), token_field="prompt")


def test_token_ids_are_read_in_pieces_and_none_is_lost():
    ids = list(range(20_000))
    text = segments.completion_text(parse(json.dumps({"prompt": ids}).encode()))
    assert [ord(each) - 0x10000 for each in text] == ids


@given(st.lists(st.integers(0, 30), min_size=1, max_size=12), st.integers(0, 3))
@seeded
def test_a_cached_history_has_the_segments_of_one_hashed_anew(lengths, system_messages):
    messages = [system(prose(n, 700)) for n in range(system_messages)]
    messages += [user(prose(n, 50 * length)) for n, length in enumerate(lengths)]

    def parts(prompt):
        return [getattr(prompt, name) for name in prompt.__slots__]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "BLOCK_BYTES", 10**9)
        uncached = parts(prompt_of(*messages, tools=[TOOL]))
        patch.setattr(segments, "BLOCK_BYTES", 1000)
        patch.setattr(segments, "BLOCK_MESSAGES", 3)
        for turn in range(1, len(messages) + 1):
            prompt = prompt_of(*messages[:turn], tools=[TOOL])
    assert parts(prompt) == uncached


def test_a_later_turn_decodes_only_the_end_of_its_history(monkeypatch):
    history = [user(prose(n, 500)) for n in range(400)]
    prompt_of(*history)
    decoded, decode = [], segments.decode_messages

    def counting(array, fields):
        decoded.extend(json.loads(array))
        return decode(array, fields)

    monkeypatch.setattr(segments, "decode_messages", counting)
    prompt_of(*history, user("next"))
    assert 0 < len(decoded) <= segments.BLOCK_MESSAGES
    with pytest.raises(BadRequest, match=r"messages\[400\]\.role"):
        prompt_of(*history, {"role": 1})
