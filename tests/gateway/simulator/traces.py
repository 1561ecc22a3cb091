"""Traces with known shapes."""

import io
import json
import random
from itertools import count

from gateway.simulator import read_trace


def line(ids, tokens=None, at=0, reply=10):
    tokens = 512 * len(ids) if tokens is None else tokens
    return {"timestamp": at, "input_length": tokens, "output_length": reply, "hash_ids": ids}


def saved(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


def trace_of(lines):
    return read_trace(io.BytesIO(saved(lines)))


def conversations(seed, sessions=24, requests=400):
    """Sessions that grow behind one system prompt. Each prompt ends in a partial block."""
    rng, ids = random.Random(seed), count(4)
    histories = [[0, 1, 2, 3] for _ in range(sessions)]
    for number in range(requests):
        history = rng.choice(histories)
        if rng.random() < 0.1:
            del history[4:]
        history += [next(ids) for _ in range(rng.randint(1, 3))]
        tokens = 512 * len(history) + rng.randint(1, 511)
        yield line([*history, next(ids)], tokens, at=300 * number, reply=rng.randint(20, 200))
