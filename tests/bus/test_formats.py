"""Processes of different releases share one Redis during an upgrade."""

import msgspec
import pytest

from bus import codec
from bus.catalog import Catalog
from bus.codec import Codec
from bus.topics import CATALOG, USAGE
from bus.usage import UsageRecord

RECORD = UsageRecord(request_id="r", at=1.0, dev_key=1, tenant="t", api="a", model="m", status=200)
# RECORD as format 1 wrote it. Records wait in Redis through an upgrade, so it must stay readable.
FORMAT_1 = bytes.fromhex(
    "01d148bd4668487f21f9f55e1b09705e5fbf6c4fbfe16990f7278646a12867ec9cde0011aa726571756573745f69"
    "64a172a26174cb3ff0000000000000a76465765f6b657901a674656e616e74a174a3617069a161a56d6f64656ca1"
    "6dab6d6f64656c5f616c696173a0ab64657374696e6174696f6ea0a8656e64706f696e74a0a6737461747573ccc8"
    "a673747265616dc2ad70726f6d70745f746f6b656e73c0ad6361636865645f746f6b656e73c0b1636f6d706c6574"
    "696f6e5f746f6b656e73c0a7747466745f6d73c0ab6475726174696f6e5f6d73cb0000000000000000aa75736572"
    "5f6167656e74a0"
)


@pytest.fixture
def from_the_next_release(link, monkeypatch):
    async def publish(stream, message):
        with monkeypatch.context() as later:
            later.setattr(codec, "FORMAT", codec.FORMAT + 1)
            await link.publish(stream, [message])

    return publish


def test_format_1_is_read(secret):
    assert Codec(secret).decode(USAGE.key, FORMAT_1, UsageRecord) == RECORD


async def test_a_field_from_a_later_release_is_skipped(link):
    await link.publish(USAGE, [msgspec.to_builtins(RECORD) | {"joules": 3}])
    assert await link.latest(USAGE) == RECORD


async def test_a_newer_format_is_ignored_and_counted(link, from_the_next_release):
    before = codec.ignored["newer_format"]
    await from_the_next_release(CATALOG, Catalog(version="unreadable"))
    assert await link.latest(CATALOG) is None
    assert codec.ignored["newer_format"] == before + 1


async def test_usage_in_a_newer_format_waits_for_the_upgrade(
    link, from_the_next_release, monkeypatch
):
    await link.publish(USAGE, [RECORD])
    await from_the_next_release(USAGE, RECORD)
    await link.publish(USAGE, [RECORD])
    assert len(await link.oldest(USAGE, 10)) == 1
    monkeypatch.setattr(codec, "FORMAT", codec.FORMAT + 1)
    assert [records for _, records in await link.oldest(USAGE, 10)] == [[RECORD]] * 3


async def test_an_unsigned_entry_with_a_high_format_does_not_block_usage(link):
    await link.redis.xadd(USAGE.key, {b"m": b"\xff" + FORMAT_1[1:]})
    await link.publish(USAGE, [RECORD])
    assert [records for _, records in await link.oldest(USAGE, 10)] == [[], [RECORD]]


@pytest.mark.parametrize("raw", [b"", b"\x01", FORMAT_1[:33], FORMAT_1[:-1], FORMAT_1 + b"\0"])
def test_a_truncated_message_is_ignored(secret, raw):
    reader = Codec(secret)
    assert reader.decode(USAGE.key, raw, UsageRecord) is None
    assert reader.ignored == {"unsigned": 1}
