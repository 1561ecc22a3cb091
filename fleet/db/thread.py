"""SQL for a background task: off the event loop, on one thread with one connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from django.db import Error as DatabaseError
from django.db import connection

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class SqlThread:
    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)

    async def call(self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Calls run in the order made. After a DatabaseError, the next one connects anew."""

        def run() -> T:
            try:
                return function(*arguments)
            except DatabaseError:
                _disconnect()
                raise

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def close(self) -> None:
        self._thread.submit(_disconnect)
        self._thread.shutdown(wait=False)


def _disconnect() -> None:
    connection.close()  # `connection` must be looked up on the thread that owns it
