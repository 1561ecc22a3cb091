"""Whether an endpoint has the model that a rule asks it for, judged by the models that it lists."""

from collections.abc import Sequence

from gateway.routing.rules import matches

_IGNORE_THE_NAME = ("ace", "sglang", "llamacpp")  # with one model, these answer to any name
_NAMES_SHOWN = 5


def missing_model(engine: str, listed: Sequence[str], alias: str, upstream_model: str) -> str:
    """Why the rule's requests would fail at this endpoint. Empty if they would not."""
    # Where a rule names no model, the gateway falls back to the engine's only one.
    if not listed or (len(listed) == 1 and (not upstream_model or engine in _IGNORE_THE_NAME)):
        return ""
    asked, names = upstream_model or alias, listed
    if engine == "ollama":  # it ignores case, and takes a name with no tag as `:latest`
        asked = asked.lower().removesuffix(":latest")
        names = [name.lower().removesuffix(":latest") for name in listed]
    if any(matches(asked, name) for name in names):
        return ""
    shown = ", ".join(listed[:_NAMES_SHOWN]) + (" and more" if listed[_NAMES_SHOWN:] else "")
    return (
        f"It does not list the model “{upstream_model or alias}”, only {shown}. "
        "Change the rule's upstream model."
    )
