"""The forms that the console has been sent, so that it acts on each only once."""

from django.db import models


class Submission(models.Model):
    """See `fleet.pages.editor.submissions`."""

    digest = models.CharField(max_length=64, unique=True)
    at = models.DateTimeField(auto_now_add=True, db_index=True)
    done = models.BooleanField(default=False)
    location = models.TextField(blank=True, default="")  # where the reply redirected
    encrypted_page = models.TextField(blank=True, default="")  # a reply that showed a new secret
    credential_digest = models.CharField(max_length=64, blank=True, default="")  # of that secret

    def __str__(self) -> str:
        return f"submission at {self.at}"
