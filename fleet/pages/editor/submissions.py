"""Middleware that acts on each form once, and answers a double click or a reload as before.

Django masks the CSRF token anew for each page, so the token and the fields identify a submission.
A reply that shows a new secret is stored encrypted with them, and only the browser has them.
"""

import hmac
import json
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.shortcuts import render
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.deprecation import MiddlewareMixin

from bus.secret import Secret, credential_digest
from fleet.clients.bus import fleet_secret
from fleet.models import ApiToken, DevKey, Submission

SECRET_KEPT = timedelta(minutes=10)
KEPT = timedelta(days=30)
_LONGEST_WAIT = timedelta(seconds=70)  # a pin waits 50 s for its prefill
_POLL_SECONDS = 0.1


class SecretPage(HttpResponse):
    """Shows a new key or token, the `target`. It answers the POST, as a redirect has no secret."""

    def __init__(
        self, request: HttpRequest, template: str, target: DevKey | ApiToken, **context: Any
    ) -> None:
        super().__init__(render_to_string(template, {"target": target, **context}, request))
        self.credential_digest = target.digest


class SubmitOnce(MiddlewareMixin):
    """It calls the view itself, so it must be the last middleware with a `process_view`."""

    def process_view(
        self, request: HttpRequest, view: Callable[..., HttpResponse], args: Any, kwargs: Any
    ) -> HttpResponse | None:
        is_page = getattr(view, "login_required", True)  # and not REST or the login page
        if not is_page or len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH:
            return None
        _forget_old()
        identity = _identity(request)
        while True:
            submission, is_first = Submission.objects.get_or_create(
                digest=credential_digest(identity)
            )
            if is_first:
                return _act(submission, Secret(identity), partial(view, request, *args, **kwargs))
            if submission.done or timezone.now() - submission.at > _LONGEST_WAIT:
                return _repeat(request, submission, Secret(identity))
            time.sleep(_POLL_SECONDS)


def _identity(request: HttpRequest) -> str:
    files = [(name, file.name, file.size) for name, file in request.FILES.dict().items()]  # type: ignore[union-attr]
    sent = json.dumps([request.user.pk, request.path, sorted(request.POST.lists()), files])
    return hmac.digest(fleet_secret().derive("submissions"), sent.encode(), "sha256").hex()


def _act(submission: Submission, key: Secret, view: Callable[[], HttpResponse]) -> HttpResponse:
    """A redirect or a secret means that the form took effect. Any other may be sent again."""
    try:
        response = view()
        if isinstance(response, SecretPage):
            submission.encrypted_page = key.encrypt(response.text)
            submission.credential_digest = response.credential_digest
        submission.location = response.get("Location", "")
        submission.done = bool(submission.location or submission.encrypted_page)
        return response
    finally:
        if submission.done:
            submission.save()
        else:
            submission.delete()


def _repeat(request: HttpRequest, submission: Submission, key: Secret) -> HttpResponse:
    if submission.location:
        messages.info(request, "That form had already been sent, so nothing was done twice.")
        return HttpResponseRedirect(submission.location)
    secret = {"digest": submission.credential_digest}
    works = any(each.filter(**secret).exists() for each in (DevKey.unrevoked(), ApiToken.usable()))
    if submission.encrypted_page and works:
        return HttpResponse(key.decrypt(submission.encrypted_page))
    return render(request, "editor/already_sent.html", {"done": submission.done})


def _forget_old() -> None:
    now, submissions = timezone.now(), Submission.objects
    submissions.filter(at__lt=now - KEPT).delete()
    submissions.filter(at__lt=now - SECRET_KEPT).exclude(encrypted_page="").update(
        encrypted_page=""
    )
