"""Keeps a form's file while its other fields are corrected, since a page cannot refill one."""

import secrets
from typing import NamedTuple

from django.core.cache.backends.locmem import LocMemCache
from django.core.files.uploadedfile import SimpleUploadedFile, UploadedFile
from django.http import HttpRequest

from fleet.access.body_limit import MAX_UPLOAD_BYTES

_files = LocMemCache("kept uploads", {"TIMEOUT": 3600, "OPTIONS": {"MAX_ENTRIES": 4}})


class Upload(NamedTuple):
    ticket: str  # the form sends it back in place of the file
    file: "UploadedFile[bytes] | None"  # None: it is no longer kept

    @property
    def name(self) -> str:
        return self.ticket.partition(" ")[2]

    def keep(self) -> None:
        if self.file and (self.file.size or 0) <= MAX_UPLOAD_BYTES:
            self.file.seek(0)
            _files.set(_key(self.ticket), self.file.read())


def upload_of(request: HttpRequest, field: str) -> Upload | None:
    """The file that was just chosen, or else the one that the ticket in `kept_<field>` names."""
    if isinstance(file := request.FILES.get(field), UploadedFile):
        return Upload(f"{secrets.token_hex(16)} {file.name}", file)
    if not (ticket := request.POST.get(f"kept_{field}")):
        return None
    content, upload = _files.get(_key(ticket)), Upload(ticket, None)
    file = None if content is None else SimpleUploadedFile(upload.name or "file", content)
    return upload._replace(file=file)


def _key(ticket: str) -> str:
    return ticket[:32].encode().hex()
