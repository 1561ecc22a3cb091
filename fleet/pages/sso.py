"""The two steps of single sign-on: to the identity provider, and back."""

import logging
from datetime import timedelta

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_GET

from fleet.serializers.warnings import listed
from fleet.sso.accounts import account_for
from fleet.sso.provider import SignInFailed, identify, redirect_to_provider

LOGIN_LASTS = timedelta(hours=12)  # groups are read only at a sign-in
_ATTEMPT_LASTS = timedelta(hours=1)
_NEXT = "after_sso"

log = logging.getLogger(__name__)


@login_not_required
@require_GET
def start(request: HttpRequest) -> HttpResponse:
    """A link leads here. With a form, the page's `form-action` would block the redirect."""
    if not settings.SSO:
        return redirect("login")
    path = reverse("sso-callback")
    uri = settings.CONSOLE_URL + path if settings.CONSOLE_URL else request.build_absolute_uri(path)
    try:
        response = redirect_to_provider(settings.SSO, request, uri)
    except SignInFailed as failure:
        return _refusal(request, failure)
    request.session[_NEXT] = request.GET.get("next", "")
    if not request.user.is_authenticated:  # a stranger's attempts must not fill the database
        request.session.clear_expired()
        request.session.set_expiry(_ATTEMPT_LASTS)
    return response


@login_not_required
@require_GET
def callback(request: HttpRequest) -> HttpResponse:
    if not settings.SSO:
        return redirect("login")
    try:
        identity = identify(settings.SSO, request)
    except SignInFailed as failure:
        return _refusal(request, failure)
    onward = request.session.get(_NEXT, "")
    auth.logout(request)  # or the audit log would name whoever was signed in before
    user = account_for(identity, settings.SSO)
    if user is None:
        groups = listed(sorted(identity.groups)) or "none"
        no_access = (
            f"You signed in as {identity.name}, but are in no group that has access. Ask an admin "
            f"to add one to a tenant. The groups that the identity provider sent: {groups}."
        )
        return _refusal(request, SignInFailed(no_access, 403))
    auth.login(request, user)
    request.session.set_expiry(LOGIN_LASTS)
    is_ours = onward.startswith("/") and url_has_allowed_host_and_scheme(onward, allowed_hosts=None)
    return redirect(onward if is_ours else "overview")


def _refusal(request: HttpRequest, failure: SignInFailed) -> HttpResponse:
    cause = f" {failure.__cause__!r:.500}" if failure.__cause__ else ""
    log.warning("Single sign-on failed: %.500r%s", str(failure), cause)
    context = {"sso": True, "sso_failure": failure}
    return render(request, "login.html", context, status=failure.status)
