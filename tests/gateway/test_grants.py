"""A grant stands in for a dev key, briefly, and only if it was signed with the fleet's secret."""

import time

import pytest

from bus.catalog import Skills
from bus.grant import GRANT_PREFIX, LIFETIME_SECONDS, Grants
from bus.secret import Secret
from tests.gateway.rig import dev_key


async def test_a_grant_brings_its_own_skills_and_shares_its_keys_limit(rig):
    engine = await rig.start()
    await rig.publish(keys=(dev_key(rpm=2),))
    grant = Grants(rig.secret).issue(dev_key(rpm=2, skills=Skills(False, False)), time.time())
    assert [(await rig.chat(key=key)).status for key in (grant, "key", grant)] == [200, 200, 429]
    assert [each.body["enable_radix_attention"] for each in engine.requests] == [False, True]
    assert GRANT_PREFIX not in str(engine.requests)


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
