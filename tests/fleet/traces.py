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


def sent(at, *segments, prompt, cached=0, reply=0, **fields):
    """Each segment is a hash and its estimated tokens. The other counts are the engine's."""
    hashes, tokens = (np.array(column, "<i8").tobytes() for column in zip(*segments, strict=True))
    usual = {"ended_at": at + 0.5, "destination": "gpus", "endpoint": "http://127.0.0.1:9001"}
    counts = {"prompt_tokens": prompt, "cached_tokens": cached, "completion_tokens": reply}
    return SentRequest(at=at, **usual | counts | {"hashes": hashes, "tokens": tokens} | fields)
