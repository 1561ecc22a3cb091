"""How a choice looks in a chat completion and in a text completion, whole or in a chunk."""

from collections.abc import Callable, Sequence
from typing import Any

from workers.engine.api.choice import Delta
from workers.engine.sampling.sampler import Pick
from workers.engine.tools.form import CallPiece

Json = dict[str, Any]
Spell = Callable[[int], bytes]

_IMPOSSIBLE = -9999.0  # as OpenAI writes a probability of 0


class ChatShape:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, spell: Spell) -> None:
        self._spell = spell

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

    def logprobs(self, index: int, picks: Sequence[Pick]) -> Json:
        content = [
            self._entry(pick.token, pick.logprob or 0.0)
            | {"top_logprobs": [self._entry(*each) for each in pick.top]}
            for pick in picks
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._spell(token)
        return {
            "token": _text(spelling),
            "logprob": max(logprob, _IMPOSSIBLE),
            "bytes": [*spelling],
        }


class TextShape:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, spell: Spell, echo: str) -> None:
        self._spell = spell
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

    def logprobs(self, index: int, picks: Sequence[Pick]) -> Json:
        spellings, offsets = [self._spell(pick.token) for pick in picks], []
        for spelling in spellings:
            offsets.append(offset := self._offsets.get(index, 0))
            self._offsets[index] = offset + sum(byte & 0xC0 != 0x80 for byte in spelling)
        return {
            "tokens": [*map(_text, spellings)],
            "token_logprobs": [pick.logprob for pick in picks],
            "top_logprobs": [self._alternatives(pick) for pick in picks],
            "text_offset": offsets,
        }

    def _alternatives(self, pick: Pick) -> dict[str, float]:
        """This API lists the picked token even if it is not among the likeliest."""
        listed = (*pick.top, (pick.token, pick.logprob or 0.0))
        return {_text(self._spell(token)): max(logprob, _IMPOSSIBLE) for token, logprob in listed}


def _text(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")


def _reasoning(text: str) -> Json:
    """Clients know it by one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _calls(pieces: Sequence[CallPiece]) -> dict[int, Json]:
    calls: dict[int, Json] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
    return calls
