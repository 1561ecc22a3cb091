"""Template tags that every page may use."""

from collections.abc import Mapping
from html import escape

from django import template
from django.templatetags.static import static
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.safestring import mark_safe

from fleet.pages.return_to import back_path

register = template.Library()

_PARENT_SECTIONS = dict.fromkeys(("aliases", "rules", "destinations"), "models")


@register.simple_tag
def icon(name: str) -> str:
    """One of the symbols in icons.svg."""
    markup = '<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>'
    return format_html(markup, static("icons.svg"), name)


@register.simple_tag(takes_context=True)
def nav_link(context: template.Context, section: str, label: str) -> str:
    """A section's name is also the name of its URL and of its icon."""
    shown = context.get("section") or ""
    current = "page" if _PARENT_SECTIONS.get(shown, shown) == section else "false"
    markup = '<a href="{}" aria-current="{}">{}{}</a>'
    return format_html(markup, reverse(section), current, icon(section), label)


@register.simple_tag
def model_link(name: str) -> str:
    markup = '<a class="tag" href="{}?{}"><code>{}</code></a>'
    return format_html(markup, reverse("models"), urlencode({"name": name}), name)


@register.simple_tag(takes_context=True)
def back_here(context: template.Context) -> str:
    """The query with which a linked form returns to this page."""
    return urlencode({"back": context["request"].get_full_path()})


@register.simple_tag(takes_context=True)
def back_url(context: template.Context) -> str:
    """Where a form's Cancel leads: the page that opened it, or else its section's list."""
    return back_path(context["request"]) or reverse(context["section"])


@register.simple_tag
def options(choices: Mapping[str, str], selected: str = "") -> str:
    """The options of a select. A template's loop is too slow for thousands of keys."""
    markup = (
        f'<option value="{escape(str(value))}"{" selected" if value == selected else ""}>'
        f"{escape(str(label))}</option>"
        for value, label in choices.items()
    )
    return mark_safe("".join(markup))


@register.filter
def get(mapping: Mapping[str, object], key: str) -> object:
    return mapping.get(key)
