"""The live cache page. Its trees come over /ws/cache; this serves the rest."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from bus.link import BusError
from bus.runtimes import ACE
from fleet.models import Destination
from fleet.pages.listing import tenant_names
from fleet.pages.requests import row_of
from fleet.pages.snippets import curl_snippet
from fleet.serializers.cache import FlushSerializer, NodeQuery


def live(request: HttpRequest) -> HttpResponse:
    context = {
        "section": "cache",
        "snippet": curl_snippet(request),
        "flushable": Destination.objects.filter(deployment__runtime=ACE).order_by("name"),
        "tenants": tenant_names(),
    }
    return render(request, "cache/live.html", context)


def node_requests(request: HttpRequest) -> HttpResponse:
    query = NodeQuery(data=request.GET)
    records = query.records() if query.is_valid() else []
    return render(request, "cache/_requests.html", {"rows": [row_of(each) for each in records]})


@require_POST
def flush(request: HttpRequest) -> HttpResponse:
    named = {name: request.POST.get(name) or None for name in ("destination", "tenant")}
    serializer = FlushSerializer(data=named)
    if not serializer.is_valid():
        messages.error(request, " ".join(each[0] for each in serializer.errors.values()))
        return redirect("cache")
    try:
        serializer.flush()
    except BusError:
        messages.error(request, "Nothing was flushed: Redis is away. Try again when it is back.")
    else:
        messages.success(request, "The engines were told to drop all that is not in use or pinned.")
    return redirect("cache")
