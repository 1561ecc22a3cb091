"""What every form of the console shares: how it saves, warns, deletes and acts only once."""

from fleet.pages.editor.form_page import FormPage, Unaccepted, announce, require_accepted
from fleet.pages.editor.objects import Editor
from fleet.pages.editor.rerouting import Routes
from fleet.pages.editor.submissions import SecretPage

__all__ = [
    "Editor",
    "FormPage",
    "Routes",
    "SecretPage",
    "Unaccepted",
    "announce",
    "require_accepted",
]
