"""How endpoints and deployments are doing: the configuration joined with heartbeats."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from django.http import Http404

from bus.catalog import Role
from bus.link import BusError, Link
from bus.presence import EndpointStatus, GatewayHeartbeat, HostedEngine, WorkerHeartbeat
from bus.runtimes import AUTO
from bus.topics import GATEWAYS, WORKERS
from fleet.clients.bus import on_bus
from fleet.endpoints.model_names import missing_model
from fleet.models import Deployment, Destination, Drain, RoutingRule

UNCHECKED = "No gateway has checked it yet."
NO_REDIS = "Control cannot reach Redis, so its state is not known."

_LABELS = {"unauthorized": "Key refused", "missing_model": "Model missing"}
REPLICA_STATES = (  # worst first
    "failed",
    "pending",
    "starting",
    "downloading",
    "loading",
    "stopping",
    "ready",
    "asleep",
)
_ON_DEMAND = ("asleep", "stopping", "starting", "downloading", "loading")


@dataclass(frozen=True)
class Presence:
    gateways: list[GatewayHeartbeat]
    workers: list[WorkerHeartbeat]
    known: bool = True  # False: Redis is down, and the lists are empty for that reason

    @classmethod
    async def read(cls, link: Link) -> "Presence":
        return cls(await link.present(GATEWAYS), await link.present(WORKERS))

    @classmethod
    def now(cls) -> "Presence":
        """The current heartbeats. Empty while Redis is down, so that pages and lists still work."""
        try:
            return on_bus(cls.read)
        except BusError:
            return cls([], [], known=False)

    def engines(self) -> list[HostedEngine]:
        return [engine for worker in self.workers for engine in worker.engines]

    def checks(self) -> list[EndpointStatus]:
        return [endpoint for gateway in self.gateways for endpoint in gateway.endpoints]


@dataclass(frozen=True)
class Endpoint:
    id: int
    url: str
    configured_url: str  # the destination's entry that it came from
    destination: str
    engine: str
    up: bool  # it passes the health checks of at least one gateway
    problem: str  # a code for why it is not healthy; see `state`
    detail: str
    models: tuple[str, ...]
    in_flight: int
    queued: int
    draining: bool
    advice: str
    estimate_error: float | None  # the index's recent error in reuse, as a share of prompt tokens
    replica: str  # the name of a hosted engine

    @property
    def name(self) -> str:
        """What usage is summed under."""
        return self.replica or self.url

    @property
    def healthy(self) -> bool:
        """Whether it would serve its rules' requests, were it not drained."""
        return not self.problem

    @property
    def routable(self) -> bool:
        """Whether gateways send it requests. They do so even if it lacks the model."""
        return self.up and not self.draining

    @property
    def serving(self) -> bool:
        return self.healthy and not self.draining

    @property
    def state(self) -> str:
        if self.draining and self.problem != "checking":
            return "draining" if self.in_flight else "drained"
        return self.problem or "healthy"

    @property
    def label(self) -> str:
        return _LABELS.get(self.state, self.state.capitalize())

    def for_rule(self, alias: str, upstream_model: str) -> "Endpoint":
        """The endpoint as the requests of one rule find it."""
        if not self.up:
            return self
        missing = missing_model(self.engine, self.models, alias, upstream_model)
        return replace(self, problem="missing_model" if missing else "", detail=missing)


@dataclass(frozen=True)
class Replica:
    name: str
    worker: str
    state: str = "pending"
    detail: str = ""
    progress: float | None = None
    url: str = ""
    device: str = ""
    role: Role = "both"


def endpoints(presence: Presence) -> list[Endpoint]:
    drained = set(Drain.objects.values_list("url", flat=True))
    asked: dict[int, list[tuple[str, str]]] = defaultdict(list)
    rules = RoutingRule.objects.values_list("destination", "model_alias__name", "upstream_model")
    for destination_id, alias, upstream_model in rules.order_by("id"):
        asked[destination_id].append((alias, upstream_model))
    checks = presence.checks()
    stopping = {each.status.url for each in presence.engines() if each.status.state == "stopping"}
    found = []
    for destination in Destination.objects.select_related("deployment").order_by("id"):
        own = [check for check in checks if check.destination == destination.name]
        for entry, replica in _entries(destination, presence).items():
            # A host name with several addresses is several endpoints, as only gateways know.
            urls = {check.url for check in own if check.configured_url == entry} or {entry}
            for url in sorted(urls):
                endpoint = _endpoint(url, entry, replica, destination, own, drained)
                if url in stopping:  # gateways send it nothing new, though it passes their checks
                    endpoint = replace(endpoint, up=False, problem="stopping")
                found.append(_for_all_rules(endpoint, asked[destination.pk]))
    return found if presence.known else [replace(each, detail=NO_REDIS) for each in found]


