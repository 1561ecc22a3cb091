"""Run as a module, this writes the matrix in docs/user/engines.md from the dialects."""

from pathlib import Path

from gateway.dialects import DIALECTS, Cloud
from gateway.dialects.dialect import COMPLETIONS
from tests.gateway.dialects.schemas import SCHEMAS

PAGE = Path(__file__).parents[3] / "docs" / "user" / "engines.md"
START, END = "<!-- generated from the dialects -->\n", "<!-- end of generated -->\n"
RUN = {
    "ace": "run, in `make test`",
    "vllm": "run: 0.32.0, on a CPU",
    "llamacpp": "run: build 9222, on a CPU",
}


def current_page():
    before, _, rest = PAGE.read_text().partition(START)
    return f"{before}{START}{_table(_CACHING)}\n{_table(_HANDLING)}{END}{rest.partition(END)[2]}"


def _table(columns):
    rows = [["Engine", *columns], ["---"] * (len(columns) + 1)]
    engines = [each for each in DIALECTS.values() if not isinstance(each, Cloud)]
    rows += [[each.title, *(cell(each) for cell in columns.values())] for each in engines]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _tenants(dialect):
    if dialect.takes_directive:
        return "yes"
    if not dialect.salted_routes:
        return "by a mark"
    return "by `cache_salt`" + ("" if dialect.salt_is_certain else " and, over http, a mark")


def _tenants_in_completions(dialect):
    if dialect.takes_directive or COMPLETIONS in dialect.salted_routes:
        return "the same"
    return "reuse is off" if dialect.reuse_off else "reuse is not reported"


def _reuse_off(dialect):
    if dialect.reuse_off:
        return ", ".join(f"by `{name}`" for name in dialect.reuse_off)
    if not dialect.salted_routes:
        return "yes" if dialect.takes_directive else "**no**"
    if not dialect.salt_is_certain:
        return "if it acts on `cache_salt`"
    return "by a random salt" + ("" if COMPLETIONS in dialect.salted_routes else ", **chat only**")


def _reports(dialect):
    if not dialect.reports_reuse_in:
        return "no"
    field = f"`{dialect.reports_reuse_in.removeprefix('usage.prompt_tokens_details.')}`"
    return f"{field}, with `{dialect.report_flag}`" if dialect.report_flag else field


def _evidence(dialect):
    if schema := SCHEMAS.get(dialect.name):
        link = f"https://github.com/{schema.repository}/blob/{schema.commit}/{schema.path}"
        return f"source only: [{schema.commit[:8]}]({link})"
    return RUN.get(dialect.name, "a mock only")


def _owners(dialect):
    listed = ", ".join(f"`{owner}`" for owner in dialect.owners)
    special = {"tgi": "the model's name", "ollama": "`library`, or the model's namespace"}
    return special.get(dialect.name, listed or "any other")


_CACHING = {
    "Tenants apart in chat": _tenants,
    "In completions": _tenants_in_completions,
    "Reuse can be off": _reuse_off,
    "Reports reuse": _reports,
    "Checked": _evidence,
}
_HANDLING = {
    "`engine`": lambda dialect: f"`{dialect.name}`",
    "Detected by `owned_by`": _owners,
    "Is sent the hints": lambda dialect: "yes" if dialect.takes_hints else "no",
    "Health check": lambda dialect: f"`{dialect.health_path}`",
}

if __name__ == "__main__":
    PAGE.write_text(current_page())
