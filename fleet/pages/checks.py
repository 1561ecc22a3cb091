"""Two parts of pages that htmx fills in: Test connection, and the preview of a route."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from fleet.endpoints.engine_kinds import ENGINES
from fleet.models import ModelAlias
from fleet.pages.forms import decrypted
from fleet.pages.listing import key_choices
from fleet.serializers.checks import ConnectionTestSerializer, PreviewQuerySerializer

_LABELS = {
    "endpoint": "Endpoint",
    "api_key": "API key",
    "headers": "Headers",
    "dev_key": "Key",
    "model": "Model",
}


@require_POST
def connection(request: HttpRequest) -> HttpResponse:
    typed = {
        name: decrypted(request.POST.get(name, "")) for name in ("endpoint", "api_key", "headers")
    }
    test = ConnectionTestSerializer(data=typed | {"engine": request.POST.get("engine") or "auto"})
    if not test.is_valid():
        return _errors(request, test.errors)
    finding = test.run()
    context = {"finding": finding, "engine": ENGINES.get(finding.engine)}
    return render(request, "backends/_finding.html", context)


def route(request: HttpRequest) -> HttpResponse:
    """Renders the route preview, or its form if there is no query."""
    if not request.GET:
        aliases = ModelAlias.objects.exclude(rules=None).order_by("name")
        choices = {"keys": key_choices(), "aliases": aliases}
        return render(request, "routing/_preview_form.html", choices)
    query = PreviewQuerySerializer(data=request.GET)
    if not query.is_valid():
        return _errors(request, query.errors)
    return render(request, "routing/_preview_steps.html", {"preview": query.run()})


def _errors(request: HttpRequest, errors: dict[str, list[str]]) -> HttpResponse:
    found = [f"{_LABELS.get(name, name)}: {causes[0]}" for name, causes in errors.items()]
    return render(request, "parts/errors.html", {"errors": found})
