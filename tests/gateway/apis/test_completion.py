"""However an engine cuts up its tool calls, clients get whole blocks, one after another."""

import json

import pytest

from gateway.apis.completion import BlockDelta, BlockStart, BlockStop, Completion
from gateway.errors import ApiError
from tests.gateway.apis.replies import call_delta as call

A, B = ("f", '{"x": 1}'), ("g", '{"y": 2}')


def shown(deltas):
    """The name and text of each block, as a client would put them together."""
    completion, steps = Completion("req_1"), []
    for delta in deltas:
        steps += completion.read(json.dumps({"choices": [{"delta": delta}]}).encode())
    blocks, current = [], None
    for step in [*steps, *completion.end()]:
        assert current is (None if isinstance(step, BlockStart) else step.block)
        current = None if isinstance(step, BlockStop) else step.block
        if isinstance(step, BlockStart):
            blocks.append([step.block.name, ""])
        elif isinstance(step, BlockDelta):
            blocks[-1][1] += step.piece
    assert current is None
    assert len({block.call_id for block in completion.blocks}) == len(blocks)
    return [tuple(block) for block in blocks]


CUTS = {
    "interleaved": [call(0, '{"x"', "f"), call(1, '{"y"', "g"), call(0, ": 1}"), call(1, ": 2}")],
    "names first": [call(0, "", "f"), call(1, "", "g"), call(1, B[1]), call(0, A[1])],
    "all at index 0": [call(0, A[1], "f", "a"), call(0, B[1], "g", "b")],
    "names repeated": [call(0, '{"x"', "f", "a"), call(0, ": 1}", "f", "a"), call(1, B[1], "g")],
    "objects": [call(0, {"x": 1}, "f"), call(1, {"y": 2}, "g")],
    "white space": [call(0, '{"x"', "f"), {"content": "\n"}, call(0, ": 1}"), call(1, B[1], "g")],
}


@pytest.mark.parametrize("cut", CUTS)
def test_two_calls_come_out_whole(cut):
    assert shown(CUTS[cut]) == [A, B]


def test_a_name_may_come_in_pieces():
    assert shown([call(0, None, "get_"), call(0, None, "time")]) == [("get_time", "{}")]


def test_text_that_interrupts_a_call_follows_it():
    deltas = [call(0, '{"x"', "f"), {"content": "Done."}, call(0, ": 1}")]
    assert shown(deltas) == [A, ("", "Done.")]


def test_a_reply_that_the_engine_aborted_is_a_failure():
    with pytest.raises(ApiError, match="abort"):
        list(Completion("req_1").read(b'{"choices": [{"finish_reason": "abort"}]}'))
