"""One scrape for all the processes that share a port, whichever of them is asked.

Each process takes a number, and gives its own page to the others over a socket in a private folder.
"""

import asyncio
import fcntl
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

ANSWER_SECONDS = 3.0

_FAMILY = re.compile(rb"^(# HELP .*\n# TYPE .*\n)((?:\w.*\n)*)", re.MULTILINE)
_SAMPLE = re.compile(rb"^(\w+)(\{?)", re.MULTILINE)


class Siblings:
    def __init__(self, folder: Path, own_page: Callable[[], bytes]) -> None:
        self._folder = folder
        self._own_page = own_page

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        with self._lowest_free_number() as number:
            path = self._folder / f"{number}.socket"
            with closing(await asyncio.start_unix_server(self._answer, path)):
                yield

    async def page(self) -> bytes:
        """Each sample has a `process` label. A process that does not answer has no samples."""
        paths = {path.stem: path for path in sorted(self._folder.glob("*.socket"))}
        pages = await asyncio.gather(*map(_ask, paths.values()))
        return merged(dict(zip(paths, pages, strict=True)))

    @contextmanager
    def _lowest_free_number(self) -> Iterator[int]:
        """A replacement takes the number of the process that died, so labels stay bounded."""
        for number in count():
            with (self._folder / f"{number}.lock").open("w") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield number
                return

    def _answer(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(self._own_page())


def merged(pages: Mapping[str, bytes]) -> bytes:
    """Prometheus wants a family's samples together, under one heading."""
    families: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for process, page in pages.items():
        for heading, samples in _FAMILY.findall(page):
            families[heading].append(_labelled(samples, b'process="%b"' % process.encode()))
    return b"".join(heading + b"".join(samples) for heading, samples in families.items())


def _labelled(samples: bytes, label: bytes) -> bytes:
    return _SAMPLE.sub(lambda at: b"%b{%b%b" % (at[1], label, b"," if at[2] else b"}"), samples)


async def _ask(path: Path) -> bytes:
    with suppress(OSError):  # a time-out too
        async with asyncio.timeout(ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                return await reader.read()
    return b""
