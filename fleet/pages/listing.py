"""One page of a list of objects."""

from typing import Any

from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

_ROWS = 50


def page_of(request: HttpRequest, objects: QuerySet[Any], rows: int = _ROWS) -> Page[Any]:
    return Paginator(objects, rows).get_page(request.GET.get("page"))
