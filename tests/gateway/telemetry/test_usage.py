"""Every request leaves a record, which is kept until control has stored it."""

from bus.topics import USAGE
from bus.usage import UsageRecord
from gateway.telemetry.refusals import KEPT_EACH_MINUTE
from gateway.telemetry.usage import BATCH_RECORDS, UsageBuffer
from tests.gateway.rig import Rig, dev_key, prose
from tests.messages import user
from tests.parts import eventually


async def test_a_record_has_the_counts_and_no_text(rig):
    engine = await rig.start()
    question = user(prose("secret", 2000))
    answers = [await rig.chat(question), await rig.chat(question, stream=True)]
    answers.append(await rig.chat(model="nope"))
    plain, streamed, refused = records = await rig.usage(3)

    assert [each.request_id for each in records] == [a.headers["x-request-id"] for a in answers]
    assert (plain.endpoint, plain.destination, plain.status) == (engine.url, "pool", 200)
    assert (plain.cached_tokens, plain.completion_tokens, plain.stream) == (0, 5, False)
    assert streamed.prompt_tokens == engine.requests[1].prompt_tokens
    assert streamed.cached_tokens == engine.requests[1].cached_tokens > 0
    assert 0 < streamed.ttft_ms <= streamed.duration_ms
    assert (refused.status, refused.model, refused.endpoint) == (404, "nope", "")
    assert "secret" not in repr(records)


async def test_refusals_are_counted_in_full_and_recorded_as_a_sample(rig):
    await rig.start()
    await rig.publish(keys=(dev_key(rpm=1), dev_key("other", 2)))
    for _ in range(300):
        await rig.chat()
    await rig.chat(key="other", model="nope")
    await rig.state.refusals.flush()

    async def all_counted():
        records = await rig.usage(1)
        return records if sum(each.count for each in records) == 301 else None

    records = await eventually(all_counted)
    assert len(records) < KEPT_EACH_MINUTE + 10
    assert {each.status for each in records if each.count == 1} == {200, 429, 404}


async def test_a_stop_sends_the_records_that_waited_for_room(link, monkeypatch):
    monkeypatch.setattr("gateway.telemetry.usage.FULL_STREAM_ENTRIES", 1)
    buffer = UsageBuffer("gateway")
    usual = {"at": 0, "dev_key": 1, "tenant": "t", "api": "", "model": "", "status": 200}
    for request_id in "ab":
        buffer.add(UsageRecord(request_id=request_id, **usual))
        await buffer.deliver(link)
    assert await link.length(USAGE) == 1
    await buffer.deliver_all(link)
    assert await link.length(USAGE) == 2


async def test_a_missing_count_is_unknown_and_the_flag_is_named(rig):
    engine = await rig.start(reports_cached=False)
    for _ in range(3):
        await rig.chat()
    assert [record.cached_tokens for record in await rig.usage(3)] == [None] * 3
    assert "--enable-prompt-tokens-details" in rig.status_of(engine).advice


async def test_a_record_is_let_go_once_its_entry_is_deleted(rig):
    await rig.start()
    await rig.chat()
    await rig.usage(1)
    assert rig.state.usage.kept == 1
    await rig.link.delete(USAGE, [entry for entry, _ in await rig.link.oldest(USAGE, 10)])
    await eventually(lambda: rig.state.usage.kept == 0)
    assert await rig.link.oldest(USAGE, 10) == []


async def test_requests_and_their_records_survive_redis_coming_back_empty(own_redis, secret):
    async with Rig(own_redis.url, secret) as rig:
        await rig.start()
        before = await rig.chat()
        await rig.usage(1)
        own_redis.stop()
        during = await rig.chat()
        assert during.status == 200
        own_redis.start()
        await rig.link.redis.connection_pool.disconnect()

        async def both_are_there():
            found = {record.request_id for record in await rig.usage(1)}
            return found == {answer.headers["x-request-id"] for answer in (before, during)}

        await eventually(both_are_there)


def test_the_buffer_is_bounded_and_counts_what_it_drops():
    buffer = UsageBuffer("gateway", max_records=2 * BATCH_RECORDS)
    record = UsageRecord(request_id="r", at=0, dev_key=1, tenant="t", api="", model="", status=200)
    for _ in range(10 * BATCH_RECORDS):
        buffer.add(record)
    assert (buffer.kept, buffer.dropped) == (2 * BATCH_RECORDS, 8 * BATCH_RECORDS)
