"""The kinds of engine that a destination can name, and what each one cannot honour."""

from collections.abc import Iterable

from bus.catalog import Skills
from gateway.dialects import DIALECTS, GENERIC, Cloud

ENGINES = {"auto": "Detect automatically"} | {
    name: "OpenAI-compatible" if dialect is GENERIC else dialect.title
    for name, dialect in DIALECTS.items()
}

_NO_SCHEMAS = "It ignores a tool's strict flag, and is sent no request with a response_format."
_SKILL_ROWS = {
    "Both skills on": Skills(True, True),
    "Prefix KV Cache alone": Skills(True, False),
    "Radix Cache Attention alone": Skills(False, True),
    "Both skills off": Skills(False, False),
}


def caveats(engines: Iterable[str], tenant_mark: str) -> list[tuple[str, str]]:
    """For a destination's page: each feature that its engines support only in part, and how."""
    found: list[tuple[str, str | None]] = []
    for dialect in (DIALECTS[name] for name in sorted(DIALECTS.keys() & engines)):
        found.append(("Tenants", dialect.tenant_caveat(tenant_mark)))
        if isinstance(dialect, Cloud):
            found.append(("Skills", dialect.skills_caveat(Skills())))
            if dialect.ignores_response_format:
                found.append(("JSON", _NO_SCHEMAS))
            continue
        if dialect.cache_flag:
            found.append(("Prefix cache", f"It is off unless you pass {dialect.cache_flag}."))
        found += [(row, dialect.skills_caveat(skills)) for row, skills in _SKILL_ROWS.items()]
    return [(topic, caveat) for topic, caveat in found if caveat]


def key_caveats(engines: Iterable[str], skills: Skills) -> list[str]:
    """For a key's switches: what these engines do instead of what the switches say."""
    dialects = (DIALECTS[name] for name in sorted(DIALECTS.keys() & engines))
    found = (dialect.skills_caveat(skills) for dialect in dialects)
    return [caveat for caveat in found if caveat]
