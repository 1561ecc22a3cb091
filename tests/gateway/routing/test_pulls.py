"""ACE engines are told where to pull a prefix from: after a reroute, and after a split prefill."""

import asyncio
import time
from array import array

import pytest

from bus.cache import Chain, MarksReport
from bus.catalog import Destination, Placement, Skills
from bus.engine import DIRECTIVE_FIELD
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.topics import INDEX, WORKERS
from gateway.routing.cost import Candidate, Demand, choose
from tests.gateway.rig import dev_key, prose
from tests.messages import assistant, user
from tests.parts import eventually

QUESTION = user(prose("question", 4000))
NEXT_TURN = (QUESTION, assistant("An answer."), user(prose("more", 1000)))


def directive(engine):
    return engine.requests[-1].body[DIRECTIVE_FIELD]


async def deploy(rig, *roles):
    await rig.start(engines=len(roles), owned_by="ace")
    placements = tuple(
        Placement(name=engine.url, deployment="pool", worker="w", model="m", role=role)
        for engine, role in zip(rig.engines, roles, strict=True)
    )
    await rig.publish(destinations=(Destination(name="pool", hosted=True),), placements=placements)
    await announce(rig)
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool") == len(roles))
    return rig.engines


async def announce(rig, states=None):
    """A worker's heartbeat, with each engine ready unless `states` says otherwise."""

    def hosted(engine):
        state = (states or {}).get(engine, "ready")
        status = EngineStatus(state=state, url=engine.url, boot_id="boot")
        return HostedEngine(name=engine.url, deployment="pool", model="m", device="", status=status)

    engines = tuple(map(hosted, rig.engines))
    await rig.link.announce(WORKERS, "w", WorkerHeartbeat(name="w", host="w", engines=engines))


async def report_held(rig, engine):
    """Says, as the engine would, that it holds the last prompt that it was sent."""
    marks = [mark for mark, *_ in directive(engine)["marks"]]
    chain = Chain("default", array("q", marks).tobytes(), array("q", [99] * len(marks)).tobytes())
    report = MarksReport(
        endpoint=engine.url, boot_id="boot", sequence=0, at=time.time(), held=(chain,)
    )
    await rig.link.publish(INDEX, [report])
    await eventually(lambda: rig.state.index.endpoints[engine.url].tree.used)


async def standings(rig, answer):
    return {each.url: each.standing for each in (await rig.served(answer)).considered}


@pytest.mark.parametrize("leaving", ["drained", "stopping"])
async def test_a_rerouted_turn_pulls_from_the_engine_that_it_left(rig, leaving):
    engines = await deploy(rig, "both", "both")
    home = rig.engine_at((await rig.chat(QUESTION)).endpoint)
    (other,) = set(engines) - {home}
    await report_held(rig, home)
    assert (await rig.chat(QUESTION)).endpoint == home.url
    assert directive(home)["pull_from"] == ""

    if leaving == "drained":
        await rig.publish(draining=(home.url,))
    else:
        await announce(rig, {home: "stopping"})
        await eventually(lambda: rig.status_of(home).draining)
    answer = await rig.chat(*NEXT_TURN)
    assert directive(other)["pull_from"] == home.url
    assert await standings(rig, answer) == {other.url: "chosen", home.url: "draining"}


async def test_nothing_is_pulled_from_a_dead_engine_or_for_another_tenant(rig):
    engines = await deploy(rig, "both", "both")
    home = rig.engine_at((await rig.chat(QUESTION)).endpoint)
    (other,) = set(engines) - {home}
    await report_held(rig, home)
    await rig.publish(keys=(dev_key(), dev_key("other", 2, "other")), draining=(home.url,))
    await rig.chat(*NEXT_TURN, key="other")
    assert directive(other)["pull_from"] == ""
    await home.stop()
    await eventually(lambda: rig.status_of(home).detail == "connection refused")
    await rig.chat(*NEXT_TURN)
    assert directive(other)["pull_from"] == ""


