"""Disk space that `up` takes at its start, for usage that the database cannot take at its stop."""

import asyncio
import logging
import os
import shutil
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import chain
from pathlib import Path

import msgspec
from click import ClickException

from bus.link import BusError, Link
from bus.topics import USAGE
from bus.usage import UsageRecord

RESERVE_BYTES = 8 << 20  # over 100,000 records, compressed
RECORDS_PER_ENTRY = 100

log = logging.getLogger(__name__)


@asynccontextmanager
async def usage_kept_in(reserve: Path, link: Link) -> AsyncIterator[None]:
    """Keeps the usage in a private Redis from one run to the next.

    The file stays as it is until the stop. Its records may thus come twice, and SQL ignores that.
    """
    records = _read(reserve)
    starts = range(0, len(records), RECORDS_PER_ENTRY)
    await link.publish_each(USAGE, [records[at : at + RECORDS_PER_ENTRY] for at in starts])
    try:
        has_room = shutil.disk_usage(reserve.parent).free > 2 * RESERVE_BYTES
        _write(reserve, records, RESERVE_BYTES if has_room else 0)
    except OSError as error:
        log.warning("%s cannot be written: %s.", reserve, error.strerror)
    try:
        yield
    except asyncio.CancelledError:  # a signal, which is no failure in itself
        if problem := await _save(reserve, link):
            raise ClickException(problem) from None
        raise
    except BaseException:
        if problem := await _save(reserve, link):
            log.warning("%s", problem)
        raise


async def _save(reserve: Path, link: Link) -> str | None:
    """What to tell the user, if any records are left."""
    try:
        entries = await link.oldest(USAGE, USAGE.max_entries)
    except BusError:
        return "The private Redis is away, so usage that was not yet in the database is lost."
    records = list(chain.from_iterable(batch for _, batch in entries))
    unsaved = f"The database did not take {len({*records}):,} usage records. Is its disk full?"
    try:
        _write(reserve, records)
    except OSError as error:
        return f"{unsaved} They are lost: {reserve}: {error.strerror}." if records else None
    return (
        f"{unsaved} They are kept in {reserve}, and the next start stores them."
        if records
        else None
    )


def _read(reserve: Path) -> list[UsageRecord]:
    try:
        packed = zlib.decompressobj().decompress(reserve.read_bytes())  # it ignores the padding
        return msgspec.msgpack.decode(packed, type=list[UsageRecord])
    except FileNotFoundError:
        return []
    except (OSError, zlib.error, msgspec.DecodeError) as error:
        log.warning("Any usage in %s is lost, as it cannot be read: %s", reserve, error)
        return []


def _write(reserve: Path, records: list[UsageRecord], size: int = 0) -> None:
    """Writes over the file's blocks, which needs no free space, and pads it to `size`."""
    packed = zlib.compress(msgspec.msgpack.encode(records))
    with os.fdopen(os.open(reserve, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        file.write(packed)
        # Random, since a file system may store zeros in no space.
        file.write(os.urandom(max(0, size - file.seek(0, os.SEEK_END))))
        file.flush()
        os.fsync(file.fileno())
