"""The playground's page, and the button that sends sample traffic."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from kombu.exceptions import OperationalError as BrokerError

from bus.link import BusError
from fleet.catalog.publish import build_catalog
from fleet.clients.gateway import gateway_url
from fleet.playground import samples
from fleet.playground.script import SHOP
from fleet.serializers.playground import SamplesSerializer
from gateway.routing.rules import RoutingTable


def index(request: HttpRequest) -> HttpResponse:
    published = build_catalog()
    routed = sorted({rule.model_alias for rule in published.rules}, key=lambda a: ("*" in a, a))
    first_key = published.keys[0] if published.keys else None
    its_own = RoutingTable(published).aliases(first_key) if first_key else {}
    context = {
        "section": "playground",
        "keys": published.keys,
        "aliases": sorted(routed, key=lambda alias: alias not in its_own),
        "system_prompt": SHOP,
    }
    return render(request, "playground/index.html", context)


def sample_traffic(request: HttpRequest) -> HttpResponse:
    try:
        run = _start(request) if request.method == "POST" else samples.progress()
    except (BusError, BrokerError):
        run = samples.SampleProgress(state="failed", detail="Redis cannot be reached.")
    return render(request, "playground/_progress.html", {"run": run})


def _start(request: HttpRequest) -> samples.SampleProgress:
    chosen = {name: request.POST[name] for name in ("dev_key", "model") if request.POST.get(name)}
    asked = SamplesSerializer(data=chosen)
    if not asked.is_valid():
        return samples.SampleProgress(state="failed", detail=next(iter(asked.errors.values()))[0])
    return samples.start(gateway_url(request), **asked.validated_data)
