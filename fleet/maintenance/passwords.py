"""Resets a lost password, for someone with access to the database."""

from django.db import connection
from rest_framework.exceptions import ValidationError

from fleet.catalog.publish import config_transaction
from fleet.db.schema import Schema
from fleet.models import PasswordAttempt, Role, User
from fleet.serializers.people import NO_PASSWORD, UserSerializer


class Refused(Exception):
    """The password was not changed. The message gives the cause and the fix."""


def set_password(username: str, password: str) -> None:
    """Sets a user's password. Django then invalidates that user's sessions."""
    if Schema(connection).pending:
        raise Refused("The database is from an earlier version. Start the fleet once first.")
    with config_transaction():
        user = User.named(username)
        if user is None:
            admins = ", ".join(map(str, User.objects.filter(role=Role.ADMIN, issuer="")[:10]))
            raise Refused(f"There is no user {username!r}. The admins are: {admins}.")
        if user.issuer:
            raise Refused(NO_PASSWORD.format(user))
        try:
            user.set_password(UserSerializer().fields["password"].run_validation(password))
        except ValidationError as error:
            raise Refused(" ".join(["Choose another password.", *map(str, error.detail)])) from None
        user.save()
        PasswordAttempt.objects.all().delete()  # earlier failed attempts must not lock the user out
