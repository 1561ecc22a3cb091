"""Replaces the images and other attachments of a history that an engine cannot read.

The client sends them again on every turn, so the engine's refusal would end its session.
"""

import asyncio
import re
import time

from msgspec import structs

from gateway.dialects.dialect import CHAT
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, ContextLengthExceeded
from gateway.prompt.repairs import without_attachments
from gateway.request import ParsedRequest

TEXT_ONLY_SECONDS = 300.0  # after which an engine may have been restarted with another model

# How vLLM, SGLang, llama.cpp and Ollama say that a model reads no images.
_TEXT_ONLY = re.compile(
    "is not a multimodal model|only supports text input|image input is not supported"
    "|missing data required for image input"
)
_NAMES_ATTACHMENT = re.compile("image|audio|video|multimodal", re.IGNORECASE)


class AttachmentFallback:
    """First keeps only the newest message's attachments, then none that a user did not just add."""

    def __init__(self, request: ParsedRequest, endpoint: Endpoint, model: str) -> None:
        self.request = request  # as it is to be sent
        self._text_only = endpoint.text_only_until
        self._key = request.salt, model  # an error may quote a prompt, so no tenant's binds another

    @property
    def is_text_only(self) -> bool:
        return self._text_only.get(self._key, 0.0) > time.monotonic()

    async def apply(self, error: ApiError) -> bool:
        """Whether the request has changed, and should be sent again."""
        if isinstance(error, ContextLengthExceeded):
            return False
        if error.status == 500 and not _NAMES_ATTACHMENT.search(error.message):
            return False
        if error.status not in (400, 415, 422, 500):
            return False
        if _TEXT_ONLY.search(error.message):
            self._remember_text_only()
        elif await self.replace(keep_newest=True):
            return True
        return await self.replace()

    async def replace(self, keep_newest: bool = False) -> bool:
        """Whether there was an attachment to replace with a note."""
        request = self.request
        if request.api.route != CHAT:
            return False
        messages = await asyncio.to_thread(
            lambda: without_attachments(
                request.fields, keep_newest or request.api.needs_attachment()
            )
        )
        if messages is not None:
            self.request = structs.replace(request, fields={**request.fields, "messages": messages})
        return messages is not None

    def _remember_text_only(self) -> None:
        now = time.monotonic()
        for key in [key for key, until in self._text_only.items() if until <= now]:
            del self._text_only[key]
        self._text_only[self._key] = now + TEXT_ONLY_SECONDS
