"""Refuses a query parameter that a call does not have, since it would else filter nothing."""

from typing import TYPE_CHECKING, Any

from drf_spectacular.utils import OpenApiParameter
from rest_framework.exceptions import ValidationError
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

if TYPE_CHECKING:  # importing it would import this module, by way of the settings
    from rest_framework.views import APIView

_PAGING = ("limit", "cursor", "offset")


class KnownParameters(BasePermission):
    """A call takes what its `extend_schema(parameters=…)` documents, and a list takes paging."""

    def has_permission(self, request: Request, view: "APIView") -> bool:
        handler = getattr(view, str(request.method).lower(), None)
        if not request.query_params or handler is None or view.schema is None:
            return True  # the last two are about to get 405 and 404
        known = _documented(handler, view)
        if request.method in ("GET", "HEAD") and hasattr(view, "pagination_class"):
            known += [name for name in _PAGING if name not in known]
        if unknown := [name for name in request.query_params if name not in known]:
            offered = f"The parameters are: {', '.join(known)}." if known else "This call has none."
            raise ValidationError(
                {name: [f"Unknown parameter. {offered}"] for name in unknown[:20]}
            )
        return True


def _documented(handler: Any, view: "APIView") -> list[str]:
    schema_class = getattr(handler, "kwargs", {}).get("schema")  # where `extend_schema` puts it
    if schema_class is None:
        return []
    schema = schema_class()
    schema.view, schema.method = view, view.request.method
    names: list[str] = []
    for each in schema.get_override_parameters():
        if not isinstance(each, OpenApiParameter):
            names += each().fields
        elif each.location == OpenApiParameter.QUERY:
            names.append(each.name)
    return names
