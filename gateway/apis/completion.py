"""Reads an engine's chat reply, whole or in chunks, as a sequence of content blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from gateway.apis.conversation import as_arguments
from gateway.apis.tool_set import DISPATCHER, dispatched
from gateway.errors import ApiError, BadRequest
from gateway.prompt.repairs import is_json_object
from gateway.upstream.errors import refusal, status_of_event

MAX_REPLY_CHARACTERS = 32 << 20
MAX_BLOCKS = 10_000


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class TopLogprob(Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: list[int] | None = None

    def __post_init__(self) -> None:
        """Responses has no null here. OpenAI gives an impossible token this log probability."""
        self.logprob = -9999.0 if self.logprob is None else self.logprob
        self.bytes = self.bytes or list(self.token.encode())


class Logprob(TopLogprob, gc=False):
    top_logprobs: list[TopLogprob] = []


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int = -1  # the block's position in the reply, or -1 until it starts
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # of a text's tokens
    is_truncated: bool = False  # the reply reached `max_tokens` in this block

    @property
    def text(self) -> str:
        """The block's text, or a tool call's arguments."""
        return "".join(self.pieces)


class BlockStart(NamedTuple):
    block: Block


class BlockDelta(NamedTuple):
    block: Block
    piece: str
    logprobs: Sequence[Logprob] = ()


class BlockStop(NamedTuple):
    block: Block


BlockEvent = BlockStart | BlockDelta | BlockStop


class _Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    reasoning_tokens: int | None = None  # SGLang reports reasoning tokens at the top level

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None

    @property
    def num_reasoning_tokens(self) -> int | None:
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


class _Logprobs(Struct):
    content: list[Logprob] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Any = None  # the stop string, from vLLM and TensorRT-LLM
    matched_stop: Any = None  # the stop string, from SGLang


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


class Completion:
    """Opens one block at a time. Tool calls that interleave are buffered until the reply ends."""

    def __init__(self, request_id: str) -> None:
        self.keeps_reasoning = True
        self.keeps_one_call = False  # some engines ignore `parallel_tool_calls`
        self.needs_logprobs = False
        self.has_dispatcher = False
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
        self._logprobs: list[Logprob] = []  # of tokens whose text has not come yet

    def read(self, data: bytes) -> Iterator[BlockEvent]:
        """Reads a chunk or a whole reply. Raises ApiError if the engine reports an error in it."""
        try:
            chunk = _DECODER.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise bad_reply(f"is not a chat completion: {error}") from None
        if chunk.error:
            raise refusal(status_of_event(data), data)
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            if not choice.index:
                if self.needs_logprobs and choice.logprobs:
                    self._logprobs += choice.logprobs.content or ()
                yield from self._read_delta(choice.delta or choice.message or _Delta())
                self._read_finish_reason(choice)
        if len(self.blocks) + len(self._waiting) > MAX_BLOCKS:
            raise bad_reply(f"has more than {MAX_BLOCKS:,} parts")

    def end(self) -> Iterator[BlockEvent]:
        for block in self._waiting:
            block.pieces = block.pieces or ["{}"]  # a call without arguments
            if self._is_dispatched(block):
                block.name, arguments = dispatched(block.text)
                block.pieces = [arguments]
            if self._may_add_call():
                yield from self._start(block)
        if self._late_text.text.strip():
            yield from self._start(self._late_text)
        texts = [block for block in self.blocks if block.kind is Kind.TEXT and block.text.strip()]
        if self.needs_logprobs and texts and not any(block.logprobs for block in texts):
            cause = "This model's engine gives no log probabilities. Remove `top_logprobs`."
            raise BadRequest(cause, "top_logprobs")
        if self._open:
            self._open.is_truncated = self.finish_reason == "length"
        yield from self._close()

    def _read_delta(self, delta: _Delta) -> Iterator[BlockEvent]:
        reasoning = delta.reasoning_content or delta.reasoning
        if self.keeps_reasoning and reasoning:
            yield from self._write(Kind.REASONING, reasoning)
        if text := delta.content or delta.refusal:
            yield from self._write(Kind.TEXT, text)
        for position, call in enumerate(delta.tool_calls or ()):
            yield from self._read_call(position if call.index is None else call.index, call)
        if reasoning or delta.tool_calls:
            self._logprobs = []

    def _read_finish_reason(self, choice: _Choice) -> None:
        self.finish_reason = choice.finish_reason or self.finish_reason
        if self.finish_reason in ("abort", "error"):
            raise bad_reply(f"ended with `{self.finish_reason}`")
        stop = choice.stop_reason or choice.matched_stop
        if isinstance(stop, str):
            self.stop_string = stop

    def _write(self, kind: Kind, piece: str) -> Iterator[BlockEvent]:
        if self._calls:
            # Text after a tool call has begun is buffered, since the call may not be complete.
            if kind is Kind.TEXT:
                yield from self._append(self._late_text, piece)
            return
        if self._open is None or self._open.kind is not kind:
            yield from self._start(Block(kind))
        yield from self._append(self.blocks[-1], piece)

    def _read_call(self, index: int, call: _Call) -> Iterator[BlockEvent]:
        function, block = call.function or _Function(), self._calls.get(index)
        # Some engines give every call index 0.
        if block is None or (function.name and call.id and call.id != block.call_id):
            generated_id = f"call_{self._request_id[-12:]}{len(self.blocks) + len(self._waiting)}"
            block = self._calls[index] = Block(Kind.CALL, call_id=call.id or generated_id)
            self._waiting.append(block)
        if function.name and function.name != block.name and not block.pieces:
            block.name += function.name
        arguments = function.arguments
        piece = as_arguments(arguments) if isinstance(arguments, dict) else arguments
        if piece:  # a call's name is complete once its arguments start
            if not block.pieces and self._may_stream(block):
                yield from self._start(self._waiting.pop(0))
            yield from self._append(block, piece)

    def _may_stream(self, call: Block) -> bool:
        """A call of the dispatcher waits for the reply's end, since its arguments hold its name."""
        is_next = self._waiting[:1] == [call] and not self._is_dispatched(call)
        return is_next and self._may_add_call() and self._open_block_is_complete()

    def _is_dispatched(self, call: Block) -> bool:
        return self.has_dispatcher and call.name == DISPATCHER

    def _may_add_call(self) -> bool:
        return not (self.keeps_one_call and self._open and self._open.kind is Kind.CALL)

    def _open_block_is_complete(self) -> bool:
        block = self._open
        return not block or block.kind is not Kind.CALL or is_json_object(block.text)

    def _start(self, block: Block) -> Iterator[BlockEvent]:
        yield from self._close()
        self._open, block.index = block, len(self.blocks)
        self.blocks.append(block)
        yield BlockStart(block)
        if block.pieces:
            yield BlockDelta(block, block.text, block.logprobs)

    def _append(self, block: Block, piece: str) -> Iterator[BlockEvent]:
        self._characters += len(piece)
        if self._characters > MAX_REPLY_CHARACTERS:
            raise bad_reply(f"is longer than {MAX_REPLY_CHARACTERS >> 20} MB")
        logprobs = []
        if block.kind is Kind.TEXT and self._logprobs:
            logprobs, self._logprobs = _logprobs_of(piece, self._logprobs), []
            block.logprobs += logprobs
        if block is self._open:
            block.pieces.append(piece)
            yield BlockDelta(block, piece, logprobs)
        elif block.index < 0:
            block.pieces.append(piece)

    def _close(self) -> Iterator[BlockEvent]:
        if self._open:
            yield BlockStop(self._open)
        self._open = None


def _logprobs_of(text: str, logprobs: list[Logprob]) -> list[Logprob]:
    """Those of this text's tokens. Engines also list the tokens of reasoning, calls and tags."""
    tokens = [bytes(each & 0xFF for each in logprob.bytes or ()) for logprob in logprobs]
    wanted = text.encode()
    start = b"".join(tokens).rfind(wanted)
    if start < 0:
        return logprobs
    offsets = pairwise(accumulate(map(len, tokens), initial=0))
    return [
        logprob
        for logprob, (first, last) in zip(logprobs, offsets, strict=True)
        if last > start and first < start + len(wanted)
    ]


def bad_reply(fault: str) -> ApiError:
    return ApiError(502, "bad_engine_reply", f"The engine's reply {fault}.")
