"""Each `error_code` of the request log in words: a title, and what happened and what to do."""

from http.client import responses
from typing import NamedTuple

from bus.usage import HUNG_UP, HUNG_UP_CODE


class Wording(NamedTuple):
    title: str
    explanation: str


ERROR_CODES = {
    "invalid_request": Wording(
        "Invalid request", "The gateway refused the body. Its reply told the client what to fix."
    ),
    "model_not_found": Wording(
        "Unknown model",
        "No rule gives this key a model of this name. Check the name, and the models of the key "
        "and its tenant.",
    ),
    "previous_response_not_found": Wording(
        "Unknown previous response",
        "The response that it continues has expired, was deleted, or was never stored.",
    ),
    "item_not_found": Wording(
        "Unknown item", "An item that it refers to has expired, was deleted, or was never stored."
    ),
    "context_length_exceeded": Wording(
        "Prompt too long",
        "The prompt, with the reply that it asked for, does not fit the model's context window.",
    ),
    "request_too_large": Wording("Body too large", "The body was larger than a gateway accepts."),
    "unsupported_encoding": Wording(
        "Unsupported encoding", "The body was compressed with something other than gzip or deflate."
    ),
    "upload_timeout": Wording("Upload too slow", "The client took too long to send the body."),
    "too_many_uploads": Wording(
        "Too many uploads", "The gateway was already receiving as many large bodies as it may."
    ),
    "rate_limit_exceeded": Wording(
        "Rate limited",
        "The key or its tenant was at a limit of requests or tokens per minute, or of requests "
        "at once.",
    ),
    "budget_exceeded": Wording(
        "Budget spent", "The key or its tenant had spent its budget. An admin can raise it."
    ),
    "budget_unconfirmed": Wording(
        "Budget unconfirmed",
        "The gateway could not learn from the fleet what was left of the budget. "
        "Check that Redis and control are up.",
    ),
    "queue_timeout": Wording(
        "Waited too long",
        "No place came free, or the model did not wake, within the destination's longest wait. "
        "Add an engine, or let the rule overflow to a fallback.",
    ),
    "queue_full": Wording(
        "Queue full", "The key's waiting requests already took their share of the gateway's memory."
    ),
    "shutting_down": Wording(
        "Gateway stopping", "The gateway stopped while the request waited. No engine had seen it."
    ),
    "no_endpoint": Wording(
        "No endpoint",
        "Every endpoint for this model was down, draining or starting. "
        "The model's page shows their state.",
    ),
    "wake_failed": Wording(
        "Wake failed",
        "The model was asleep, and its engine failed to start. The deployment's page says why.",
    ),
    "engine_error": Wording(
        "Engine error",
        "The engine answered with an error. Its words may quote the prompt, so only the client "
        "got them. Look in the engine's log.",
    ),
    "engine_failed": Wording(
        "Engine failed", "The engine did not answer, or stopped mid-reply. Look in its log."
    ),
    "engine_refused_key": Wording(
        "Engine refused the key", "The engine refused the gateway. Check the destination's API key."
    ),
    "bad_engine_reply": Wording(
        "Bad engine reply",
        "The engine redirected, or its reply was not that of an OpenAI-compatible server. "
        "Check the endpoint's URL.",
    ),
    "internal_error": Wording(
        "Gateway error", "The gateway failed. Search its log for this request's id."
    ),
    HUNG_UP_CODE: Wording(
        "Client hung up",
        "The client closed the connection before the reply ended. If it waited long, its own "
        "timeout may be too short.",
    ),
}


def error_wording(code: str | None, status: int) -> Wording | None:
    """None for a request that was served. A record of release 0.1.0 has a status, but no code."""
    if status == 200 and not code:
        return None
    known = ERROR_CODES.get(HUNG_UP_CODE if status == HUNG_UP else code or "")
    answer = f"{status} {responses.get(status, '')}".strip()
    return known or Wording("Not served", f"It was answered with {answer}.")
