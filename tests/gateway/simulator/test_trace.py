"""Traces as people save them."""

import gzip
import io
import json

import pytest

from gateway.simulator import TraceError, json_lines, read_trace
from tests.gateway.simulator.traces import line, saved

LINES = [line([1, 2], 700, at=0), line([1, 3], 900, at=1000), line([4], 20, at=2000)]
CLEAN = saved(LINES)


def read(data):
    requests = read_trace(io.BytesIO(data)).requests
    return [(*request[:3], request.blocks.tolist()) for request in requests]


SAVED = {
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "BOM in gzip": gzip.compress(b"\xef\xbb\xbf" + CLEAN),
    "UTF-16": CLEAN.decode().encode("utf-16"),
    "blank lines": b"\n \n" + CLEAN.replace(b"\n", b" \n\t\n"),
    "no last line end": CLEAN.rstrip(),
    "unsorted": saved(reversed(LINES)),
    "untimed": saved({**each, "timestamp": None} for each in LINES),
    "epoch times": saved({**each, "timestamp": each["timestamp"] + 1.7e12} for each in LINES),
    "floats and strings": CLEAN.replace(b"700", b"700.0").replace(b"900", b'"900"'),
    "other fields": saved({**each, "session": {"id": 1}} for each in LINES),
}


@pytest.mark.parametrize("way", SAVED)
def test_it_reads_the_same(way):
    assert read(SAVED[way]) == [(0, 700, 10, [1, 2]), (1, 900, 10, [1, 3]), (2, 20, 10, [4])]


def test_a_line_without_a_time_or_lengths_follows_the_one_before():
    data = saved([{"hash_ids": [1]}, line([2], at=5000), {"hash_ids": [3]}, line([4], at=4000)])
    assert [(at, tokens, ids) for at, tokens, _, ids in read(data)] == [
        (0, 512, [1]),
        (0, 512, [4]),
        (1, 512, [2]),
        (1, 512, [3]),
    ]


def test_ids_of_any_size_stay_equal_or_apart():
    ids = [0, -1, 2**63, 2**64 - 1, 2**64, 2**256, 2**256 + 1, "9f86d0"]
    first, second = (request[3] for request in read(saved([line(ids), line(ids)])))
    assert first == second
    assert len(set(first)) == len(ids)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b"{oops", "malformed"),
        ('{"hash_ids": ["é"]}'.encode("cp1252"), "not UTF-8"),
        (b"[1, 2]", "Expected `object`"),
        (b'{"messages": []}', "hash_ids"),
        (b'{"hash_ids": [[1]]}', "hash_ids"),
        (b'{"hash_ids": [1], "input_length": -1}', "input_length"),
        (b'{"hash_ids": [1], "timestamp": "nan"}', "timestamp"),
        (b'{"hash_ids": [1, 2, 3, 4], "input_length": 60}', "perhaps 16 tokens"),
        (b'{"x": ' + b"[" * 100_000, "recursion"),
        (b" " * (17 << 20), "longer than 16 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number_in_the_file(bad, words):
    with pytest.raises(TraceError, match=r"^line 5: ") as refused:
        read(CLEAN + b"\n" + bad + b"\n" + CLEAN)
    assert words in str(refused.value)


@pytest.mark.parametrize(("value", "indent"), [(LINES, None), (LINES, 2), (LINES[0], 2)])
def test_json_that_is_not_in_lines_is_told_how_to_convert(value, indent):
    with pytest.raises(TraceError, match=r"^line 1: .*jq -c"):
        read(json.dumps(value, indent=indent).encode())


def test_an_empty_or_cut_file_is_refused():
    with pytest.raises(TraceError, match="no requests"):
        read(b"\n")
    with pytest.raises(TraceError, match="cut short"):
        read(gzip.compress(CLEAN)[:-12])


@pytest.mark.parametrize("limit", ["max_requests", "max_blocks"])
def test_reading_stops_at_the_limit_that_is_asked_for(limit):
    with pytest.raises(TraceError, match="at most"):
        read_trace(io.BytesIO(CLEAN), **{limit: 2})


@pytest.mark.parametrize("limit", ["MAX_LINES", "MAX_CHARACTERS"])
def test_reading_stops_at_a_limit(monkeypatch, limit):
    monkeypatch.setattr(json_lines, limit, 2)
    with pytest.raises(TraceError, match="at most"):
        read(CLEAN)
