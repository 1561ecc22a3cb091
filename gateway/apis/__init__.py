"""The table of client APIs, by their path under /v1. To support another, add a file and a row."""

from gateway.apis.api import ClientApi
from gateway.apis.messages import CountTokens, Messages
from gateway.apis.relayed import Completions, Embeddings, Rerank
from gateway.apis.responses import InputTokens, Responses

APIS: dict[str, type[ClientApi]] = {
    "chat/completions": ClientApi,
    "completions": Completions,
    "embeddings": Embeddings,
    "rerank": Rerank,
    "messages": Messages,
    "messages/count_tokens": CountTokens,
    "responses": Responses,
    "responses/input_tokens": InputTokens,
}

__all__ = ["APIS", "ClientApi"]
