"""Parts of warnings, which name what is valid but unlikely to do what its author meant."""

from collections import Counter
from collections.abc import Collection, Iterable
from difflib import get_close_matches

from fleet.models import DevKey, ModelAlias, Tenant
from gateway.routing.rules import matches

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


def likely_typo(model: type[ModelAlias | Tenant], name: str | None) -> list[str]:
    """Warns of a new name that looks like a slip of the finger for one that exists."""
    known = model.objects.values_list("name", flat=True)
    if not name or name in known:
        return []
    question = did_you_mean(name, [each for each in known if _same_letters(each, name)])
    return [f"This creates the {model._meta.verbose_name} “{name}”.{question}"] if question else []


def _same_letters(one: str, other: str) -> bool:
    """True for chat and caht, or acme and acmee. False for team-a and team-b, or v1 and v12."""
    ours, theirs = Counter(one.casefold()), Counter(other.casefold())
    extra = "".join(((ours - theirs) + (theirs - ours)).elements())
    return len(extra) <= 1 and not extra.isdigit()


def tenant_without_keys(tenant: Tenant, consequence: str) -> list[str]:
    if tenant.keys.filter(revoked_at=None).exists():
        return []
    with_keys = set(DevKey.unrevoked().values_list("tenant__name", flat=True))
    suggestion = did_you_mean(tenant.name, with_keys)
    return [f"The tenant “{tenant}” has no dev key, so {consequence}.{suggestion}"]


def unknown_models(names: list[str], aliases: Collection[str] | None = None) -> list[str]:
    """`aliases` are the only ones that its reader may know of. By default, all are."""
    if aliases is None:
        aliases = ModelAlias.objects.values_list("name", flat=True)
    return [
        f"No alias matches “{name}”, so requests for it will get 404.{did_you_mean(name, aliases)}"
        for name in names
        if not any(matches(name, alias) or matches(alias, name) for alias in aliases)
    ]


def budget_without_prices(budget: float | None) -> list[str]:
    if not budget or ModelAlias.priced().exists():
        return []
    return ["No alias has a price yet, so nothing counts against this budget."]