async def test_a_server_that_only_claims_to_be_ace_is_never_pulled_from(rig):
    await rig.start(engines=2, owned_by="ace")
    await rig.publish(draining=((await rig.chat(QUESTION)).endpoint,))
    assert directive(rig.engine_at((await rig.chat(*NEXT_TURN)).endpoint))["pull_from"] == ""


def test_a_turn_leaves_a_busy_engine_sooner_if_it_can_pull_but_never_an_idle_one():
    def chosen(queued, pullable):
        home = Candidate(1, cached_tokens=8000, is_home=True, queued_tokens=queued)
        return choose(Demand(8100, pullable_tokens=pullable), [home, Candidate(2)])

    assert (chosen(30_000, 0), chosen(30_000, 8000), chosen(0, 8000)) == (0, 1, 0)


async def test_a_request_waits_for_word_of_the_engine_that_has_just_come_back(rig):
    stopped, back = await deploy(rig, "both", "both")
    await announce(rig, {back: "loading"})
    await eventually(lambda: rig.gateways[0].healthy_endpoints("pool") == 1)
    stopped.refusal = (503, {"error": {"message": "This engine is stopping."}})
    request = asyncio.create_task(rig.chat())
    await eventually(lambda: stopped.requests)
    await announce(rig, {stopped: "stopping"})
    answer = await request
    assert (answer.status, answer.endpoint) == (200, back.url)


async def test_one_engine_prefills_and_another_decodes(rig):
    prefill, decode = await deploy(rig, "prefill", "decode")
    answer = await rig.chat(QUESTION, stream=True, n=2, max_completion_tokens=50, session_id="s")
    assert (answer.endpoint, answer.events[-1]) == (decode.url, "[DONE]")
    asked = prefill.requests[0].body
    assert (asked["messages"], asked["max_tokens"]) == ([QUESTION], 1)
    assert asked.keys().isdisjoint({"stream", "n", "max_completion_tokens"})
    assert (directive(prefill)["session"], bool(directive(decode)["session"])) == (None, True)
    assert (directive(decode)["pull_from"], directive(decode)["most_cached"]) == (prefill.url, 0)
    assert await standings(rig, answer) == {decode.url: "chosen", prefill.url: "standby"}
    assert len(await rig.usage(1)) == 1

    await report_held(rig, prefill)
    await report_held(rig, decode)
    await rig.chat(*NEXT_TURN)
    assert directive(prefill)["pull_from"] == decode.url  # for the reply that it decoded
    assert directive(decode)["most_cached"] == prefill.requests[-1].cached_tokens > 0
    assert not rig.state.in_flight.busy


async def test_what_is_short_or_may_not_be_kept_is_not_split(rig):
    prefill, decode = await deploy(rig, "prefill", "decode")
    await rig.publish(keys=(dev_key(), dev_key("static", 2, skills=Skills(True, False))))
    await rig.chat(user("Hello"))
    await rig.chat(QUESTION, key="static")
    assert (len(prefill.requests), len(decode.requests)) == (0, 2)


@pytest.mark.parametrize("lost", [0, 1])
async def test_either_role_does_all_the_work_when_the_other_is_lost(rig, lost):
    engines = await deploy(rig, "prefill", "decode")
    await engines[lost].stop()
    for number in range(3):
        answer = await rig.chat(user(prose(number, 4000)))
        assert (answer.status, answer.endpoint) == (200, engines[1 - lost].url)
    assert not rig.state.in_flight.busy


async def test_a_hang_up_during_a_split_prefill_cancels_it(rig):
    prefill, decode = await deploy(rig, "prefill", "decode")
    prefill.fault = "hang"
    request = asyncio.create_task(rig.chat(QUESTION))
    await eventually(lambda: prefill.active)
    request.cancel()
    assert (await rig.usage(1))[0].status == 499
    await eventually(lambda: prefill.cancelled)
    assert (decode.requests, rig.state.in_flight.busy) == ([], False)
