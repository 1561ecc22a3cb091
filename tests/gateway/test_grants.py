"""A grant stands in for a dev key, briefly, and only if it was signed with the fleet's secret."""

import time

import pytest

from bus.catalog import Skills
from bus.engine import DIRECTIVE_FIELD, Hold
from bus.grant import GRANT_PREFIX, LIFETIME_SECONDS, WARM_UP_PREFIX, Grants, is_internal
from bus.secret import Secret
from tests.gateway.rig import dev_key, prose
from tests.messages import system, user

INSTRUCTIONS = system(prose("rules", 4000))


def pinning(rig, engine):
    return Grants(rig.secret).issue(dev_key(id=0), time.time(), engine.url, Hold("pin-1", 60))


async def test_a_grant_brings_its_own_skills_and_shares_its_keys_limit(rig):
    engine = await rig.start()
    await rig.publish(keys=(dev_key(rpm=2),))
    grant = Grants(rig.secret).issue(dev_key(rpm=2, skills=Skills(False, False)), time.time())
    assert [(await rig.chat(key=key)).status for key in (grant, "key", grant)] == [200, 200, 429]
    assert [each.body["enable_radix_attention"] for each in engine.requests] == [False, True]
    assert GRANT_PREFIX not in str(engine.requests)


async def test_a_client_cannot_pass_its_request_off_as_the_fleets_own(rig):
    await rig.start()
    body = {"model": "chat", "messages": [user("Hi")], "request_id": "copy_1", "comparison": True}
    await rig.post(body, headers={"x-request-id": "copy_1", "user-agent": "ace-fleet-playground"})
    await rig.post(body, key=Grants(rig.secret).issue(dev_key(), time.time(), comparison=True))
    assert [(is_internal(each.request_id), each.dev_key) for each in await rig.usage(2)] == [
        (False, 1),
        (True, 0),
    ]


@pytest.mark.parametrize("flaw", ["old", "key expired", "other secret", "cut", "not base64"])
async def test_a_flawed_grant_is_refused(rig, flaw):
    engine = await rig.start()
    grants, now = Grants(rig.secret), time.time()
    grant = {
        "old": grants.issue(dev_key(), now - LIFETIME_SECONDS - 1),
        "key expired": grants.issue(dev_key(expires_at=now - 1), now),
        "other secret": Grants(Secret("another secret, long enough")).issue(dev_key(), now),
        "cut": grants.issue(dev_key(), now)[:-8],
        "not base64": f"{GRANT_PREFIX}é",
    }[flaw]
    assert (await rig.chat(key=grant)).status == 401
    assert engine.requests == []


async def test_a_pin_reaches_each_ace_engine_and_covers_only_its_own_messages(rig):
    await rig.start(engines=3, owned_by="ace")
    await rig.publish(draining=(rig.engines[0].url,))
    for engine in rig.engines:
        answer = await rig.chat(INSTRUCTIONS, key=pinning(rig, engine), stream=True)
        assert answer.endpoint == engine.url
        assert answer.headers["x-request-id"].startswith(WARM_UP_PREFIX)
        (sent,) = (each.body for each in engine.requests)
        assert sent[DIRECTIVE_FIELD]["pin"] == {"name": "pin-1", "seconds": 60}
        assert (sent["max_tokens"], "stream" in sent) == (1, False)
        assert [message["role"] for message in sent["messages"]] == ["system", "user"]

    real = await rig.chat(INSTRUCTIONS, user("A question"))
    directive = rig.engine_at(real.endpoint).requests[-1].body[DIRECTIVE_FIELD]
    assert directive["marks"][:-1] == sent[DIRECTIVE_FIELD]["marks"]
    assert directive["pin"] is None
    assert [record.request_id for record in await rig.usage(1)] == [real.headers["x-request-id"]]


async def test_a_pin_warms_an_outside_engine_for_its_tenant_alone(rig):
    await rig.start(engines=3)
    await rig.publish(keys=(dev_key(), dev_key("other", id=2, tenant="other")))
    warmed = rig.engines[1]
    await rig.chat(INSTRUCTIONS, key=pinning(rig, warmed))
    assert DIRECTIVE_FIELD not in warmed.requests[0].body
    answer = await rig.chat(INSTRUCTIONS, user("A question"))
    assert (answer.endpoint, answer.cached > 950) == (warmed.url, True)
    assert (await rig.chat(INSTRUCTIONS, user("A question"), key="other")).cached == 0


async def test_a_grant_for_one_endpoint_tries_no_other(rig):
    chosen, other = await rig.start(engines=2), rig.engines[1]
    refusal = {"error": {"message": "900 of 512 tokens", "code": "pin_refused"}}
    chosen.refusal = (409, refusal)
    assert (await rig.chat(key=pinning(rig, chosen))).json == refusal
    await chosen.stop()
    assert (await rig.chat(key=pinning(rig, chosen))).status == 503
    assert other.requests == []
