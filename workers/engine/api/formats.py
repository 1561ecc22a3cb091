"""The JSON of a choice in a chat completion and in a text completion, whole or streamed."""

from collections.abc import Callable, Sequence
from typing import Any

from workers.engine.api.choice import Delta
from workers.engine.sampling.sampler import SampledToken
from workers.engine.tools.call_format import ToolCallDelta

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]

_MIN_LOGPROB = -9999.0  # as OpenAI writes a probability of 0


class ChatFormat:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes

    def whole(self, deltas: Sequence[Delta]) -> Json:
        content = "".join(delta.content for delta in deltas)
        message = {"role": "assistant", "content": content}
        message |= _reasoning("".join(delta.reasoning for delta in deltas))
        if calls := _calls([piece for delta in deltas for piece in delta.calls]):
            return {
                "message": message | {"content": content or None, "tool_calls": [*calls.values()]}
            }
        return {"message": message}

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def change(self, delta: Delta, *, first: bool) -> Json | None:
        change: Json = self.opening()["delta"] if first else {}
        change |= _reasoning(delta.reasoning)
        if delta.content:
            change["content"] = delta.content
        if delta.calls:
            change["tool_calls"] = [{"index": i, **call} for i, call in _calls(delta.calls).items()]
        return {"delta": change} if change else None

    def no_change(self) -> Json:
        return {"delta": {}}

    def logprobs(self, index: int, samples: Sequence[SampledToken]) -> Json:
        content = [
            self._entry(sampled.token, sampled.logprob or 0.0)
            | {"top_logprobs": [self._entry(*each) for each in sampled.top]}
            for sampled in samples
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        raw_bytes = self._token_bytes(token)
        return {
            "token": _text(raw_bytes),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": [*raw_bytes],
        }


class CompletionFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, token_bytes: TokenBytes, echo: str) -> None:
        self._token_bytes = token_bytes
        self._echo = echo
        self._offsets: dict[int, int] = {}  # for each choice, the characters so far

    def whole(self, deltas: Sequence[Delta]) -> Json:
        return {"text": self._echo + "".join(delta.content for delta in deltas)}

    def change(self, delta: Delta, *, first: bool) -> Json | None:
        if first:
            return {"text": self._echo + delta.content}
        return {"text": delta.content} if delta.content else None

    def no_change(self) -> Json:
        return {"text": ""}

    def logprobs(self, index: int, samples: Sequence[SampledToken]) -> Json:
        token_bytes, offsets = [self._token_bytes(sampled.token) for sampled in samples], []
        for raw_bytes in token_bytes:
            offset = self._offsets.get(index, 0)
            offsets.append(offset)
            self._offsets[index] = offset + sum(byte & 0xC0 != 0x80 for byte in raw_bytes)
        return {
            "tokens": [*map(_text, token_bytes)],
            "token_logprobs": [sampled.logprob for sampled in samples],
            "top_logprobs": [self._top_logprobs(sampled) for sampled in samples],
            "text_offset": offsets,
        }

    def _top_logprobs(self, sampled: SampledToken) -> dict[str, float]:
        """The completions API lists the sampled token even if it is not among the top ones."""
        listed = (*sampled.top, (sampled.token, sampled.logprob or 0.0))
        return {
            _text(self._token_bytes(token)): max(logprob, _MIN_LOGPROB) for token, logprob in listed
        }


def _text(raw_bytes: bytes) -> str:
    return raw_bytes.decode(errors="backslashreplace")


def _reasoning(text: str) -> Json:
    """Some clients read `reasoning_content` and others `reasoning`, so both are sent."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _calls(pieces: Sequence[ToolCallDelta]) -> dict[int, Json]:
    calls: dict[int, Json] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
    return calls
