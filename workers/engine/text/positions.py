"""Find where each mark falls in a rendered prompt.

Searching for a message's text would be fooled by text that recurs, and by templates that trim,
move or drop it. So the template renders the messages once more with a tag before each text, and
the tags show where the texts went. Where that leaves doubt, a mark is placed early, never late.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix

from bus.engine import TOOLS, Mark
from workers.engine.errors import RequestError
from workers.engine.text.template import Message

_OPEN = f"\ufdd0{secrets.randbelow(10**9)}:"
_CLOSE = "\ufdd1"
_TAG = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")
_NEXT_EXCHANGE = ({"role": "assistant", "content": "!"}, {"role": "user", "content": "?"})


@dataclass(frozen=True, slots=True)
class _Span:
    """Where one message's text stands in the prompt."""

    start: int
    end: int
    origin: int  # where its character 0 would be, had the template trimmed nothing


def mark_positions(
    marks: Sequence[Mark],
    messages: Sequence[Message],
    prompt: str,
    render: Callable[[Sequence[Message]], str],
) -> list[int]:
    """An offset in `prompt` for each mark, ascending, and never past a later message's text."""
    spans, understood = _find_texts(messages, prompt, render)
    starts = [spans[i].start if i in spans else understood for i in range(len(messages))]
    ceilings = [*accumulate(reversed([*starts, understood]), min)][::-1]

    def position(mark: Mark) -> int:
        if not TOOLS <= mark.message < len(messages):
            raise RequestError(f"A mark names message {mark.message}, which does not exist.")
        own, following = spans.get(mark.message), mark.message + 1
        if mark.offset is None and (following in spans or following == len(messages)):
            return ceilings[following]  # takes in tool schemas and calls written after the text
        if own is None:
            return 0
        wanted = own.end if mark.offset is None else own.origin + mark.offset
        return max(0, min(wanted, own.end, ceilings[following]))

    return list(accumulate(map(position, marks), max))


def settled_position(
    messages: Sequence[Message], prompt: str, render: Callable[[Sequence[Message]], str]
) -> int:
    """How much of `prompt` stays as it is once an answer and a new question follow."""
    try:
        later = render([*messages, *_NEXT_EXCHANGE])
    except RequestError:
        return 0
    lengths = range(1, len(prompt) + 1)
    return bisect_left(lengths, True, key=lambda length: not later.startswith(prompt[:length]))


def _find_texts(
    messages: Sequence[Message], prompt: str, render: Callable[[Sequence[Message]], str]
) -> tuple[dict[int, _Span], int]:
    """The places of the texts that were found, and how much of the prompt was understood."""
    try:
        parts = _TAG.split(render([_tagged(i, message) for i, message in enumerate(messages)]))
    except RequestError:
        return {}, 0
    spans: dict[int, _Span] = {}
    cursor = 0
    for before, index in zip(parts[::2], map(int, parts[1::2]), strict=False):
        if not prompt.startswith(before, cursor):  # a tag changed what the template does
            agreed = commonprefix([before, prompt[cursor:]])  # noqa: RUF071 (not paths)
            return spans, cursor + len(agreed)
        cursor += len(before)
        spans.setdefault(index, _span(messages[index]["content"], prompt, cursor))
    return spans, len(prompt) if prompt[cursor:] == parts[-1] else cursor


def _tagged(index: int, message: Message) -> Message:
    """Tags a message's text, after leading space and never if blank, so that trims act alike."""
    text = message["content"]
    body = text.lstrip()
    if not body:
        return message
    return message | {"content": f"{text[: -len(body)]}{_OPEN}{index}{_CLOSE}{body}"}


def _span(text: str, prompt: str, tag_position: int) -> _Span:
    space = text[: len(text) - len(text.lstrip())]
    origin = tag_position - len(space)
    start = origin if prompt.endswith(space, 0, tag_position) else tag_position
    return _Span(start, tag_position + len(text.strip()), origin)
