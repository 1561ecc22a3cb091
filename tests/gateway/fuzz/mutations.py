"""Seeded damage to good input. ACE_FUZZ_EXAMPLES=200 makes the round 200 times longer, and random.

A failure prints its seed, and ACE_FUZZ_SEED repeats that round.
"""

import copy
import json
import os
import random

LONG_ROUND = int(os.environ.get("ACE_FUZZ_EXAMPLES", "0"))
SEED = int(os.environ.get("ACE_FUZZ_SEED") or (LONG_ROUND and random.getrandbits(32)))
PATIENCE_SECONDS = 30  # for one input; past it, that is a hang

VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**31, 2**63, -(10**30), 1e308, float("nan")),
    *("", " ", "\0", "\ud83d", "é😀", "x" * 5000, "text", "user", "tool", "function", "{}"),
    *([], {}, [[]], [None], [{}], [""], [1, "a"], {"type": None}, {"type": "text"}, {"": {}}),
]
SPLINTERS = [
    *(b"\r\n", b"\n\n", b"\r", b"\0", b"\xff", b"\xc3", b"\xef\xbb\xbf", b'"', b"\\", b"\\ud800"),
    *(b"{", b"}", b"[" * 200, b",", b":", b" ", b"%", b"-1", b"9" * 30, b"1e999", b"data: "),
]


def rounds(examples):
    """A generator of its own for each example."""
    print(f"ACE_FUZZ_SEED={SEED}")
    return (random.Random(f"{SEED}:{number}") for number in range(examples * (LONG_ROUND or 1)))


def misshapen(rng, value):
    """JSON in which up to three parts are dropped, replaced, or copied from elsewhere in it."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 3)):
        places = list(_places(root))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        if holder is not root and rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(
                other[other_key] if rng.random() < 0.3 else rng.choice(VALUES)
            )
    return json.dumps(root[0]).encode()


def mangled(rng, data):
    """Bytes in which up to three stretches are cut, doubled, or replaced."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 4, 40, len(data)])
        patch = rng.choice([b"", data[start:end] * 2, rng.randbytes(1), rng.choice(SPLINTERS)])
        data = data[:start] + patch + data[end:]
    return data


def damaged(rng, value):
    return misshapen(rng, value) if rng.random() < 0.7 else mangled(rng, json.dumps(value).encode())


def in_pieces(rng, data):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.randint(0, 6)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