def _for_all_rules(endpoint: Endpoint, asked: list[tuple[str, str]]) -> Endpoint:
    """An endpoint is healthy if it has any rule's model. `detail` names one that it lacks."""
    judged = [endpoint.for_rule(*rule) for rule in asked]
    failing = [each for each in judged if not each.healthy]
    if not failing:
        return endpoint
    return failing[0] if failing == judged else replace(endpoint, detail=failing[0].detail)


def _entries(destination: Destination, presence: Presence) -> dict[str, str]:
    """A destination's URLs, each with its replica's name, or "" for an outside engine."""
    if not destination.hosted:
        return dict.fromkeys(destination.endpoints, "")
    engines = (engine for engine in presence.engines() if engine.deployment == destination.name)
    return {engine.status.url: engine.name for engine in engines if engine.status.url}


def _endpoint(
    url: str,
    entry: str,
    replica: str,
    destination: Destination,
    checks: list[EndpointStatus],
    drained: set[str],
) -> Endpoint:
    own = [check for check in checks if check.url == url]
    errors = [check.estimate_error for check in own if check.estimate_error is not None]
    # An endpoint has no row. Its id is a hash, short enough for JavaScript's numbers.
    digest = hashlib.sha256(f"{destination.pk} {url}".encode()).digest()
    return Endpoint(
        id=int.from_bytes(digest[:6]),
        url=url,
        configured_url=entry,
        destination=destination.name,
        engine=next((check.engine for check in own if check.engine), destination.engine),
        up=any(check.healthy for check in own),
        problem=_problem(own),
        detail=max((check.detail for check in own), default=UNCHECKED),
        models=max((check.models for check in own), key=len, default=()),
        in_flight=sum(check.in_flight for check in own),
        queued=sum(check.queued for check in own),
        draining=url in drained or entry in drained,
        advice=max((check.advice for check in own), default=""),
        estimate_error=max(errors, default=None),
        replica=replica,
    )


def _problem(checks: list[EndpointStatus]) -> str:
    if not checks:
        return "checking"
    if any(check.healthy for check in checks):
        return ""
    problem = max(check.problem for check in checks)
    return "down" if problem in ("", "unreachable") else problem


def replicas(deployment: Deployment, presence: Presence) -> list[Replica]:
    """The status of each desired replica, running or not, followed by those still stopping."""
    running = {(w.name, e.name): e for w in presence.workers for e in w.engines}
    found = []
    for number in range(deployment.replicas):
        name, role = deployment.engine_name(number), deployment.role(number)
        worker = deployment.placed_on[number] if number < len(deployment.placed_on) else ""
        if engine := running.pop((worker, name), None):
            now, device = engine.status, engine.device
            found.append(
                Replica(name, worker, now.state, now.detail, now.progress, now.url, device, role)
            )
        else:
            detail = _waiting(deployment, worker, presence)
            is_refused = deployment.resolved and deployment.resolved_runtime == AUTO
            state = "failed" if is_refused else "pending"
            found.append(Replica(name, worker, state, detail, role=role))
    return found + [
        Replica(name, worker, "stopping", url=engine.status.url, device=engine.device)
        for (worker, name), engine in running.items()
        if engine.deployment == deployment.name
    ]


def _waiting(deployment: Deployment, worker: str, presence: Presence) -> str:
    if not presence.known:
        return NO_REDIS
    runtime = deployment.resolved_runtime
    if runtime == AUTO and deployment.resolved:
        return str(deployment.resolved["detail"])
    if worker:
        return f"Waiting for worker {worker} to start it."
    if not presence.workers:
        return "Waiting for a worker to join."
    if runtime == AUTO:
        return "A worker is reading the model's config."
    gpus = f"has {deployment.gpus} GPUs and " if deployment.gpus > 1 else ""
    return f"Waiting for a worker that {gpus}{deployment.requirement(runtime)}."


def overall_state(replicas: Iterable[Replica]) -> str:
    """A deployment is ready only when all its replicas are, except those that sleep."""
    return min((replica.state for replica in replicas), key=REPLICA_STATES.index, default="stopped")


def sleeping_destinations(presence: Presence) -> set[str]:
    """The deployments for which a request waits, if they have no endpoint, until they are up."""
    waking = {each.deployment for each in presence.engines() if each.status.state in _ON_DEMAND}
    may_sleep = Deployment.objects.exclude(idle_seconds=None).exclude(replicas=0)
    return waking.intersection(may_sleep.values_list("destination__name", flat=True))


def find_endpoint(endpoint_id: str) -> Endpoint:
    for endpoint in endpoints(Presence.now()):
        if str(endpoint.id) == endpoint_id:
            return endpoint
    raise Http404("No endpoint has this id.")
