"""Enforces the roles on every page and REST call.

An admin may do anything, and a read-only user may read anything. A member is refused by every view
that is not marked here.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin
from rest_framework.exceptions import Throttled
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request
from rest_framework.throttling import UserRateThrottle

if TYPE_CHECKING:  # importing it would import this module, by way of the settings
    from rest_framework.views import APIView

View = TypeVar("View", bound=Callable[..., Any])  # a function or a class

MEMBER_CHANGES_AN_HOUR = 300

_OWN_ACCOUNT: set[object] = set()
_OPEN_TO_MEMBERS: set[object] = set()

_READ_ONLY = "This login or token is read-only. Use an admin's to make a change."
_NOT_FOR_MEMBERS = "A member has only their own dev keys, requests and usage. Ask an admin."


def own_account(view: View) -> View:
    """Marks a view that changes only the caller's own login, which any user may do."""
    _OWN_ACCOUNT.add(view)
    return view


def open_to_members(view: View) -> View:
    """Marks a view that reads and changes only what `visible_to` gives it.

    A subclass does not inherit the mark, and nor does a view set's `@action`.
    """
    _OPEN_TO_MEMBERS.add(view)
    return view


def is_open_to_members(view: object) -> bool:
    return view in _OPEN_TO_MEMBERS


def is_member(request: HttpRequest) -> bool:
    return getattr(getattr(request, "user", None), "is_member", False)


def can_edit(request: HttpRequest) -> bool:
    """Whether the caller may change what they can see."""
    caller = getattr(request, "auth", None) or getattr(request, "user", None)
    return getattr(caller, "can_edit", False) or is_member(request)


def template_context(request: HttpRequest) -> dict[str, bool]:
    return {"can_edit": can_edit(request), "is_member": is_member(request)}


def _permitted(request: HttpRequest, view: object) -> bool:
    if view in _OWN_ACCOUNT and not getattr(request, "auth", None):
        return True
    if is_member(request):
        return is_open_to_members(view)
    return request.method in SAFE_METHODS or can_edit(request)


class MemberChanges(UserRateThrottle):
    """Each change publishes the catalog and takes room in the audit log, which all users share."""

    rate = f"{MEMBER_CHANGES_AN_HOUR}/hour"

    def get_cache_key(self, request: Any, view: Any) -> str:
        return f"changes:{request.user.pk}:{request.user.date_joined.timestamp()}"


def _too_many_changes(request: Any, view: Any) -> Throttled | None:
    if request.method in SAFE_METHODS or not (is_member(request) and is_open_to_members(view)):
        return None
    throttle = MemberChanges()
    if throttle.allow_request(request, view):
        return None
    return Throttled(
        throttle.wait(), f"A member may send {MEMBER_CHANGES_AN_HOUR} changes an hour."
    )


class PageRoles(MiddlewareMixin):
    def process_view(self, request: HttpRequest, view: object, *route: Any) -> HttpResponse | None:
        if not getattr(view, "login_required", True):
            return None  # the login page, and REST, which has `ApiRoles`
        marked = view if is_open_to_members(view) else getattr(view, "view_class", None)
        if not _permitted(request, marked):
            return render(request, "403.html", status=403)
        if refusal := _too_many_changes(request, marked):
            return render(request, "429.html", {"refusal": refusal.detail}, status=429)
        return None


class ApiRoles(BasePermission):
    def has_permission(self, request: Request, view: "APIView") -> bool:
        self.message = _NOT_FOR_MEMBERS if is_member(request) else _READ_ONLY
        handler = getattr(type(view), getattr(view, "action", None) or "", None)
        marked = handler if hasattr(handler, "mapping") else type(view)  # `@action` sets `mapping`
        if refusal := _too_many_changes(request, marked):
            raise refusal
        return request.user.is_authenticated and _permitted(request, marked)
