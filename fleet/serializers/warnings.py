"""Parts of warnings, which name what is valid but unlikely to do what its author meant."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from fleet.models import DevKey, Tenant

_NAMES_SHOWN = 5


def listed(things: Iterable[object]) -> str:
    """The first few names, quoted, and how many more there are."""
    names = [f"“{each}”" for each in things]
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def did_you_mean(typed: str, known: Collection[str]) -> str:
    """A question that offers the closest other name, with a space before it. Or else nothing."""
    others = {name.casefold(): name for name in known if name != typed}
    close = get_close_matches(typed.casefold(), others, n=1, cutoff=0.75)
    return f" Did you mean “{others[close[0]]}”?" if close else ""


def tenants_with_keys() -> set[str]:
    return set(DevKey.unrevoked().values_list("tenant__name", flat=True))


def tenant_without_keys(tenant: Tenant, consequence: str) -> list[str]:
    if tenant.keys.filter(revoked_at=None).exists():
        return []
    suggestion = did_you_mean(tenant.name, tenants_with_keys())
    return [f"The tenant “{tenant}” has no dev key, so {consequence}.{suggestion}"]
