"""Reads an engine's chat reply, whole or in chunks, as blocks that follow one another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gateway.apis.conversation import as_arguments
from gateway.errors import ApiError
from gateway.upstream.errors import refusal, status_of_event

MAX_REPLY_CHARACTERS = 32 << 20
MAX_BLOCKS = 10_000


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(eq=False)
class Block:
    kind: Kind
    number: int = -1  # its place in the reply, once it has opened
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # the reply reached its token limit here

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class Opened(NamedTuple):
    block: Block


class Grew(NamedTuple):
    block: Block
    piece: str


class Closed(NamedTuple):
    block: Block


Step = Opened | Grew | Closed


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # where SGLang puts them

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None

    @property
    def thought_tokens(self) -> int | None:
        details = self.completion_tokens_details
        return details.reasoning_tokens if details else self.reasoning_tokens


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string, from vLLM and TensorRT-LLM
    matched_stop: Any = None  # the same, from SGLang


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


class Completion:
    """One block is open at a time. Chat lets calls interleave, so some may wait for the end."""

    def __init__(self, request_id: str) -> None:
        self.keeps_thoughts = True
        self.blocks: list[Block] = []
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._request_id = request_id
        self._open: Block | None = None
        self._calls: dict[int, Block] = {}  # by the engine's index
        self._waiting: list[Block] = []
        self._late_text = Block(Kind.TEXT)
        self._characters = 0

    def read(self, data: bytes) -> Iterator[Step]:
        """Takes a chunk or a whole reply. Raises ApiError if it tells of a failure."""
        try:
            chunk = _DECODER.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise bad_reply(f"is not a chat completion: {error}") from None
        if chunk.error:
            raise refusal(status_of_event(data), data, b"", 0, None)
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if not choice.index:
                yield from self._read_delta(choice.delta or choice.message or _Delta())
                self._read_ending(choice)
        if len(self.blocks) + len(self._waiting) > MAX_BLOCKS:
            raise bad_reply(f"has more than {MAX_BLOCKS:,} parts")

    def end(self) -> Iterator[Step]:
        late = [self._late_text] if self._late_text.text.strip() else []
        for block in [*self._waiting, *late]:
            block.pieces = block.pieces or ["{}"]  # a call without arguments
            yield from self._begin(block)
        if self._open:
            self._open.is_cut = self.finish_reason == "length"
        yield from self._close()

    def _read_delta(self, delta: _Delta) -> Iterator[Step]:
        if self.keeps_thoughts and (thought := delta.reasoning_content or delta.reasoning):
            yield from self._write(Kind.THOUGHT, thought)
        if text := delta.content or delta.refusal:
            yield from self._write(Kind.TEXT, text)
        for position, call in enumerate(delta.tool_calls or ()):
            yield from self._read_call(position if call.index is None else call.index, call)

    def _read_ending(self, choice: _Choice) -> None:
        self.finish_reason = choice.finish_reason or self.finish_reason
        if self.finish_reason in ("abort", "error"):
            raise bad_reply(f"ended with `{self.finish_reason}`")
        if isinstance(stop := choice.stop_reason or choice.matched_stop, str):
            self.stop_string = stop

    def _write(self, kind: Kind, piece: str) -> Iterator[Step]:
        if self._calls:
            # A call may be under way, and what parsers leave between calls is mostly white space.
            if kind is Kind.TEXT:
                yield from self._grow(self._late_text, piece)
            return
        if self._open is None or self._open.kind is not kind:
            yield from self._begin(Block(kind))
        yield from self._grow(self.blocks[-1], piece)

    def _read_call(self, index: int, call: _Call) -> Iterator[Step]:
        function, block = call.function or _Function(), self._calls.get(index)
        # Some engines give every call index 0.
        if block is None or (function.name and call.id and call.id != block.call_id):
            made_up = f"call_{self._request_id[-12:]}{len(self.blocks) + len(self._waiting)}"
            block = self._calls[index] = Block(Kind.CALL, call_id=call.id or made_up)
            self._waiting.append(block)
        if function.name and function.name != block.name and not block.pieces:
            block.name += function.name
        arguments = function.arguments
        if piece := as_arguments(arguments) if isinstance(arguments, dict) else arguments:
            # The name is whole once the arguments start.
            if not block.pieces and self._waiting[:1] == [block] and self._may_close():
                yield from self._begin(self._waiting.pop(0))
            yield from self._grow(block, piece)

    def _may_close(self) -> bool:
        block = self._open
        return not block or block.kind is not Kind.CALL or parse_arguments(block.text) is not None

    def _begin(self, block: Block) -> Iterator[Step]:
        yield from self._close()
        self._open, block.number = block, len(self.blocks)
        self.blocks.append(block)
        yield Opened(block)
        if block.pieces:
            yield Grew(block, block.text)

    def _grow(self, block: Block, piece: str) -> Iterator[Step]:
        self._characters += len(piece)
        if self._characters > MAX_REPLY_CHARACTERS:
            raise bad_reply(f"is longer than {MAX_REPLY_CHARACTERS >> 20} MB")
        if block is self._open:
            block.pieces.append(piece)
            yield Grew(block, piece)
        elif block.number < 0:
            block.pieces.append(piece)

    def _close(self) -> Iterator[Step]:
        if block := self._open:
            self._open = None
            yield Closed(block)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None unless the text is a whole JSON object."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def bad_reply(fault: str) -> ApiError:
    return ApiError(502, "bad_engine_reply", f"The engine's reply {fault}.")
