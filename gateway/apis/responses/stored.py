"""Stored responses: their ids, what is kept of one, and the requests that refer to them.

A response's id and its items' ids all carry one random token, which is its key in the store.
"""

import re
import secrets

import msgspec
from msgspec import Raw, Struct

from gateway.apis.conversation import Json, check_size
from gateway.errors import ApiError
from gateway.limits.uploads import MAX_BODY_BYTES
from gateway.prompt.fields import Fields, raw, read
from gateway.store import TenantStore

MAX_REFERRED_RESPONSES = 2_000
RESOLVED_ID = "resolved_response_id"  # `previous_response_id`, once its items are in `input`

_ID = re.compile(r"(?P<prefix>[a-z]+)_(?P<token>[0-9a-f]{40})(?P<index>[0-9]{0,5})")
_EMPTY_ARRAY = re.compile(rb"\[\s*+\]")
# The output is also stored alone, so that a reference to an item need not fetch a whole history.
_RESPONSE, _OUTPUT = "response", "output"


class _Stored(Struct):
    response: Raw
    input: Raw  # the whole history before the response, so that it outlives earlier responses


class _Response(Struct):
    output: Raw


class RefersToStore(Exception):
    """A request cannot be translated until the stored items that it names are put in its input."""

    def __init__(self, fields: Fields, references: dict[int, str]) -> None:
        self._fields = fields
        self._references = references  # items' ids, by their position in `input`

    async def resolved_body(self, store: TenantStore) -> bytes:
        fields = dict(self._fields)
        previous_id = read(fields, "previous_response_id", str)
        fields.pop("previous_response_id", None)
        history: list[Raw] = await _history(store, previous_id) if previous_id else []
        given = input_items(fields)
        if self._references:
            items: list[Raw] = msgspec.json.decode(given, type=list[Raw])
            for position, item in (await _items(store, self._references)).items():
                items[position] = item
            _check_length(sum(map(len, items)))
            given = raw(items)
        fields |= {"input": _concatenated([*history, given]), RESOLVED_ID: raw(previous_id)}
        return msgspec.json.encode(fields)


def new_token() -> str:
    return secrets.token_hex(20)


def check_references(fields: Fields, items: list[Json]) -> None:
    """Raises RefersToStore if the request needs a stored response."""
    references = {
        position: str(item.get("id"))
        for position, item in enumerate(items)
        if item.get("type") == "item_reference"
        or (item.keys() - {"type"} == {"id"} and not item.get("type"))
    }
    if references or read(fields, "previous_response_id", str):
        raise RefersToStore(fields, references)


def input_items(fields: Fields) -> Raw:
    """The request's `input`, as a JSON array."""
    given = fields.get("input", Raw(b"null"))
    match bytes(memoryview(given)[:1]):
        case b"[":
            return given
        case b'"':
            return raw([{"role": "user", "content": given}])
    return raw([])


def save(store: TenantStore, token: str, response: Json, history: Raw) -> None:
    store.put(_RESPONSE, token, msgspec.json.encode(_Stored(raw(response), history)))
    store.put(_OUTPUT, token, msgspec.json.encode(response["output"]))


async def retrieve(store: TenantStore, response_id: str) -> Raw:
    stored = await _load(store, response_id)
    if stored is None:
        raise ApiError(404, "response_not_found", _not_found(store, "This response"))
    return stored.response


async def delete(store: TenantStore, response_id: str) -> Json:
    token = _response_token(response_id)
    if not (token and await store.delete((_RESPONSE, _OUTPUT), token)):
        raise ApiError(404, "response_not_found", _not_found(store, "This response"))
    return {"id": response_id, "object": "response", "deleted": True}


def _response_token(response_id: str) -> str | None:
    found = _ID.fullmatch(response_id)
    return found["token"] if found and found["prefix"] == "resp" and not found["index"] else None


async def _load(store: TenantStore, response_id: str) -> _Stored | None:
    token = _response_token(response_id)
    if not (token and store.max_value_bytes):
        return None
    value = (await store.get(_RESPONSE, [token], 2 * MAX_BODY_BYTES)).get(token)
    return msgspec.json.decode(value, type=_Stored) if value else None


async def _history(store: TenantStore, response_id: str) -> list[Raw]:
    """A response's input and its output, each a JSON array."""
    stored = await _load(store, response_id)
    if stored is None:
        cause = _not_found(store, "The response that `previous_response_id` names")
        raise ApiError(400, "previous_response_not_found", cause, param="previous_response_id")
    return [stored.input, msgspec.json.decode(stored.response, type=_Response).output]


async def _items(store: TenantStore, references: dict[int, str]) -> dict[int, Raw]:
    ids = {position: _ID.fullmatch(item_id) for position, item_id in references.items()}
    tokens = {found["token"] for found in ids.values() if found and store.max_value_bytes}
    check_size(len(tokens), MAX_REFERRED_RESPONSES, "stored responses in its item references")
    outputs = {
        token: msgspec.json.decode(value, type=list[Raw])
        for token, value in (await store.get(_OUTPUT, tokens, MAX_BODY_BYTES)).items()
    }
    items = {}
    for position, found in ids.items():
        output = outputs.get(found["token"], []) if found else []
        if not (found and found["index"] and int(found["index"]) < len(output)):
            cause = _not_found(store, f"The `item_reference` at `input[{position}]`")
            raise ApiError(404, "item_not_found", cause, param="input")
        items[position] = output[int(found["index"])]
    return items


def _concatenated(arrays: list[Raw]) -> Raw:
    """Joins JSON arrays without decoding them, and with one copy."""
    _check_length(sum(map(len, arrays)))
    pieces: list[bytes | memoryview] = []
    for array in arrays:
        if not _EMPTY_ARRAY.fullmatch(memoryview(array)):
            pieces += (b",", memoryview(array)[1:-1])
    return Raw(b"".join([b"[", *pieces[1:], b"]"]))


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        cause = f"With its stored items, `input` is larger than {MAX_BODY_BYTES >> 20} MB."
        raise ApiError(413, "request_too_large", f"{cause} Start a shorter conversation.")


def _not_found(store: TenantStore, what: str) -> str:
    cause = "It has expired, was deleted, or was never stored"
    if not store.max_value_bytes:
        cause = "This fleet stores no responses"
    return f"{what} was not found. {cause}. Send the whole conversation, with `store: false`."
