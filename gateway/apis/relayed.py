"""The APIs other than chat that are passed to the engine without translation."""

from gateway.apis.api import ClientApi
from gateway.dialects.dialect import COMPLETIONS, EMBEDDINGS, RERANK
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields


class Completions(ClientApi):
    route = COMPLETIONS
    token_field = "prompt"


class Embeddings(ClientApi):
    route = EMBEDDINGS
    token_field = "input"

    def __init__(self, fields: Fields, request_id: str) -> None:
        if "input" not in fields and "messages" not in fields:
            raise BadRequest("`input` is required: a text, or a list of texts.", "input")
        super().__init__(fields, request_id)


class Rerank(ClientApi):
    route = RERANK
