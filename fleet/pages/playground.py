"""The playground's page, and the button that sends sample traffic."""

from collections.abc import Iterable
from html import escape

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.safestring import mark_safe
from kombu.exceptions import OperationalError as BrokerError

from bus.catalog import DevKey
from bus.link import BusError
from fleet.catalog.publish import build_catalog
from fleet.clients.gateway import gateway_url
from fleet.pages.listing import key_choices
from fleet.playground import samples
from fleet.playground.script import SHOP
from fleet.serializers.playground import SamplesSerializer
from gateway.routing.rules import RoutingTable


def index(request: HttpRequest) -> HttpResponse:
    published = build_catalog()
    table = RoutingTable(published)
    chats = {rule.model_alias for rule in published.rules if table.task_of([rule]) == "generate"}
    routed = sorted(chats, key=lambda alias: ("*" in alias, alias))
    first_key = published.keys[0] if published.keys else None
    its_own = table.aliases(first_key) if first_key else {}
    context = {
        "section": "playground",
        "keys": _key_options(published.keys),
        "aliases": sorted(routed, key=lambda alias: alias not in its_own),
        "system_prompt": SHOP,
    }
    return render(request, "playground/index.html", context)


def _key_options(keys: Iterable[DevKey]) -> str:
    """As the tag `options`, with each key's skills for the page to show."""
    labels, states = key_choices(), {True: "on", False: "off"}
    markup = (
        f'<option value="{key.id}" data-skills="'
        f"Prefix KV Cache {states[key.skills.prefix_kv_cache]}, "
        f'Radix Cache Attention {states[key.skills.radix_cache_attention]}.">'
        f"{escape(labels.get(str(key.id), key.name))}</option>"
        for key in keys
    )
    return mark_safe("".join(markup))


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
