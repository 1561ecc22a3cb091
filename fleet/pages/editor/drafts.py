"""Keeps what was typed in a form that is sent after its login ended, until the user is back.

The draft stays in memory, and a cookie for the form's path names it. It is only shown, not saved.
"""

import secrets

from django.conf import settings
from django.core.cache.backends.locmem import LocMemCache
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import reverse
from django.utils.deprecation import MiddlewareMixin
from django.utils.http import url_has_allowed_host_and_scheme

from bus.secret import credential_digest
from fleet.access.roles import can_edit

_COOKIE = "ace_draft"
_KEPT_SECONDS = 3600

_drafts = LocMemCache("drafts", {"TIMEOUT": _KEPT_SECONDS, "OPTIONS": {"MAX_ENTRIES": 16}})


def take_draft(request: HttpRequest) -> QueryDict | None:
    """The draft of this page's form, once."""
    key = _key(request, request.COOKIES.get(_COOKIE, ""))
    draft: QueryDict | None = _drafts.get(key)
    _drafts.delete(key)
    return draft


class KeepDrafts(MiddlewareMixin):
    """Sends the browser back to the page of a refused form, by way of the login page if need be."""

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        view = request.resolver_match and request.resolver_match.func
        is_form = request.method == "POST" and "HX-Request" not in request.headers
        if not (is_form and view and getattr(view, "login_required", True)):
            return response
        # A new login in another tab replaces the CSRF token, so the older forms get 403.
        was_checked = getattr(request, "csrf_processing_done", False)  # then the role was refused
        has_old_token = response.status_code == 403 and can_edit(request) and not was_checked
        signed_out = not request.user.is_authenticated and request.path != reverse("logout")
        page = _page_that_sent(request)
        if not page or not (signed_out or has_old_token):
            return response
        if not getattr(getattr(view, "view_class", None), "keeps_drafts", False):
            return response if has_old_token else HttpResponseRedirect(page)
        ticket = secrets.token_hex(16)
        _drafts.set(_key(request, ticket), request.POST)
        back = HttpResponseRedirect(request.get_full_path())
        back.set_cookie(
            _COOKIE, ticket, _KEPT_SECONDS, path=request.path, httponly=True, samesite="Strict"
        )
        return back


def _key(request: HttpRequest, ticket: str) -> str:
    return credential_digest(ticket + request.path)


def _page_that_sent(request: HttpRequest) -> str:
    """Empty unless it is one of the console's, so that no other site can fill in a form."""
    page = request.headers.get("Referer", "")
    hosts = {
        request.get_host(),
        *(url.partition("://")[2] for url in settings.CSRF_TRUSTED_ORIGINS),
    }
    return page if url_has_allowed_host_and_scheme(page, hosts) else ""
