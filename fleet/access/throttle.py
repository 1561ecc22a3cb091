"""Slows the guessing of passwords. Counts live in SQL, so they hold while Redis is down."""

import math
from datetime import timedelta

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone

from bus.secret import credential_digest
from fleet.clients.bus import fleet_secret
from fleet.models import PasswordAttempt

WINDOW = timedelta(minutes=5)
# There is no limit per username alone, since anyone could then lock the admin out.
PER_USER_AND_ADDRESS = 10
PER_ADDRESS = 50


class TooManyAttempts(Exception):
    def __init__(self, wait: timedelta) -> None:
        self.seconds = math.ceil(wait.total_seconds())
        minutes = math.ceil(self.seconds / 60)
        super().__init__(f"Too many wrong passwords. Try again in {minutes} min.")


def count_attempt(request: HttpRequest, username: str) -> None:
    """Call it before checking the password, so that guesses sent all at once count as well."""
    now, who = timezone.now(), _who(request, username)
    attempts = PasswordAttempt.objects
    attempts.filter(at__lte=now - WINDOW).delete()
    attempts.filter(at__gt=now).update(at=now)  # the clock was set back
    this = attempts.create(at=now, **who)
    earlier = attempts.filter(address=this.address, id__lt=this.pk)
    wait = max(_wait(earlier.filter(**who), PER_USER_AND_ADDRESS), _wait(earlier, PER_ADDRESS))
    if wait > timedelta():
        this.delete()  # a refused attempt tried no password, and must not prolong the wait
        raise TooManyAttempts(wait)


def clear_attempts(request: HttpRequest, username: str) -> None:
    """Forgets the failed attempts, after a correct password."""
    PasswordAttempt.objects.filter(**_who(request, username)).delete()


def _wait(attempts: QuerySet[PasswordAttempt], limit: int) -> timedelta:
    blocking = attempts.order_by("-id")[limit - 1 : limit].first()
    return blocking.at + WINDOW - timezone.now() if blocking else timedelta()


def _who(request: HttpRequest, username: str) -> dict[str, str]:
    salt = fleet_secret().derive("password attempts").hex()
    return {
        "username_digest": credential_digest(salt + username),
        "address": request.META.get("REMOTE_ADDR", "")[:64],
    }
