"""What it costs a worker to follow an engine's KV events, with a full cache that keeps evicting.

Conversations share a system prompt, and each new one evicts the oldest. With pages of one token
the events are SGLang's: one for each stored or removed node. With larger blocks they are vLLM's:
one for each block of a reply, and one for each removed block.
"""

import random
import time
from array import array
from collections import deque
from collections.abc import Iterator

import click
import msgspec
import psutil

from bus.cache import Chain, FinishedRequest, request_tag
from workers.kv_events.mirror import CacheMirror
from workers.kv_events.wire import REMOVED, STORED, decode

SYSTEM_TOKENS, PROMPT_TOKENS, REPLY_TOKENS = 2_048, 4_096, 256
SEGMENT_TOKENS = 128


class Engine:
    def __init__(self, block: int, capacity_tokens: int) -> None:
        self._block = block
        self._room = capacity_tokens // (PROMPT_TOKENS + REPLY_TOKENS)
        self._random = random.Random(0)
        self._conversations: deque[bytes] = deque()
        self._system = self._hashes(SYSTEM_TOKENS // block)
        self._system_segments = self._hashes(SYSTEM_TOKENS // SEGMENT_TOKENS)
        self.first_step = _step([self._stored(self._system, None, "")])

    def serve(self, request_id: str) -> Iterator[bytes]:
        """The steps of one request."""
        block = self._block
        own, tag = (
            self._hashes((PROMPT_TOKENS + REPLY_TOKENS) // block),
            request_tag(request_id, "t"),
        )
        self._conversations.append(own.tobytes())
        gone = []
        if len(self._conversations) > self._room:
            gone = array("q", self._conversations.popleft()).tolist()
        ends = (
            [PROMPT_TOKENS, len(own)] if block == 1 else range(PROMPT_TOKENS // block, len(own) + 1)
        )
        start, parent = 0, self._system[-1]
        for end in ends:
            removed = [gone] if not start else []
            if block > 1:
                removed = [[each] for each in gone[::-1][start:end]]
            events = [{"type": REMOVED, "block_hashes": each, "medium": "GPU"} for each in removed]
            yield _step([*events, self._stored(own[start:end], parent, tag)])
            start, parent = end, own[end - 1]

    def finished(self, request_id: str) -> FinishedRequest:
        segments = self._system_segments + self._hashes(PROMPT_TOKENS // SEGMENT_TOKENS)
        sizes = array("q", [SEGMENT_TOKENS] * len(segments))
        return FinishedRequest(
            request_id=request_id,
            chain=Chain("t", segments.tobytes(), sizes.tobytes()),
            estimated_tokens=sum(sizes),
            prompt_tokens=sum(sizes),
            cached_tokens=SYSTEM_TOKENS,
        )

    def _hashes(self, count: int) -> "array[int]":
        return array("q", self._random.randbytes(8 * count))

    def _stored(self, hashes: "array[int]", parent: int | None, tag: str) -> object:
        return {
            "type": STORED,
            "block_hashes": hashes.tolist(),
            "parent_block_hash": parent,
            "token_ids": [50_000] * len(hashes) * self._block,
            "block_size": self._block,
            "medium": "GPU",
            "session_id": tag,
        }


def _step(events: list[object]) -> bytes:
    return msgspec.msgpack.encode([0.0, events])


@click.command(help=__doc__)
@click.option("--block", default=16, help="Tokens in a block.")
@click.option("--capacity", default=1_000_000, help="Tokens in the cache.")
@click.option("--requests", default=1_000)
def main(block: int, capacity: int, requests: int) -> None:
    engine, mirror = Engine(block, capacity), CacheMirror(counts_copies=block > 1)
    mirror.apply(decode(engine.first_step, 0), 0, 0.0)
    memory_before, seconds = psutil.Process().memory_info().rss, 0.0
    for number in range(requests):
        steps, finished = list(engine.serve(str(number))), engine.finished(str(number))
        began = time.process_time()
        for step in steps:
            mirror.apply(decode(step, 0), 0, 0.0)
        mirror.finished(finished, 0.0)
        msgspec.msgpack.encode((mirror.journal.changes(whole=False), mirror.marks.changes()))
        seconds += time.process_time() - began
    tokens = requests * (PROMPT_TOKENS + REPLY_TOKENS)
    megabytes = (psutil.Process().memory_info().rss - memory_before) / 1e6
    click.echo(f"CPU for a request: {1000 * seconds / requests:.2f} ms")
    click.echo(f"Share of a core at 50,000 new tokens a second: {50_000 * seconds / tokens:.1%}")
    click.echo(f"Memory: {megabytes:.0f} MB, in {len(mirror.journal.nodes):,} nodes")


if __name__ == "__main__":
    main()
