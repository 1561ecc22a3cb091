"""Keeps one engine's mirror current, and publishes it in the reports that an ACE engine sends."""

import asyncio
import logging
import secrets
import time
from itertools import count
from pathlib import Path
from typing import Any

from zmq.asyncio import Context

from bus.cache import FinishedRequest, IndexEvent, MarksReport, SendSnapshot, TreeReport
from bus.link import Link
from bus.publisher import MARKS_DELAY_SECONDS, TREE_DELAY_SECONDS, Publisher
from bus.topics import COMMANDS, INDEX, TREES, finished_requests
from workers.kv_events.mirror import CacheMirror
from workers.kv_events.subscription import Subscription, ranks_in
from workers.kv_events.wire import EventsLost, decode

EVENTS_LAG_SECONDS = 0.2  # a request's last events may come after its gateway's message
TAGS_SECONDS = 5.0  # after the first reuse, the wait for an event that names a request

log = logging.getLogger(__name__)


class KVEventReporter:
    def __init__(self, link: Link, folder: Path, endpoint: str, runtime: str) -> None:
        """`folder` is the engine's working directory."""
        self.ranks = ranks_in(folder)
        self.id = secrets.token_hex(8)
        self._link = link
        self._folder = folder
        self._endpoint = endpoint
        self._mirror = CacheMirror(counts_copies=runtime == "vllm")
        self._has_reused = asyncio.Event()
        self._mark_numbers, self._tree_numbers = count(), count()
        self._publishers: tuple[Publisher[Any], ...] = (
            Publisher(link, INDEX, self._marks_report, MARKS_DELAY_SECONDS),
            Publisher(link, TREES, self._tree_report, TREE_DELAY_SECONDS),
        )

    async def run(self) -> str:
        """Reports for as long as the events tell what the engine holds, then returns why not."""
        context, cause = Context(), "the worker could not follow its KV events"
        try:
            async with asyncio.TaskGroup() as tasks:
                for rank in self.ranks:
                    tasks.create_task(self._follow_events(context, rank))
                for publisher in self._publishers:
                    tasks.create_task(publisher.run())
                tasks.create_task(self._follow_requests(tasks))
                tasks.create_task(self._follow_commands())
                tasks.create_task(self._require_tags())
        except* EventsLost as lost:
            cause = str(lost.exceptions[0])
        except* Exception:  # the engine serves on without its tree
            log.exception("Could not follow the KV events of %s.", self._endpoint)
        finally:
            context.destroy(linger=0)
        return cause

    async def _follow_events(self, context: Context, rank: int) -> None:
        async for payload in Subscription(context, self._folder, rank).payloads():
            self._mirror.apply(decode(payload, rank), rank, time.time())
            self._wake()

    async def _follow_requests(self, tasks: asyncio.TaskGroup) -> None:
        async for requests in self._link.follow(finished_requests(self.id), replay=True):
            tasks.create_task(self._apply_requests(requests))

    async def _apply_requests(self, requests: list[FinishedRequest]) -> None:
        await asyncio.sleep(EVENTS_LAG_SECONDS)
        for request in requests:
            self._mirror.finished(request, time.time())
            if request.cached_tokens:
                self._has_reused.set()
        self._wake()

    async def _follow_commands(self) -> None:
        async for commands in self._link.follow(COMMANDS, replay=False):
            if SendSnapshot(endpoint=self._endpoint) in commands:
                self._wake(whole=True)

    async def _require_tags(self) -> None:
        await self._has_reused.wait()
        await asyncio.sleep(TAGS_SECONDS)
        if not self._mirror.has_tags:
            raise EventsLost("its KV events do not say which request stored a block")

    def _wake(self, *, whole: bool = False) -> None:
        for publisher in self._publishers:
            publisher.wake(whole=whole)

    def _marks_report(self, whole: bool) -> IndexEvent | None:
        marks = self._mirror.marks
        dropped, held = marks.changes()
        if not (whole or dropped or held):
            return None
        return MarksReport(
            **self._head(self._mark_numbers, whole),
            dropped=() if whole else dropped,
            held=marks.everything() if whole else held,
            block_tokens=self._mirror.block_tokens or 1,
        )

    def _tree_report(self, whole: bool) -> TreeReport | None:
        changes = self._mirror.journal.changes(whole=whole)
        if not (whole or any(changes)):
            return None
        head = self._head(self._tree_numbers, whole)
        return TreeReport(**head, **changes._asdict(), capacity_tokens=0)

    def _head(self, numbers: "count[int]", whole: bool) -> dict[str, Any]:
        sender = {"endpoint": self._endpoint, "boot_id": self.id}
        return {**sender, "sequence": next(numbers), "whole": whole, "at": time.time()}
