"""A gateway's state as Prometheus families. No label's value is a client's choice."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TypeVar, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from bus import codec
from bus.catalog import Priority
from bus.money import from_nanos
from gateway.endpoints.endpoint import Endpoint
from gateway.state import GatewayState
from gateway.telemetry.counters import BUCKET_SECONDS, Counters

_Labels = TypeVar("_Labels", bound=tuple[str, ...])

_PREFIX = "ace_gateway_"
_ROUTE = ("model_alias", "destination")
_BOUNDS = [*map(str, BUCKET_SECONDS), "+Inf"]
_STATES = ("up", "down", "draining")

_TOKENS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens that engines said they reused.",
    "completion_tokens": "Tokens generated.",
}
_MONEY = {
    "cost": "What requests cost, at their aliases' prices.",
    "saved": "How much more they would have cost with nothing cached.",
}
_TIMINGS = {
    "first_token": "From a request's arrival to its engine's first bytes.",
    "queue": "Time in the queue, of the requests that had to wait.",
    "duration": "From a request's arrival to its end, if an engine began to answer.",
}


def families(state: GatewayState) -> Iterator[Metric]:
    yield from _traffic(state.counters)
    yield from _endpoints(state)
    yield from _queues(state)
    counters, usage = state.counters, state.usage
    yield _counter("retries", "Further tries, after a failure or a stall.", {(): counters.retries})
    yield _counter("pulls", "Calls told to pull their prefix from a peer.", {(): counters.pulls})
    yield _counter("split_prefills", "Prompts prefilled apart.", {(): counters.split_prefills})
    yield _gauge("usage_buffered", "Usage records not yet stored.", {(): usage.kept})
    yield _counter("usage_dropped", "Usage records lost to a full buffer.", {(): usage.dropped})
    ignored = {(reason,): codec.ignored[reason] for reason in get_args(codec.Reason)}
    yield _counter("bus_ignored", "Messages in Redis that were ignored.", ignored, "reason")


def _traffic(counters: Counters) -> Iterator[Metric]:
    routes = counters.routes.items()
    requests = {
        (*route, api, str(status)): count
        for route, traffic in routes
        for (api, status), count in traffic.requests.items()
    }
    yield _counter("requests", "Requests ended; 499: hung up.", requests, *_ROUTE, "api", "status")
    for name, meaning in _TOKENS.items():
        yield _counter(
            name, meaning, {route: getattr(each, name) for route, each in routes}, *_ROUTE
        )
    for name, meaning in _MONEY.items():
        amounts = {route: from_nanos(getattr(each, name)) for route, each in routes}
        yield _counter(name, meaning, amounts, *_ROUTE)
    for name, meaning in _TIMINGS.items():
        family = HistogramMetricFamily(f"{_PREFIX}{name}_seconds", meaning, labels=_ROUTE)
        for route, traffic in routes:
            timings = getattr(traffic, name)
            if any(timings.buckets):
                buckets = zip(_BOUNDS, accumulate(timings.buckets), strict=True)
                family.add_metric(route, list(buckets), timings.seconds)
        yield family


def _endpoints(state: GatewayState) -> Iterator[Metric]:
    destinations = state.routing_table.destinations if state.routing_table else ()
    states = Counter({(name, each): 0 for name in destinations for each in _STATES})
    in_flight = Counter({(name,): 0 for name in destinations})
    for endpoint in state.endpoints:
        states[endpoint.address.destination, _state(endpoint)] += 1
        in_flight[endpoint.address.destination,] += len(endpoint.running)
    yield _gauge("endpoints", "Endpoints, as seen from here.", states, "destination", "state")
    yield _gauge("in_flight", "Calls that engines are working on.", in_flight, "destination")


def _queues(state: GatewayState) -> Iterator[Metric]:
    queues, statuses = state.queues, state.queue_statuses()
    waiting = {
        (each.destination, priority): each.waiting.get(priority, 0)
        for each in statuses
        for priority in get_args(Priority)
    }
    longest = {(each.destination,): round(each.longest_wait_seconds) for each in statuses}
    overflows = {(): state.counters.overflows}
    yield _gauge("queued", "Requests that wait here.", waiting, "destination", "priority")
    yield _gauge("longest_wait_seconds", "Of those that wait here.", longest, "destination")
    yield _gauge("queued_bytes", "Memory that they take.", {(): queues.queued_bytes.total})
    yield _counter("overflows", "Requests that left a queue for the next priority.", overflows)


def _state(endpoint: Endpoint) -> str:
    if endpoint.draining:
        return "draining"
    return "up" if endpoint.health.up else "down"


def _counter(name: str, meaning: str, values: Mapping[_Labels, float], *labels: str) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, meaning, labels=labels), values)


def _gauge(name: str, meaning: str, values: Mapping[_Labels, float], *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, meaning, labels=labels), values)


def _filled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[_Labels, float]
) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
