"""Deletes an object of the configuration, or says what still uses it."""

from django.db.models import Model, ProtectedError

from fleet.models import Deployment, Destination, DevKey, Drain, Pin, User

LAST_ADMIN = "“{}” is the only admin with a password. Make another local user an admin first."

_USERS_NAMED = 10


class InUse(Exception):
    """The message names what uses the object, and what to do."""


def remove(target: Model) -> None:
    """Deletes the object, or raises InUse. Call it inside `config_transaction()`."""
    try:
        match target:
            case DevKey():
                target.revoke()
            case Deployment():
                target.destination.delete()
            case Destination(hosted=True):
                raise InUse(
                    f"“{target}” belongs to the deployment of that name, and ends with it: "
                    f"see Deployments, or DELETE /api/v1/deployments/{target.deployment.pk}."
                )
            case Destination():
                target.delete()
                delete_orphaned_drains(target.endpoints)
            case Pin():  # lock the pin first, so that no PinCopy is added meanwhile
                Pin.objects.select_for_update().filter(pk=target.pk).exists()
                target.delete()
            case User(is_last_admin=True):
                raise InUse(LAST_ADMIN.format(target))
            case User():
                for key in target.live_keys:
                    key.revoke()
                target.delete()
            case _:
                target.delete()
    except ProtectedError as error:
        users = [str(user) for user in sorted(error.protected_objects, key=lambda user: user.pk)]
        more = f" and {len(users) - _USERS_NAMED} more" if len(users) > _USERS_NAMED else ""
        raise InUse(
            f"“{target}” is used by {', '.join(users[:_USERS_NAMED])}{more}. "
            "Delete or change what uses it first."
        ) from None


def delete_orphaned_drains(urls: list[str]) -> None:
    """Deletes the drains of URLs that no destination lists, so that a re-added URL serves."""
    lists = Destination.objects.values_list("endpoints", flat=True)
    Drain.objects.filter(url__in=set(urls).difference(*lists)).delete()
