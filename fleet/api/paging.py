"""The shape of a collection: `results`, and the URL of the `next` page."""

from collections.abc import Iterable
from typing import Any

from django.core.exceptions import ValidationError
from rest_framework.exceptions import NotFound
from rest_framework.pagination import BasePagination, CursorPagination
from rest_framework.response import Response

from fleet.serializers.fields import INVALID_CURSOR, MAX_PAGE_SIZE


class OldestFirst(CursorPagination):
    ordering = "id"
    page_size = 100
    page_size_query_param = "limit"
    max_page_size = MAX_PAGE_SIZE
    invalid_cursor_message = INVALID_CURSOR

    def paginate_queryset(self, *args: Any, **kwargs: Any) -> list[Any] | None:
        try:
            return super().paginate_queryset(*args, **kwargs)
        except (ValueError, ValidationError):  # the cursor decodes, but is not a position
            raise NotFound(self.invalid_cursor_message) from None


class SinglePage(BasePagination):
    """Tells OpenAPI the shape of `single_page`."""

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        return OldestFirst().get_paginated_response_schema(schema)


def single_page(results: Iterable[object]) -> Response:
    return Response({"next": None, "previous": None, "results": list(results)})
