"""A workload: conversations in OpenAI's chat form, and the requests that they stand for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

MAX_REQUESTS = 1_000_000
MAX_MESSAGES = 20_000  # in one conversation

ROLES = ("system", "developer", "user", "assistant", "tool", "function")

Message = dict[str, Any]

_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'


class WorkloadError(ValueError):
    """What is wrong with a workload, and on which line."""


class Conversation(msgspec.Struct, frozen=True):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] | None = None

    def turns(self) -> list["Turn"]:
        """A request for each reply. A conversation with no reply is one request."""
        roles = [message["role"] for message in self.messages]
        ends = [index for index, role in enumerate(roles) if role == "assistant" and index]
        return [Turn(self, number, end) for number, end in enumerate(ends or [len(roles)], 1)]


@dataclass(frozen=True, slots=True)
class Turn:
    conversation: Conversation
    number: int  # from 1
    message_count: int

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages[: self.message_count]


def parse_conversations(lines: Iterable[tuple[int, str]]) -> list[Conversation]:
    """One conversation from each numbered line of JSON."""
    conversations, requests = [], 0
    for number, line in lines:
        try:
            conversations.append(_parse(line))
        except (msgspec.DecodeError, RecursionError) as error:
            raise WorkloadError(f"line {number}: {error}. Each line is like {_EXAMPLE}") from None
        requests = requests + len(conversations[-1].turns())
        if requests > MAX_REQUESTS:
            raise WorkloadError(
                f"line {number}: a workload may have {MAX_REQUESTS:,} requests. Replay a part."
            )

    if not conversations:
        raise WorkloadError(f"there are no conversations. Each line is like {_EXAMPLE}")
    return conversations


def _parse(line: str) -> Conversation:
    fields = msgspec.json.decode(line, type=dict[str, Any])
    if "hash_ids" in fields:
        raise msgspec.DecodeError("this is a trace with no text, which `ace-fleet simulate` takes")
    conversation = msgspec.convert(fields, Conversation)
    for index, message in enumerate(conversation.messages):
        role = message.get("role")
        if role is None:
            raise msgspec.DecodeError(f"message {index} has no role")
        if role not in ROLES:  # a reply under another name would not count as a request
            raise msgspec.DecodeError(
                f"message {index} has the role {role!r:.40}; use one of: {', '.join(ROLES)}"
            )
    return conversation
