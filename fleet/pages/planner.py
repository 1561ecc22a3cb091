"""The planner's pages: start a plan, and watch its curves appear."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.template.defaultfilters import pluralize
from django.views import View
from django.views.decorators.http import require_POST

from fleet.access.body_limit import MAX_UPLOAD_BYTES
from fleet.live.traffic import traffic
from fleet.models import Deployment, Destination, Plan
from fleet.pages import forms
from fleet.pages.charts import Chart, Line
from fleet.pages.kept_upload import Upload, upload_of
from fleet.pages.listing import page_of
from fleet.planner import sizes
from fleet.planner.scenarios import MAX_AGENTS_PER_ENGINE
from fleet.serializers.plans import DEFAULT_TTFT_LIMIT_SECONDS, PlanSerializer, discard
from radix_cache import POLICIES

_PLANS = Plan.objects.defer("trace").order_by("-id")
_TRUSTED_GAP = 0.03  # between the simulated and the measured hit rate
_CHANGES = {
    "one_more_engine": "One more engine",
    "host_tier": "More host memory",
    "double_cache": "Twice the cache",
}


def _inputs() -> list[forms.Input]:
    requests = traffic.requests_by_destination()
    names = Destination.objects.order_by("name").values_list("name", flat=True)
    return [
        forms.Input(
            "destination",
            "Destination",
            "Its recent traffic is replayed, and its engines are the starting point.",
            "select",
            choices={"": "The busiest; none for a file"}
            | {name: f"{name} ({requests[name]:,} recent)" for name in names},
        ),
        forms.Input(
            "trace",
            "Trace",
            f"To replay instead: Mooncake JSON Lines, plain or gzip, up to "
            f"{MAX_UPLOAD_BYTES >> 20} MB.",
            "file",
        ),
        forms.Input(
            "cache_sizes",
            "Cache sizes",
            "Tokens an engine, such as 500k, 1M, 2M.",
            placeholder="To fit the traffic",
        ),
        forms.Input(
            "engine_counts", "Engine counts", "A curve for each.", placeholder="Today's, and more"
        ),
        forms.Input(
            "ttft_limit_seconds",
            "First token within",
            "Seconds, for 99% of agents' turns. With 0, agents are not counted.",
            "number",
            placeholder=str(DEFAULT_TTFT_LIMIT_SECONDS),
        ),
        forms.Input(
            "block_tokens",
            "Block size",
            "The tokens that one of a trace's ids stands for.",
            "number",
            placeholder="512 for a file",
        ),
        forms.Input(
            "policy",
            "Eviction",
            kind="select",
            choices={"": "As the engines do"}
            | {name: name.capitalize() for name in POLICIES}
            | {"lru": "Least recently used", "belady": "Belady (knows the future)"},
        ),
        forms.Input(
            "routing",
            "Routing",
            kind="select",
            choices={"locality": "By prefix, as the gateway does", "round_robin": "Round robin"},
        ),
    ]


class PlannerPage(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return self._render(forms.Form(_inputs(), posted=request.GET).fields())

    def post(self, request: HttpRequest) -> HttpResponse:
        form, upload = forms.Form(_inputs(), posted=request.POST), upload_of(request, "trace")
        if upload and upload.file is None:
            errors = {"trace": [f"“{upload.name}” is no longer kept. Choose it again."]}
            return self._render(form.fields(errors), upload)
        file = {"trace": upload.file} if upload else {}
        plan = PlanSerializer(data=form.payload() | file)
        if plan.is_valid():
            return redirect("planner-plan", plan.save().pk)
        if upload:
            upload.keep()
        return self._render(form.fields(plan.errors), upload)

    def _render(self, fields: list[forms.BoundInput], kept: Upload | None = None) -> HttpResponse:
        context = {
            "section": "planner",
            "fields": fields,
            "kept": kept,
            "recent": traffic.requests_by_destination().total(),
            "page": page_of(self.request, _PLANS.all()),
        }
        return render(self.request, "planner/index.html", context)


def plan(request: HttpRequest, pk: int) -> HttpResponse:
    found = get_object_or_404(_PLANS, pk=pk)
    at = {(point["engines"], point["capacity_tokens"]): point for point in found.points}
    rows = {size: [at.get((n, size)) for n in found.engine_counts] for size in found.cache_sizes}
    context = {
        "section": "planner",
        "plan": found,
        "today": found.today,
        "today_differs": _today_differs(found),
        "today_is_enough": sizes.today_is_enough(found),
        "enough": sizes.enough(found),
        "deployment": Deployment.objects.filter(destination__name=found.destination).first(),
        "scenarios": [_scenario_row(each) for each in found.scenarios],
        "chart": _chart(found, at),
        "rows": rows,
    }
    return render(request, "planner/plan.html", context)


@require_POST
def delete(request: HttpRequest, pk: int) -> HttpResponse:
    found = get_object_or_404(_PLANS, pk=pk)
    discard(found)
    messages.success(request, f"Deleted the plan for {found}.")
    return redirect("planner")


def _chart(plan: Plan, at: dict[tuple[int, int], dict[str, Any]]) -> Chart:
    lines = [
        Line(
            f"{engines} engine{pluralize(engines)}",
            [at.get((engines, size), {}).get("hit_rate") for size in plan.cache_sizes],
            tone,
        )
        for tone, engines in enumerate(plan.engine_counts, 1)
    ]
    ceiling = Line("No eviction", [plan.ceiling] * len(plan.cache_sizes), tone=6, dashed=True)
    title, note = "Hit rate by cache size", "tokens an engine, log scale"
    return Chart(title, "rate", plan.cache_sizes, [*lines, ceiling], axis="tokens", note=note)


def _today_differs(plan: Plan) -> bool:
    measured, simulated = plan.today and plan.today["measured_hit_rate"], plan.today_hit_rate
    if measured is None or simulated is None:
        return False
    return bool(abs(measured - simulated) > _TRUSTED_GAP)


def _scenario_row(scenario: dict[str, Any]) -> dict[str, Any]:
    at_most = scenario["agents"] == MAX_AGENTS_PER_ENGINE * scenario["engines"]
    return scenario | {"title": _CHANGES.get(scenario["change"]), "or_more": at_most}
