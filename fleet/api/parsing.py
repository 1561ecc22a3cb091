"""Reads every body as a JSON object, whatever content type came with it."""

import json
from collections.abc import Iterable, Mapping
from typing import IO, Any

from rest_framework.exceptions import ParseError
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request


class JSONObjectParser(BaseParser):
    media_type = "application/json"
    max_bytes = 2**20

    def parse(
        self,
        stream: IO[bytes],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        raw = stream.read(self.max_bytes + 1)
        if len(raw) > self.max_bytes:
            raise ParseError(f"The body is larger than {self.max_bytes:,} bytes.")
        try:
            body = json.loads(raw)  # given bytes, it copes with a BOM and with UTF-16
        except RecursionError:
            raise ParseError("The body is nested too deeply.") from None
        except ValueError as error:
            raise ParseError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            raise ParseError("The body must be a JSON object.")
        return body


class AlwaysJSON(BaseContentNegotiation):
    """Ignores Content-Type and Accept: `curl -d` labels JSON as a form, and browsers want HTML."""

    def select_parser(self, request: Request, parsers: Iterable[BaseParser]) -> BaseParser:
        return next(iter(parsers))

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        return next(iter(renderers)), "application/json"
