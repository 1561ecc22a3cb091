"""Lists of objects: one page of a table, or the names that a form offers."""

from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest

from fleet.models import DevKey, Tenant

ROWS = 50
_TENANTS_OFFERED = 500  # a fleet may have one for each of its customers


def page_of(
    request: HttpRequest, objects: QuerySet[Any] | list[Any], rows: int = ROWS
) -> Page[Any]:
    return Paginator(objects, rows).get_page(request.GET.get("page"))


def names(model: type[Model]) -> QuerySet[Any, str]:
    return model._default_manager.order_by("name").values_list("name", flat=True)


def choices(model: type[Model]) -> dict[str, str]:
    return {name: name for name in names(model)}


def key_choices() -> dict[str, str]:
    """Every key, by its id. Names repeat, so a label also has the owner, tenant and hint."""
    keys = DevKey.unrevoked().order_by("name", "id")
    rows = keys.values_list("id", "name", "owner__username", "tenant__name", "hint")
    return {
        str(pk): f"{name} ({f'{owner}, ' if owner else ''}tenant {tenant}, {hint})"
        for pk, name, owner, tenant, hint in rows
    }


def tenant_names() -> QuerySet[Any, str]:
    return names(Tenant)[:_TENANTS_OFFERED]
