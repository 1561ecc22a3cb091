"""A member's own page: their tenants' budgets and models, their keys, usage and misses."""

import time
from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.access.roles import open_to_members
from fleet.access.visibility import Visible, visible_to
from fleet.catalog.routes import models_of
from fleet.misses.causes import ranked
from fleet.models import ModelAlias, Tenant
from fleet.pages import overview
from fleet.pages.keys import key_rows
from fleet.pages.usage import breakdown_context, usage_context, usage_query
from fleet.usage.budgets import BudgetUse, budget_uses
from fleet.usage.windows import FLEET

_KEYS_SHOWN = 5


@dataclass(frozen=True)
class TenantRow:
    tenant: Tenant
    use: BudgetUse
    models: list[ModelAlias]  # an unsaved one stands for a name that has no prices of its own


@open_to_members
def home(request: HttpRequest) -> HttpResponse:
    """Everyone else's home is the fleet's overview."""
    visible = visible_to(request.user)
    if visible.member is None:
        return overview.index(request)
    report = usage_query(request).report(visible)
    keys = visible.keys().order_by("-id")
    context = {
        "section": "overview",
        "tenants": _tenants(visible),
        "key_count": keys.count(),
        "causes": ranked(since=report.since, visible=visible),
        **key_rows(list(keys[:_KEYS_SHOWN])),
        **usage_context(report, FLEET),
        **breakdown_context(request, report, "dev_key"),
    }
    return render(request, "member/index.html", context)


def _tenants(visible: Visible) -> list[TenantRow]:
    tenants = list(visible.tenants())
    names, priced = models_of(tenants), ModelAlias.priced().in_bulk(field_name="name")
    return [
        TenantRow(tenant, use, [priced.get(name, ModelAlias(name=name)) for name in names[tenant]])
        for tenant, use in zip(tenants, budget_uses(tenants, time.time()), strict=True)
    ]
