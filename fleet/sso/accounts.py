"""Makes a person's account match the groups that they signed in with."""

from dataclasses import dataclass
from itertools import count

from fleet.catalog.publish import config_transaction, publish
from fleet.catalog.removal import remove
from fleet.models import DevKey, Role, Tenant, User
from fleet.models.people import ADMIN
from fleet.sso.claims import Identity
from fleet.sso.settings import SsoSettings


@dataclass(frozen=True)
class Access:
    role: str
    tenants: frozenset[Tenant]


def account_for(identity: Identity, sso: SsoSettings) -> User | None:
    """Creates, changes or removes the account. None if no group of theirs is mapped."""
    accounts = User.objects.filter(issuer=identity.issuer, subject=identity.subject)
    user = accounts.first()
    present = Access(user.role, frozenset(user.tenants.all())) if user else None
    if present == _access(identity.groups, sso):
        return user
    with config_transaction(DevKey.owned_by(user.pk if user else None)):
        user, access = accounts.first(), _access(identity.groups, sso)  # again, under the lock
        if access:
            user = user or _new_account(identity)
            user.role = access.role
            user.save()
            user.set_tenants(access.tenants)
        elif user:
            remove(user)
    publish()
    return user if access else None


def _access(groups: frozenset[str], sso: SsoSettings) -> Access | None:
    mapped = Tenant.objects.values_list("pk", "groups")
    ids = [pk for pk, tenant_groups in mapped if not groups.isdisjoint(tenant_groups)]
    tenants = frozenset(Tenant.objects.filter(pk__in=ids))
    if groups & sso.admin_groups:
        return Access(Role.ADMIN, tenants)
    if groups & sso.read_only_groups:
        return Access(Role.READ_ONLY, tenants)
    return Access(Role.MEMBER, tenants) if tenants else None


def _new_account(identity: Identity) -> User:
    """A taken name gets a number. So does `admin`, to whom a start may give a password."""
    taken = {ADMIN, *(name.casefold() for name in User.objects.values_list("username", flat=True))}
    names = (identity.name if each == 1 else f"{identity.name}-{each}" for each in count(1))
    username = next(name for name in names if name.casefold() not in taken)
    user = User(username=username, issuer=identity.issuer, subject=identity.subject)
    user.set_unusable_password()
    return user
