"""Reads a Mooncake-format trace, however it was saved."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import IO, Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from gateway.simulator.json_lines import LinesError, numbered_lines

MAX_REQUESTS = 2_000_000
MAX_BLOCKS = 50_000_000

_EXAMPLE = '{"timestamp": 0, "input_length": 700, "output_length": 20, "hash_ids": [0, 1]}'
_Tokens = Annotated[int, Meta(ge=0, le=2**31)]
_NO_BLOCKS = np.empty(0, np.int64)


class TraceError(ValueError):
    """What is wrong with a trace, and on which line."""


class Request(NamedTuple):
    at: float  # seconds
    prompt_tokens: int
    reply_tokens: int
    blocks: NDArray[np.int64]  # an id for each block of the prompt; the last may be partial
    session: str | None = None
    engine: int | None = None  # which one really served it
    seconds: float | None = None  # how long an engine really took over it
    reply_blocks: NDArray[np.int64] = _NO_BLOCKS  # follow `blocks` in a cache that keeps replies
    precached_tokens: int = 0  # were in the cache before the trace began
    protected_tokens: int = 0  # its static prefix, if its key has that protected

    @property
    def kept_blocks(self) -> NDArray[np.int64]:
        return np.concatenate([self.blocks, self.reply_blocks])


@dataclass(frozen=True)
class Trace:
    requests: Sequence[Request]  # in order of arrival
    block_tokens: int = 512

    def whole_blocks(self, request: Request) -> NDArray[np.int64]:
        """The ids of the full blocks. A partial block gets a new id when a later turn fills it."""
        return request.blocks[: request.prompt_tokens // self.block_tokens]


class _Line(Struct, gc=False):
    hash_ids: list[int | str]
    timestamp: Annotated[float, Meta(ge=-1e20, le=1e20)] | None = None  # milliseconds
    input_length: _Tokens | None = None
    output_length: _Tokens | None = None
    session: Any = None
    engine: Any = None
    duration_ms: Annotated[float, Meta(ge=0, le=1e20)] | None = None
    output_ids: list[int | str] | None = None
    precached_length: _Tokens | None = None
    protected_length: _Tokens | None = None


_DECODER = msgspec.json.Decoder(_Line, strict=False)


def read_trace(
    file: IO[bytes],
    block_tokens: int = 512,
    max_requests: int = MAX_REQUESTS,
    max_blocks: int = MAX_BLOCKS,
) -> Trace:
    """Raises TraceError. The file may be gzip, and need not be seekable."""
    requests: list[Request] = []
    at, timed, blocks = -math.inf, False, 0
    for number, text in _lines(file):
        try:
            line = _DECODER.decode(text)
            if line.timestamp is not None:
                at, timed = line.timestamp / 1000, True
            requests.append(_request(line, at, block_tokens))
        except (msgspec.DecodeError, RecursionError) as error:
            raise TraceError(f"line {number}: {error}. Each line is like {_EXAMPLE}") from None
        except TraceError as error:
            raise TraceError(f"line {number}: {error}") from None
        blocks += len(line.hash_ids) + len(line.output_ids or ())
        if len(requests) > max_requests or blocks > max_blocks:
            raise TraceError(
                f"line {number}: a trace may have at most {max_requests:,} requests and "
                f"{max_blocks:,} block ids. Replay a part of it."
            )
    if not requests:
        raise TraceError(f"there are no requests. Each line is like {_EXAMPLE}")
    return Trace(_in_order(requests) if timed else _one_a_second(requests), block_tokens)


def _request(line: _Line, at: float, block_tokens: int) -> Request:
    count = len(line.hash_ids)
    tokens = count * block_tokens if line.input_length is None else line.input_length
    # Writers differ on whether a partial last block has an id, so one more or less is no error.
    if count and abs(count - math.ceil(tokens / block_tokens)) > 1:
        likely = 2 ** round(math.log2(max(1, tokens / count)))
        raise TraceError(
            f"{tokens:,} tokens do not make {count:,} blocks of {block_tokens}. Correct the line, "
            f"or set the block size that the trace was written with: perhaps {likely} tokens."
        )
    return Request(
        at,
        tokens,
        line.output_length or 0,
        _blocks(line.hash_ids),
        session=None if line.session is None else str(line.session),
        engine=None if line.engine is None else _as_int64(str(line.engine)),
        seconds=None if line.duration_ms is None else line.duration_ms / 1000,
        reply_blocks=_blocks(line.output_ids) if line.output_ids else _NO_BLOCKS,
        precached_tokens=min(line.precached_length or 0, tokens),
        protected_tokens=line.protected_length or 0,
    )


def _blocks(ids: list[int | str]) -> NDArray[np.int64]:
    return np.array([_as_int64(block) for block in ids], np.int64)


def _as_int64(block: int | str) -> int:
    if isinstance(block, int) and -(2**63) <= block < 2**63:
        return block
    return int.from_bytes(blake2b(str(block).encode(), digest_size=8).digest(), signed=True)


def _in_order(requests: list[Request]) -> list[Request]:
    """Sorted by time, ties as in the file, and counted from the first timestamp."""
    start = min(request.at for request in requests if request.at > -math.inf)
    requests.sort(key=lambda request: request.at)
    return [request._replace(at=max(0.0, request.at - start)) for request in requests]


def _one_a_second(requests: list[Request]) -> list[Request]:
    return [request._replace(at=float(second)) for second, request in enumerate(requests)]


def _lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    try:
        yield from numbered_lines(file)
    except LinesError as error:
        raise TraceError(str(error)) from None
