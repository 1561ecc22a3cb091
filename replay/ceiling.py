"""How much of each prompt a cache without limit could reuse, counting earlier prompts only."""

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

from replay.workload import Message, Turn


@dataclass(frozen=True, slots=True)
class Reuse:
    """How much of a prompt is reusable, in characters, so that no tokenizer is needed."""

    reusable: int
    total: int


@dataclass(slots=True)
class _TrieNode:
    """The messages that have followed one history."""

    texts: list[str] = field(default_factory=list)  # sorted
    after: dict[str, "_TrieNode"] = field(default_factory=dict)

    def add(self, text: str) -> int:
        """Adds a text, and returns the length of its longest prefix shared with an earlier one."""
        if text in self.after:
            return len(text)
        at = bisect.bisect(self.texts, text)
        neighbours = self.texts[max(0, at - 1) : at + 1]
        self.texts.insert(at, text)
        self.after[text] = _TrieNode()
        return max((len(commonprefix([text, each])) for each in neighbours), default=0)  # noqa: RUF071


def ceilings(turns: Sequence[Turn]) -> list[Reuse]:
    """The best possible reuse of each turn. `turns` are in the order sent."""
    root, found = _TrieNode(), []
    for turn in turns:
        tools = [json.dumps(turn.conversation.tools)] if turn.conversation.tools else []
        branch, reusable, total = root, 0, 0
        for text in [*tools, *map(_text, turn.messages)]:
            reusable += branch.add(text)
            total += len(text)
            branch = branch.after[text]
        found.append(Reuse(reusable, total))
    return found


def _text(message: Message) -> str:
    parts = message["role"], message.get("content"), message.get("tool_calls")
    return "".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part)
