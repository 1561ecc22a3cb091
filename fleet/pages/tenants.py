"""The pages of tenants: their limits, their budgets and their usage."""

import time
from typing import Any

from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from fleet.models import Tenant, UsageSettings
from fleet.models.tenants import DEFAULT_TENANT
from fleet.pages.editor import Editor
from fleet.pages.forms import Input
from fleet.pages.limits import PRIORITIES, budget_inputs, models_input, rate_inputs
from fleet.pages.listing import page_of
from fleet.pages.usage import usage_context, usage_query
from fleet.serializers.tenants import TenantSerializer
from fleet.serializers.warnings import likely_typo
from fleet.usage.budgets import budget_use, budget_uses
from fleet.usage.windows import Scope


def index(request: HttpRequest) -> HttpResponse:
    search = request.GET.get("q", "").replace("\0", "").strip()
    tenants = Tenant.objects.filter(name__icontains=search).prefetch_related("allowed__alias")
    counted = tenants.annotate(key_count=Count("keys", filter=Q(keys__revoked_at=None)))
    page = page_of(request, counted.order_by("name"))
    context = {
        "section": "tenants",
        "search": search,
        "page": page,
        "rows": list(zip(page, budget_uses(list(page), time.time()), strict=True)),
        "currency": UsageSettings.current().currency,
    }
    return render(request, "tenants/index.html", context)


def usage(request: HttpRequest, pk: int) -> HttpResponse:
    tenant = get_object_or_404(Tenant, pk=pk)
    report = usage_query(request).report()
    context = {
        "section": "tenants",
        "tenant": tenant,
        "use": budget_use(tenant, time.time()),
        "currency": report.settings.currency,
        **usage_context(report, Scope("tenant", tenant.name)),
    }
    return render(request, "tenants/usage.html", context)


class TenantEditor(Editor):
    noun = "tenant"
    section = "tenants"
    objects = Tenant.objects.all()
    serializer = TenantSerializer
    removal_effect = "Its past requests stay. A new tenant of this name starts with nothing."

    def inputs(self, target: Tenant | None) -> list[Input]:
        return [
            Input("name", "Name", placeholder="research", required=True),
            Input(
                "groups",
                "Groups",
                "With single sign-on, people in these groups of your provider join it. One a line.",
                "lines",
                splits=False,
            ),
            models_input("No key of it can use another. With none, its keys' own lists decide."),
            *rate_inputs(),
            *budget_inputs(),
            Input(
                "max_priority",
                "Highest priority",
                "For the keys that members make.",
                "select",
                choices=PRIORITIES,
            ),
        ]

    def keys_touched(self) -> Q:
        return Q(tenant=self.kwargs.get("pk"))

    def warnings(self, target: Tenant | None, change: dict[str, Any]) -> list[str]:
        if target is None:
            return likely_typo(Tenant, change["name"])
        if "name" not in change:
            return []
        found = [
            "Its keys, rules, pins and spending follow the new name. Its cache starts cold, "
            f"and its past requests stay under “{target}”."
        ]
        if target.name == DEFAULT_TENANT:
            found.append(f"New keys that name no tenant will get a new “{DEFAULT_TENANT}”.")
        return found
