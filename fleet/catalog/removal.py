"""Deletes an object of the configuration, or says what still uses it."""

from django.db.models import Model, ProtectedError

from fleet.models import Deployment, Destination, DevKey, Drain, Pin, Tenant, User
from fleet.models.tenants import DEFAULT_TENANT

LAST_ADMIN = "“{}” is the only admin with a password. Make another local user an admin first."

_USERS_NAMED = 10


class InUse(Exception):
    """The message names what uses the object, and what to do."""


def remove(target: Model) -> None:
    """Deletes the object, or raises InUse. Call it inside `config_transaction()`."""
    try:
        _delete(target)
    except ProtectedError as error:
        users = sorted(error.protected_objects, key=lambda user: user.pk)
        more = f" and {len(users) - _USERS_NAMED} more" if len(users) > _USERS_NAMED else ""
        raise InUse(
            f"“{target}” is used by {', '.join(map(str, users[:_USERS_NAMED]))}{more}. "
            "Delete or change what uses it first."
        ) from None


def _delete(target: Model) -> None:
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
        case Tenant():
            _delete_tenant(target)
        case User(is_last_admin=True):
            raise InUse(LAST_ADMIN.format(target))
        case User():
            for key in target.live_keys:
                key.revoke()
            target.delete()
        case _:
            target.delete()


def _delete_tenant(tenant: Tenant) -> None:
    if tenant.name == DEFAULT_TENANT:
        raise InUse(f"“{tenant}” is the tenant of every key that names no other, so it stays.")
    if revoked := tenant.keys.exclude(revoked_at=None):  # their rows only name past usage
        revoked.update(tenant=Tenant.named(DEFAULT_TENANT))
    tenant.delete()


def delete_orphaned_drains(urls: list[str]) -> None:
    """Deletes the drains of URLs that no destination lists, so that a re-added URL serves."""
    lists = Destination.objects.values_list("endpoints", flat=True)
    Drain.objects.filter(url__in=set(urls).difference(*lists)).delete()
