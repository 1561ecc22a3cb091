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
from fleet.models import Plan
from fleet.pages import forms
from fleet.pages.charts import Chart, Line
from fleet.pages.listing import page_of
from fleet.serializers.plans import PlanSerializer, discard
from radix_cache import POLICIES

_PLANS = Plan.objects.defer("trace").order_by("-id")
_ENOUGH = 0.95  # of the ceiling
_INPUTS = (
    forms.Input(
        "trace",
        "Trace",
        f"Mooncake JSON Lines, plain or gzip, up to {MAX_UPLOAD_BYTES >> 20} MB. "
        "Leave it empty to use recent traffic.",
        "file",
    ),
    forms.Input(
        "cache_sizes",
        "Cache sizes",
        "Tokens an engine, such as 500k, 1M, 2M.",
        placeholder="To fit the trace",
    ),
    forms.Input("engine_counts", "Engine counts", "A curve for each.", placeholder="1, 2, 4, 8"),
    forms.Input(
        "block_tokens",
        "Block size",
        "The tokens that one of a trace's ids stands for.",
        "number",
        placeholder="512 for an upload",
    ),
    forms.Input(
        "policy",
        "Eviction",
        kind="select",
        choices={"adaptive": "Adaptive"}
        | {name: name.capitalize() for name in POLICIES}
        | {"lru": "Least recently used", "belady": "Belady (knows the future)"},
    ),
    forms.Input(
        "routing",
        "Routing",
        kind="select",
        choices={"locality": "By prefix, as the gateway does", "round_robin": "Round robin"},
    ),
)


class PlannerPage(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return self._render(forms.from_stored(_INPUTS, {}))

    def post(self, request: HttpRequest) -> HttpResponse:
        plan = PlanSerializer(data=forms.payload(_INPUTS, request.POST) | request.FILES.dict())
        if not plan.is_valid():
            return self._render(forms.from_posted(_INPUTS, request.POST, plan.errors))
        return redirect("planner-plan", plan.save().pk)

    def _render(self, fields: list[forms.BoundInput]) -> HttpResponse:
        context = {
            "section": "planner",
            "fields": fields,
            "recent": len(traffic.recent()),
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
        "chart": _chart(found, at),
        "rows": rows,
        "enough": _smallest_enough(found),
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


def _smallest_enough(plan: Plan) -> dict[str, Any] | None:
    """The point with the least total cache whose hit rate is near the ceiling."""
    near = [point for point in plan.points if point["hit_rate"] >= _ENOUGH * plan.ceiling > 0]
    return min(near, key=lambda point: point["engines"] * point["capacity_tokens"], default=None)
