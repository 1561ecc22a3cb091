"""Checks of a running fleet, from what its processes say on the bus."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from ace_fleet.doctor.findings import Finding, fail, ok, warn
from bus.catalog import Catalog
from bus.link import BusError, Link
from bus.presence import EndpointStatus, GatewayHeartbeat, WorkerHeartbeat
from bus.secret import Secret
from bus.topics import CATALOG, GATEWAYS, WORKERS
from workers.machine.ports import LOOPBACK_NAMES

MAX_SKEW_SECONDS = 10  # a heartbeat may be as old, and a grant lasts for 60

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class FleetState:
    now: float  # by Redis's clock, the reference for all others
    own_clock: float
    published: bool  # a catalog is there, whether or not this secret opens it
    catalog: Catalog | None
    gateways: list[GatewayHeartbeat]
    workers: list[WorkerHeartbeat]


def fleet(redis_url: str, secret: Secret) -> Iterator[Finding]:
    try:
        state = asyncio.run(_read_state(redis_url, secret))
    except (BusError, OSError) as error:
        fix = "Start it, or correct the address, password or TLS settings in REDIS_URL."
        yield fail("redis", f"It does not answer: {str(error) or 'timed out.'}", fix)
        return
    yield ok("redis", "It answers.")
    yield from check_fleet(state)


async def _read_state(redis_url: str, secret: Secret) -> FleetState:
    async with asyncio.timeout(_TIMEOUT_SECONDS), Link(redis_url, secret) as link:
        gateways = await link.present(GATEWAYS)
        catalog = await link.latest(CATALOG)
        if catalog and any(each.catalog_version != catalog.version for each in gateways):
            await asyncio.sleep(2)  # a change may be on its way to them
            gateways = await link.present(GATEWAYS)
        return FleetState(
            now=(await link.redis.time())[0],
            own_clock=time.time(),
            published=bool(await link.redis.exists(CATALOG.key)),
            catalog=catalog,
            gateways=gateways,
            workers=await link.present(WORKERS),
        )


def check_fleet(state: FleetState) -> Iterator[Finding]:
    catalog = state.catalog
    if catalog is None:
        if state.published:
            fix = "Use the same ACE_SECRET_KEY, and the same version, as control."
            yield fail("catalog", "Redis holds one that this process cannot read.", fix)
        else:
            fix = "Start `ace-fleet control`, with this REDIS_URL."
            yield fail("catalog", "Redis holds none, so a new gateway answers 503.", fix)
        return
    yield ok("catalog", f"Keys: {len(catalog.keys)}. Routing rules: {len(catalog.rules)}.")
    sections = {
        "gateways": (_gateways(state, catalog), f"{len(state.gateways)} on the latest catalog."),
        "workers": (_workers(state, catalog), f"{len(state.workers)} present."),
        "clocks": (_clocks(state), f"All are within {MAX_SKEW_SECONDS} s of Redis's."),
    }
    for check, (problems, otherwise) in sections.items():
        yield from list(problems) or [ok(check, otherwise)]
    if state.gateways:
        yield from _endpoints(state.gateways, any(each.may_sleep for each in catalog.destinations))


def _gateways(state: FleetState, catalog: Catalog) -> Iterator[Finding]:
    if not state.gateways:
        fix = "Start `ace-fleet gateway`, with this REDIS_URL and ACE_SECRET_KEY."
        yield fail("gateways", "None is present, so nothing serves /v1.", fix)
    for gateway in state.gateways:
        if gateway.catalog_version != catalog.version:
            fix = "If this lasts, read its log, and see that it runs control's version."
            yield warn("gateways", f"{gateway.name} is not on the latest catalog.", fix)


def _workers(state: FleetState, catalog: Catalog) -> Iterator[Finding]:
    needed = {placement.worker for placement in catalog.placements}
    for name in sorted(needed - {worker.name for worker in state.workers}):
        fix = f"Start `ace-fleet worker --name {name}`, or edit the deployment."
        yield fail("workers", f"Engines are placed on {name}, which is absent.", fix)
    served = {destination.name for destination in catalog.destinations if destination.hosted}
    if not state.workers and served and not needed:
        yield warn("workers", "None is present for the deployments.", "Start `ace-fleet worker`.")
    for engine in (engine for worker in state.workers for engine in worker.engines):
        detail = f"Engine {engine.name} is {engine.status.state}. {engine.status.detail}".strip()
        if engine.status.state == "failed":
            yield fail("workers", detail, "Its log is on the deployment's page in the console.")
        elif engine.status.state not in ("ready", "asleep"):
            yield warn("workers", detail, "Wait for it.")


def _clocks(state: FleetState) -> Iterator[Finding]:
    clocks = {
        "this machine": state.own_clock,
        **{f"gateway {gateway.name}": gateway.at for gateway in state.gateways},
        **{f"worker {worker.name}": worker.at for worker in state.workers},
    }
    for whose, clock in clocks.items():
        skew = clock - state.now
        if abs(skew) > MAX_SKEW_SECONDS:
            side = "ahead of" if skew > 0 else "behind"
            detail = f"The clock of {whose} is {abs(skew):.0f} s {side} Redis's."
            yield fail("clocks", detail, "Run NTP on both: keys, grants and pins expire by it.")


def _endpoints(gateways: list[GatewayHeartbeat], may_sleep: bool) -> Iterator[Finding]:
    """Checks the endpoints by what the gateways report, since they must reach them."""
    views: dict[str, dict[str, EndpointStatus]] = defaultdict(dict)
    for gateway in gateways:
        for endpoint in gateway.endpoints:
            views[endpoint.url][gateway.name] = endpoint
    well = 0
    for url, by_gateway in sorted(views.items()):
        if failing := {name: view for name, view in by_gateway.items() if not view.healthy}:
            why = max(view.detail for view in failing.values())
            detail = f"{url} is down for {', '.join(failing)}: {why}"
            yield fail("endpoints", detail, _how_to_reach(url))
        elif advice := max(view.advice for view in by_gateway.values()):
            yield warn("endpoints", f"{url} serves, but could do better.", advice)
        else:
            well += 1
    if well:
        yield ok("endpoints", f"Gateways reach {well} of {len(views)}.")
    elif not views and not may_sleep:
        fix = "Add a backend or a deployment in the console."
        yield warn("endpoints", "There is none to route to.", fix)


def _how_to_reach(url: str) -> str:
    fix = "Start its engine, correct its address, or open the firewall to the gateways."
    if urlsplit(url).hostname in LOOPBACK_NAMES:
        return f"{fix} Loopback works only on its own machine: give a worker --advertise."
    return fix
