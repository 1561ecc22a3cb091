"""The queue of WebSocket frames for one subscriber."""

import asyncio
from collections import deque
from collections.abc import Callable

MAX_BACKLOG_BYTES = 32 * 2**20


class FrameQueue:
    """Never blocks the sender. A subscriber that falls too far behind gets a new snapshot."""

    def __init__(self, snapshot: Callable[[], str]) -> None:
        self._snapshot = snapshot
        self._frames: deque[str] = deque()
        self._backlog_bytes = 0
        self._needs_snapshot = True
        self._arrived = asyncio.Event()

    def put(self, frame: str) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self._frames.clear()
            self._backlog_bytes = 0
            self._needs_snapshot = True
        if not self._needs_snapshot:  # else the snapshot will hold this frame's change
            self._frames.append(frame)
            self._backlog_bytes += len(frame)
        self._arrived.set()

    async def next_frame(self) -> str:
        while not (self._frames or self._needs_snapshot):
            self._arrived.clear()
            await self._arrived.wait()
        if self._needs_snapshot:
            self._needs_snapshot = False
            return self._snapshot()
        self._backlog_bytes -= len(self._frames[0])
        return self._frames.popleft()
