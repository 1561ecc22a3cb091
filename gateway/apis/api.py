"""The base class of client APIs: translation to and from the OpenAI API that engines serve."""

from typing import Any, ClassVar

import msgspec

from gateway.asgi import Headers
from gateway.dialects import GENERIC, Cloud
from gateway.dialects.dialect import CHAT, Dialect
from gateway.errors import ApiError, BadRequest
from gateway.limits.headers import openai_headers
from gateway.limits.rate_limits import Allowance
from gateway.prompt.end_users import end_user_of
from gateway.prompt.fields import Fields, read
from gateway.prompt.repairs import asks_about_attachment
from gateway.prompt.sessions import session_of
from gateway.store import TenantStore

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ClientApi:
    """Translates one request and its reply. This base class passes both through unchanged.

    A subclass replaces `self.fields` in its constructor, raising BadRequest for what it cannot
    translate, and overrides the methods whose output its clients want in another shape.
    """

    route: ClassVar[str] = CHAT  # the engine's route, under /v1
    token_field: ClassVar[str] = ""  # the field that may hold token ids
    optional_fields: frozenset[str] = frozenset()  # dropped if the engine rejects them

    def __init__(self, fields: Fields, request_id: str) -> None:
        self.fields = fields  # the body for `route`. Set `stream_options` to be shown usage.
        self.request_id = request_id
        self.session = session_of(fields)
        self.end_user = end_user_of(fields)

    def answer_at_once(self, estimated_tokens: int) -> bytes | None:
        """The whole reply, for a request that needs no engine."""
        return None

    def store_in(self, store: TenantStore) -> None:
        """Offers a place for the reply, to an API that stores its replies on `close`."""

    def close(self) -> None:
        """Called once, however the request ended, before the client gets the last bytes."""

    def adapt(self, body: dict[str, object], dialect: Dialect) -> None:
        """Edits a copy of `fields` for the engine that is about to get it. Raises BadRequest."""
        may_search = dialect is GENERIC or isinstance(dialect, Cloud)
        if not may_search and read(self.fields, "web_search_options", Any) is not None:
            cause = "This model's engine cannot search the web. Remove `web_search_options`."
            raise BadRequest(cause, "web_search_options")

    def needs_attachment(self) -> bool:
        """Whether the user has just attached something, so that a note cannot take its place."""
        return asks_about_attachment(self.fields)

    def reply(self, body: bytes) -> bytes:
        """Translates an engine's whole, successful reply."""
        return body

    def events(self, events: bytes) -> bytes:
        """Translates one or more whole server-sent events with LF line ends; see `sse.data_of`."""
        return events

    def finish(self) -> bytes:
        """The last bytes of a stream that the engine completed."""
        return b""

    def keep_alive(self) -> bytes:
        """What a stream is sent while there is nothing to pass on. Clients ignore it."""
        return b": keep-alive\n\n"

    def interrupt(self, error: ApiError) -> bytes:
        """The last bytes of a stream that broke."""
        return b"data: %b\n\n" % b"".join(self.error(error).splitlines())

    def reports_in_stream(self, error: ApiError) -> bool:
        """Whether the API's clients expect this error as an event, though no stream has begun."""
        return False

    @staticmethod
    def limit_headers(allowances: dict[str, Allowance]) -> Headers:
        return openai_headers(allowances)

    @classmethod
    def error(cls, error: ApiError) -> bytes:
        """The body of an error reply. A context overflow must be worded as the clients expect."""
        if error.engine_body:
            return error.engine_body
        fallback = "server_error" if error.status >= 500 else "invalid_request_error"
        details = {
            "message": error.message,
            "type": _ERROR_TYPES.get(error.status, fallback),
            "param": error.param,
            "code": error.code,
        }
        return msgspec.json.encode({"error": details})
