"""A prompt as a chain of segments: tool schemas, then each message, long ones in chunks.

The chain's hash at a message's end is the turn hash. Each byte is hashed once: a chunk's id is
the digest, so far, of its message's running SHA-256.

Each turn repeats the history, so the segments of earlier messages are cached, in blocks of
messages. A block is known by a digest of its raw JSON and of all before it: no text is kept.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from bus.engine import TOOLS
from gateway.dialects.dialect import CHAT, COMPLETIONS
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read
from gateway.prompt.media import references_in, references_in_pooling
from gateway.prompt.messages import (
    STATIC_ROLES,
    Message,
    decode_messages,
    json_array,
    raw_messages,
    split_parts,
    template_arguments_of,
    tools_of,
)
from gateway.prompt.repairs import BILLING, has_invalid_arguments

BYTES_PER_TOKEN = 4
MESSAGE_TOKENS = 4  # what a template puts around a message
ATTACHMENT_TOKENS = 512
# A chunk is 512 characters, an 8th of its message so far, or a 32nd of the prompt before that
# message, whichever is most. So a match ends near where the prompts part, with few segments.
MIN_CHUNK = 512
MESSAGE_FRACTION = 8
PROMPT_FRACTION = 32
# A block ends with the message that brings it to either size.
BLOCK_BYTES = 16 << 10
BLOCK_MESSAGES = 32
MAX_CACHED_BLOCKS = 4096

_TOKEN_IDS = re.compile(rb"\[\s*-?\d")

Place = tuple[int, int | None]  # a message, and an offset into its text; None is the end


class _Block(NamedTuple):
    """The segments that some messages add to a prompt, with its other new values."""

    hashes: list[bytes]
    sizes: list[int]
    places: list[Place]
    static: int
    opening: int
    needs_repair: bool


class Prompt:
    """Three lists with one item for each segment. Token counts are estimates."""

    __slots__ = (
        "_previous",
        "hashes",
        "media_references",
        "needs_repair",
        "opening",
        "places",
        "sizes",
        "static",
        "tokens",
    )

    def __init__(self, tenant: str) -> None:
        self.hashes: list[bytes] = []  # 8 bytes each
        self.sizes: list[int] = []  # tokens
        self.places: list[Place] = []
        self.tokens = 0
        self.static = 0  # segments of tool schemas and leading system messages
        self.opening = 0  # segments up to the end of the first message after those
        self.needs_repair = False  # see `repairs.repaired`
        self.media_references: set[str] = set()  # URLs and paths that an engine would fetch
        self._previous = _root(tenant)

    def turn_hash(self, segments: int) -> str | None:
        """The hash of the message that ends with this many segments, if one does."""
        if segments == 0 or self.places[segments - 1][0] == TOOLS:
            return None
        return self.hashes[segments - 1].hex()

    def add_preamble(self, template_arguments: bytes, tools: bytes) -> None:
        digest = sha256(b"%b\0%b\0%b" % (self._previous.encode(), template_arguments, tools))
        self._previous = digest.hexdigest()[:16]
        if tools:
            self._add(digest.digest(), len(tools) // BYTES_PER_TOKEN + 1, (TOOLS, None))
        self.static = len(self.hashes)

    def add_messages(self, messages: list[Raw], fields: Fields) -> None:
        ends = list(accumulate(map(len, messages), initial=0))
        running, start = sha256(self._previous.encode()), 0
        while start < len(messages):
            stop = min(bisect_left(ends, ends[start] + BLOCK_BYTES), start + BLOCK_MESSAGES)
            array, first = json_array(messages[start:stop]), len(self.hashes)
            cached = []
            if stop <= len(messages):  # a block that is not full will grow with the next turn
                running.update(array)
                cached = _cache_entry(running.digest())
            if cached:
                self._add_block(cached[0])
            else:
                for number, message in enumerate(decode_messages(array, fields), start):
                    self.add_message(number, message)
                if not self.media_references:  # every turn must find them, and no block keeps text
                    added = self.hashes[first:], self.sizes[first:], self.places[first:]
                    cached.append(_Block(*added, self.static, self.opening, self.needs_repair))
            start = stop

    def add_message(self, number: int, message: Message) -> None:
        running = sha256((self._previous + message.role).encode())
        tokens = MESSAGE_TOKENS
        text, attachments = message.content or "", None
        if not isinstance(text, str):
            self.media_references.update(references_in(text))
            text, attachments = split_parts(text)
        reasoning = message.reasoning_content or message.reasoning
        if reasoning or message.name or message.tool_call_id:
            tokens += _hash_json(running, (message.name, message.tool_call_id, reasoning or None))

        least = max(MIN_CHUNK, self.tokens * BYTES_PER_TOKEN // PROMPT_FRACTION)
        start, end = 0, least
        plain_length = attachments[0][0] if attachments else len(text)
        while end < plain_length:
            running.update(chunk := text[start:end].encode())
            self._add(running.digest(), tokens + len(chunk) // BYTES_PER_TOKEN, (number, end))
            start, end, tokens = end, end + max(least, end // MESSAGE_FRACTION), 0
        running.update(chunk := text[start:].encode())
        tokens += len(chunk) // BYTES_PER_TOKEN

        if attachments:
            _hash_json(running, attachments)
            tokens += ATTACHMENT_TOKENS * len(attachments)
        if calls := message.tool_calls or message.function_call:
            tokens += _hash_json(running, calls)
            self.needs_repair |= has_invalid_arguments(calls)
        self.needs_repair |= message.role in STATIC_ROLES and BILLING in text
        self._add(running.digest(), tokens or 1, (number, None))
        self._previous = self.hashes[-1].hex()
        if not self.opening and message.role in STATIC_ROLES:
            self.static = len(self.hashes)
        elif not self.opening:
            self.opening = len(self.hashes)

    def _add_block(self, block: _Block) -> None:
        self.hashes += block.hashes
        self.sizes += block.sizes
        self.places += block.places
        self.tokens += sum(block.sizes)
        self.static, self.opening = block.static, block.opening
        self.needs_repair = block.needs_repair
        self._previous = self.hashes[-1].hex()

    def _add(self, digest: bytes, tokens: int, place: Place) -> None:
        self.hashes.append(digest[:8])
        self.sizes.append(tokens)
        self.places.append(place)
        self.tokens += tokens


def segment(tenant: str, route: str, fields: Fields) -> Prompt:
    """The prompt of a request to this route. One that generates nothing has no segments."""
    prompt = Prompt(tenant)
    if route not in (CHAT, COMPLETIONS):
        prompt.tokens = sum(map(len, fields.values())) // BYTES_PER_TOKEN + 1
        prompt.media_references.update(references_in_pooling(fields))
        return prompt
    template_arguments, tools = template_arguments_of(fields), tools_of(fields)
    if template_arguments or tools:
        prompt.add_preamble(template_arguments, tools)
    if route == CHAT:
        prompt.add_messages(raw_messages(fields), fields)
    else:
        prompt.add_message(0, Message("prompt", completion_text(fields)))
    prompt.opening = prompt.opening or prompt.static
    return prompt


def completion_text(fields: Fields) -> str:
    given = bytes(fields.get("prompt", b""))
    if _TOKEN_IDS.match(given):
        return "".join(_id_characters(given))
    if given.startswith(b"[") and b'"' not in given:  # several lists of token ids
        return given.translate(None, b" \t\r\n").decode()
    prompt: object = read(fields, "prompt", str | list[Any])
    if prompt is None:
        raise BadRequest("`prompt` is required: a text, or a list of texts or tokens.", "prompt")
    match prompt:
        case str(text) | [str(text)]:
            return text
    return msgspec.json.encode(prompt).decode()


def _id_characters(array: bytes) -> Iterator[str]:
    """A four-byte character for each token id, so that offsets and sizes count tokens."""
    start = 1
    while start < len(array):
        end = array.find(b",", start + BLOCK_BYTES)
        end = len(array) - 1 if end < 0 else end
        try:
            ids = msgspec.json.decode(b"[%b]" % array[start:end], type=list[int])
        except msgspec.DecodeError:
            raise BadRequest(
                "`prompt` must hold only token ids, or only texts.", "prompt"
            ) from None
        yield "".join([chr(0x10000 + token % 0x100000) for token in ids])
        start = end + 1


def _hash_json(running: Any, value: object) -> int:
    """Hashes something other than text, and returns its estimated tokens."""
    encoded = msgspec.json.encode(value, order="sorted")
    running.update(b"\xff%b\xff" % encoded)  # no text holds this byte
    return len(encoded) // BYTES_PER_TOKEN


@lru_cache(maxsize=MAX_CACHED_BLOCKS)
def _cache_entry(digest: bytes) -> list[_Block]:
    """Empty until the block with this digest is appended to it."""
    return []


@lru_cache(maxsize=4096)
def _root(tenant: str) -> str:
    return sha256(tenant.encode()).hexdigest()
