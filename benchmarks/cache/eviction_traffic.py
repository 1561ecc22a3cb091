"""Generated traces of block ids, each designed to mislead a policy that learns."""

from collections.abc import Callable, Iterator
from itertools import count
from random import Random

import numpy as np

from gateway.simulator import Request, Trace

BLOCK_TOKENS = 512
REQUESTS = 4000
PER_SECOND = 2.0

Blocks = list[int]
Sent = tuple[float, Blocks, int]  # when, the prompt, and the reply's tokens


class Source(Random):
    """A seeded random source that also hands out new block ids."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._ids = count()

    def blocks(self, typical: float) -> Blocks:
        length = 1 + int(typical * self.lognormvariate(0, 0.7))
        return [next(self._ids) for _ in range(length)]

    def reply(self) -> int:
        return int(self.lognormvariate(5, 1))

    def arrivals(self, share: float = 1.0) -> Iterator[float]:
        now = 0.0
        for _ in range(int(REQUESTS * share)):
            now += self.expovariate(PER_SECOND * share)
            yield now


def conversations(source: Source) -> Iterator[Sent]:
    """Nothing about a turn says whether another will follow."""
    systems = [source.blocks(3) for _ in range(8)]
    for now in source.arrivals(1 / 4):
        prompt = source.choice(systems) + source.blocks(8)
        yield now, prompt, source.reply()
        while source.random() < 3 / 4:
            now, prompt = now + source.lognormvariate(3, 1), prompt + source.blocks(1)
            yield now, prompt, source.reply()


def documents(source: Source) -> Iterator[Sent]:
    """Questions about documents, of which a few are popular."""
    library = [source.blocks(16) for _ in range(1500)]
    popularity = np.cumsum(1 / np.arange(1, len(library) + 1)).tolist()
    for now in source.arrivals():
        [document] = source.choices(library, cum_weights=popularity)
        yield now, document + source.blocks(0), source.reply()


def bursts(source: Source) -> Iterator[Sent]:
    """Ten questions about each document and then no more, so that past hits mislead."""
    for now in source.arrivals(1 / 10):
        document = source.blocks(24)
        for _ in range(10):
            now += source.expovariate(1 / 8)
            yield now, document + source.blocks(0), source.reply()


def recency(source: Source) -> Iterator[Sent]:
    """Only the order of last use decides what comes back, so LRU cannot be beaten."""
    stack: list[Blocks] = []
    for now in source.arrivals():
        depth = int(4000 ** source.random())
        stack.append(stack.pop(-depth) if depth <= len(stack) else source.blocks(16))
        yield now, stack[-1] + source.blocks(0), source.reply()


def reversals(source: Source) -> Iterator[Sent]:
    """Long replies are followed up, then short ones are, and the time between turns changes too."""
    for now in source.arrivals(1 / 2):
        prompt, later = source.blocks(16), now
        odd_phase = int(4 * now * PER_SECOND / REQUESTS) % 2
        while True:
            yield later, prompt, (reply := source.reply())
            if source.random() > (0.8 if (reply > 150) == odd_phase else 0.2):
                break
            later += source.lognormvariate(4 if odd_phase else 2, 0.7)
            prompt = prompt + source.blocks(1)


TRAFFIC: dict[str, Callable[[Source], Iterator[Sent]]] = {
    make.__name__: make for make in (conversations, documents, bursts, recency, reversals)
}


def generate(name: str, seed: int = 0) -> Trace:
    requests = [
        Request(now, len(blocks) * BLOCK_TOKENS, reply, np.array(blocks))
        for now, blocks, reply in sorted(TRAFFIC[name](Source(seed)))
    ]
    return Trace(requests, BLOCK_TOKENS)
