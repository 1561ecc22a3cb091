"""Decides whose keys, requests and usage a user sees. Every view that members may open asks it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from django.contrib.auth.models import AnonymousUser
from django.db.models import Model, QuerySet

from fleet.models import DevKey, Tenant, User

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Visible:
    """What one member owns, or with no member the whole fleet."""

    member: User | None = None

    def keys(self, among: QuerySet[DevKey] | None = None) -> QuerySet[DevKey]:
        """By default, the keys that have not been revoked."""
        keys = DevKey.unrevoked() if among is None else among.all()
        return keys.filter(owner=self.member) if self.member else keys

    def tenants(self) -> QuerySet[Tenant]:
        return (self.member.tenants if self.member else Tenant.objects).order_by("name")

    def rows(self, among: QuerySet[M]) -> QuerySet[M]:
        """Narrows a table that has a `dev_key` column, such as the request log."""
        return among if self.key_ids is None else among.filter(dev_key__in=self.key_ids)

    @cached_property
    def key_ids(self) -> list[int] | None:
        """A member's keys, with the revoked ones, whose usage stays theirs. None is every key."""
        return list(self.member.keys.values_list("pk", flat=True)) if self.member else None


EVERYTHING = Visible()


def visible_to(user: User | AnonymousUser) -> Visible:
    assert isinstance(user, User), "The view must require a login."
    return Visible(user) if user.is_member else EVERYTHING
