"""Each `miss_reason`, as outside engines bring it about."""

import pytest

from bus.catalog import Rule, Skills
from fleet.misses.lru import LruMap
from fleet.misses.wording import advise
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, system, user
from tests.parts import eventually

RULES = system(prose("rules", 4001))
FIRST = (RULES, user(prose("question", 1500)))
SECOND = (*FIRST, assistant("An answer."), user("And then?"))
KEYS = (
    dev_key(),
    dev_key("off", 2, skills=Skills(False, False)),
    dev_key("static", 3, skills=Skills(True, False)),
    dev_key("stranger", 4, tenant="other"),
)


def claiming(cached_tokens, prompt_tokens=1380):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 1}
    usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    return lambda body: (200, {"choices": [], "usage": usage})


async def flood(rig, prompts):
    for number in range(prompts):
        await rig.chat(user(prose(f"flood {number}", 4000)))


async def test_a_new_last_turn_and_block_rounding_are_no_miss(rig):
    await rig.start()
    await rig.publish(keys=KEYS)
    assert await rig.reason(*FIRST) == "first_seen"
    assert await rig.reason(*FIRST) is None
    assert await rig.reason(*SECOND) is None
    assert await rig.reason(RULES, user("Another conversation")) is None
    assert await rig.reason(*FIRST, key="stranger") == "first_seen"
    assert [await rig.reason(user("Hi")) for _ in range(2)] == ["first_seen", None]


async def test_an_engine_with_large_blocks_misses_nothing(rig):
    engine = await rig.start(respond=claiming(0))
    await rig.chat(*FIRST)
    engine.respond = claiming(1280)
    assert await rig.reason(*FIRST) is None


async def test_skills_come_before_every_reason_but_first_seen(rig):
    engine = await rig.start()
    await rig.publish(keys=KEYS)
    assert await rig.reason(*FIRST, key="off") == "first_seen"
    assert await rig.reason(*FIRST, key="off") == "skill_off"
    never_kept = await rig.judged(*FIRST)
    assert (never_kept.reason, never_kept.cause) == ("skill_off", "not_kept")
    assert await rig.reason(RULES, user("New"), key="static") is None
    assert await rig.reason(*SECOND, key="static") is None  # this engine reuses more than asked
    engine.respond = claiming(992)
    assert await rig.reason(*FIRST, key="static") == "skill_off"


async def test_an_engine_that_reports_no_reuse(rig):
    await rig.start(reports_cached=False, owned_by="lmdeploy")
    await rig.publish(keys=KEYS)
    assert await rig.reason(*FIRST) == "first_seen"
    assert await rig.reason(*SECOND) == "unknown"
    assert await rig.reason(system(f"12:00\n{RULES['content']}")) == "unknown"
    assert await rig.reason(*SECOND, key="off") == "skill_off"


@pytest.mark.parametrize("destination", [{}, {"kv_capacity_tokens": 3000}])
async def test_eviction_with_and_without_a_stated_capacity(rig, destination):
    await rig.start(capacity_tokens=3000, destination=destination)
    await rig.chat(*FIRST)
    await flood(rig, 4)
    verdict = await rig.judged(*SECOND)
    assert (verdict.reason, verdict.diagnosis.holder) == ("evicted", rig.engines[0].url)
    assert verdict.lost_tokens == pytest.approx(1380, abs=10)


@pytest.mark.parametrize(("destination", "others"), [({}, 0), ({"kv_capacity_tokens": 10**6}, 4)])
async def test_a_shortfall_that_no_eviction_explains(rig, destination, others):
    engine = await rig.start(destination=destination)
    await rig.chat(*FIRST)
    await flood(rig, others)
    engine.respond = claiming(704)
    assert await rig.reason(*FIRST) == "engine_mismatch"


async def test_a_restart(rig):
    engine = await rig.start()
    await rig.chat(*FIRST)
    await engine.stop()
    await eventually(lambda: not rig.status_of(engine).healthy)
    await engine.start()
    assert await rig.reason(*SECOND) == "engine_restarted"
    assert await rig.reason(*SECOND) is None


@pytest.mark.parametrize("absence", ["draining", "failed"])
async def test_a_request_is_rerouted_when_the_endpoint_with_its_prefix_is_unavailable(rig, absence):
    await rig.start(engines=2)
    home = (await rig.chat(*FIRST)).endpoint
    if absence == "draining":
        await rig.publish(draining=(home,))
    else:
        rig.engine_at(home).fault = "drop"
    verdict = await rig.judged(*SECOND)
    assert (verdict.reason, verdict.diagnosis.holder) == ("rerouted", home)
    standings = {each.url: each.standing for each in verdict.diagnosis.considered}
    assert (standings.pop(home), *standings.values()) == (absence, "chosen")
    assert bool(advise(verdict.cause, verdict.diagnosis)) == (absence == "failed")


async def test_a_second_alias_of_one_model_finds_and_reuses_the_first_ones_prompts(rig):
    await rig.start(engines=4)
    await rig.publish(rules=(*rig.catalog.rules, Rule(id=2, model_alias="too", destination="pool")))
    for number in range(4):
        prompt = user(prose(f"document {number}", 3000))
        first, second = await rig.chat(prompt), await rig.chat(prompt, model="too")
        assert second.endpoint == first.endpoint
        assert (await rig.verdict(second)).reason is None


async def test_reuse_that_the_history_cannot_explain_is_no_first_sight(rig):
    engine = await rig.start(respond=claiming(24))
    assert await rig.reason(*FIRST) == "first_seen"  # a template's opening
    engine.respond = claiming(1376)
    assert await rig.reason(user(prose("elsewhere", 5500))) is None


async def test_what_keeps_tenants_apart_is_not_blamed_on_the_engine(rig):
    await rig.start(owned_by="llamacpp")
    await rig.chat(*FIRST)
    await rig.publish(keys=KEYS)
    assert [(await rig.judged(*FIRST)).cause for _ in range(2)] == ["tenant_mark", ""]
    for _ in range(2):
        answer = await rig.post({"model": "chat", "prompt": RULES["content"]}, "completions")
    assert (await rig.verdict(answer)).cause == "isolated"


async def test_two_requests_at_once_do_not_blame_the_engine(rig):
    engine = await rig.start(respond=claiming(0))
    await rig.chat(user("Hi"))
    engine.respond, engine.fault = None, "stall"
    async with rig.open({"model": "chat", "messages": FIRST, "stream": True}) as running:
        await running.content.readline()
        engine.respond, engine.fault = claiming(0), None
        assert (await rig.judged(*FIRST)).cause == "concurrent"


def test_memory_is_bounded_and_forgets_the_oldest():
    recent = LruMap(100)
    for key in range(1, 10_000):
        recent.touch([0, key], key)
        assert min(key + 1, 100) <= len(recent) <= 101
    assert (recent.get(0), recent.get(5), recent.get(9_950)) == (1, None, 9_950)


def test_what_is_remembered_of_a_prompt_is_a_prefix_of_it():
    recent, prompt = LruMap(100), range(60)
    recent.touch(prompt, "sent")
    recent.touch(range(100, 170), "another")
    assert [key for key in prompt if recent.get(key)] == list(range(30))
