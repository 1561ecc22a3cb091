"""The inputs that the forms of dev keys and tenants share."""

from fleet.models import ModelAlias, UsageSettings
from fleet.pages.forms import Input
from fleet.pages.listing import choices

PRIORITIES = {name: name.capitalize() for name in ("normal", "interactive", "batch")}


def models_input(meaning: str) -> Input:
    others = "Other names or wildcards, one a line"
    return Input("models", "Models", meaning, "several", others, choices=choices(ModelAlias))


def limit_input(name: str, label: str, meaning: str = "") -> Input:
    return Input(name, label, meaning, "number", "No limit")


def rate_inputs() -> list[Input]:
    return [
        limit_input("rpm", "Requests per minute"),
        limit_input("tpm", "Tokens per minute", "Uncached input plus output."),
    ]


def budget_inputs() -> list[Input]:
    currency = UsageSettings.current().currency
    periods = {"month": "Each month", "week": "Each week, from Monday", "day": "Each day"}
    return [
        limit_input("budget", "Budget", f"In {currency}, at the models' prices."),
        Input("budget_period", "Starts anew", "At midnight in UTC.", "select", choices=periods),
    ]
