"""A small trace, and traffic for the planner to find."""

import json

import numpy as np

from fleet.live.traffic import SentRequest

# Four prompts of two blocks, asked in turn three times: 4,096 tokens hold them all.
TRACE = "".join(
    json.dumps({"timestamp": 1000 * n, "input_length": 1024, "hash_ids": [n % 4, 10 + n % 4]})
    + "\n"
    for n in range(12)
).encode()


def sent(at, *segments):
    """Each segment is a hash and its estimated tokens. The engine counted twice as many."""
    hashes, tokens = (np.array(column, "<i8") for column in zip(*segments, strict=True))
    return SentRequest(at, "default", hashes.tobytes(), tokens.tobytes(), 2 * int(tokens.sum()), 7)
