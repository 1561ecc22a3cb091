"""Keeps read-only users and tokens from changing anything, on every page and REST call."""

from typing import TYPE_CHECKING, Any, TypeVar

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

if TYPE_CHECKING:  # importing it would import this module, by way of the settings
    from rest_framework.views import APIView

ViewClass = TypeVar("ViewClass", bound=type)

_OWN_ACCOUNT: set[type] = set()


def own_account(view: ViewClass) -> ViewClass:
    """Marks a view that changes only the caller's own login, which any user may do."""
    _OWN_ACCOUNT.add(view)
    return view


def can_edit(request: HttpRequest) -> bool:
    caller = getattr(request, "auth", None) or getattr(request, "user", None)
    return getattr(caller, "can_edit", False)


def template_context(request: HttpRequest) -> dict[str, bool]:
    return {"can_edit": can_edit(request)}


def _permitted(request: HttpRequest, view_class: type | None) -> bool:
    if request.method in SAFE_METHODS or can_edit(request):
        return True
    return view_class in _OWN_ACCOUNT and not getattr(request, "auth", None)


class PageRoles(MiddlewareMixin):
    def process_view(self, request: HttpRequest, view: object, *route: Any) -> HttpResponse | None:
        if not getattr(view, "login_required", True):
            return None  # the login page, and REST, which has `ApiRoles`
        if _permitted(request, getattr(view, "view_class", None)):
            return None
        return render(request, "403.html", status=403)


class ApiRoles(BasePermission):
    message = "This login or token is read-only. Use an admin's to make a change."

    def has_permission(self, request: Request, view: "APIView") -> bool:
        return request.user.is_authenticated and _permitted(request, type(view))
