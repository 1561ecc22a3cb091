"""What every form of the console shares: how it saves, warns, deletes and acts only once."""

from fleet.pages.editor.form_page import FormPage, announce
from fleet.pages.editor.objects import Editor
from fleet.pages.editor.submissions import SecretPage

__all__ = ["Editor", "FormPage", "SecretPage", "announce"]
