"""Hand each request its tokens, and decide when its task wakes to send them.

Waking a task and writing to its socket cost more than the token itself. So tasks are woken a few
at a time, and the loop can turn to the device in between. One whose turn comes late sends several
tokens in one write.
"""

import asyncio
from collections import deque
from itertools import islice

from workers.engine.errors import RequestError
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.sequence import FinishReason

Output = tuple[SampledToken, FinishReason | None]

WAKES_AT_ONCE = 16


class OutputQueue:
    """One sequence's outputs, for one reader."""

    def __init__(self) -> None:
        self.items: deque[Output | RequestError] = deque()
        self._reader: asyncio.Future[None] | None = None

    async def get(self) -> Output:
        while not self.items:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if isinstance(output := self.items.popleft(), RequestError):
            raise output
        return output

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class Delivery:
    """The queues whose readers are due to wake, longest waiting first."""

    def __init__(self) -> None:
        self._due: dict[OutputQueue, None] = {}

    def __len__(self) -> int:
        return len(self._due)

    def put(self, queue: OutputQueue, output: Output | RequestError, *, at_once: bool) -> None:
        queue.items.append(output)
        if at_once:
            queue.wake()
        else:
            self._due[queue] = None

    def wake(self, count: int) -> None:
        for queue in list(islice(self._due, count)):
            del self._due[queue]
            queue.wake()
