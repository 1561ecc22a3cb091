"""Template tags that every page may use."""

from django import template
from django.templatetags.static import static
from django.urls import reverse
from django.utils.html import format_html

register = template.Library()


@register.simple_tag
def icon(name: str) -> str:
    """One of the symbols in icons.svg."""
    markup = '<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>'
    return format_html(markup, static("icons.svg"), name)


@register.simple_tag(takes_context=True)
def nav_link(context: template.Context, section: str, label: str) -> str:
    """A section's name is also the name of its URL and of its icon."""
    current = "page" if context.get("section") == section else "false"
    markup = '<a href="{}" aria-current="{}">{}{}</a>'
    return format_html(markup, reverse(section), current, icon(section), label)
