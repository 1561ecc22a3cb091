"""Put a conversation's roles in an order that a strict chat template accepts.

Agents send two user messages in a row, or a system message late. Gemma's and Mistral's templates
refuse both. A template that takes the messages as they are gets them as they are.
"""

import re
from collections.abc import Container, Sequence

from workers.engine.text.template import ChatTemplate, Message

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")

_SYSTEM = {"role": "system", "content": "4815162342"}
_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "2718281828"}
_EMPTY = "…"  # stands for an empty message where a template refuses one


class Roles:
    """Reorders roles for one template, whose rules it learns by rendering probes."""

    def __init__(self, template: ChatTemplate, tools: Sequence[object] | None = None) -> None:
        def probe(*messages: Message) -> str:
            return template.probe(messages, tools=tools)

        def shows_system(*messages: Message) -> bool:
            return _SYSTEM["content"] in probe(*messages)

        self._known = {*_ROLES, *re.findall(r"""['"](\w+)['"]""", template.source)}
        self._takes_system = shows_system(_SYSTEM, _QUESTION)
        # A template that moves a late system message to the top would change the cached prefix.
        late = probe(_QUESTION, _ANSWER, _SYSTEM, _QUESTION).partition(_ANSWER["content"])[2]
        self._takes_late_system = _SYSTEM["content"] in late
        self._alternates = not probe(_QUESTION, _QUESTION)
        self._takes_empty = bool(probe(*_emptied(_QUESTION, _ANSWER, _QUESTION)))
        # Mistral's older ones write it in the last message, and lose it if that is a tool's.
        self._loses_system = self._takes_system and not shows_system(_SYSTEM, _QUESTION, _ANSWER)

    def fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Every text is kept. A role that the template does not name becomes the user's."""
        messages = [_with_role_in(self._known, message) for message in messages]
        if not self._takes_late_system:
            messages = _with_one_system(messages, self._takes_system)
        if self._alternates:
            messages = _alternating(messages)
        if self._loses_system and messages[0]["role"] in SYSTEM_ROLES:
            messages = _with_system_in_last_question(messages)
        return messages if self._takes_empty else _filled(messages)

    def plainest(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Only texts, none empty, in turns that alternate and begin with the user's."""
        texts = [{"role": message["role"], "content": message["content"]} for message in messages]
        turns = [_with_role_in((*SYSTEM_ROLES, "assistant"), message) for message in texts]
        turns = _alternating(_with_one_system(turns, self._takes_system))
        if turns[-1]["role"] in SYSTEM_ROLES:
            turns += _emptied(_QUESTION)
        return self.fit(_filled(turns))


def _with_role_in(roles: Container[str], message: Message) -> Message:
    return message if message["role"] in roles else message | {"role": "user"}


def _emptied(*messages: Message) -> list[Message]:
    return [message | {"content": ""} for message in messages]


def _filled(messages: Sequence[Message]) -> list[Message]:
    return [
        each if each["content"].strip() or "tool_calls" in each else each | {"content": _EMPTY}
        for each in messages
    ]


def _with_one_system(messages: Sequence[Message], takes_system: bool) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES or (takes_system and not turns):
            turns.append(message)
        elif turns and turns[-1]["role"] in SYSTEM_ROLES:
            turns[-1] = _joined(turns[-1], message)
        else:
            turns.append(message | {"role": "user"})
    return turns


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Calls and their results count as no turn, so an empty reply closes them."""
    turns: list[Message] = []
    for message in messages:
        role, last = message["role"], turns[-1] if turns else _SYSTEM
        if role == last["role"] and role in ("user", "assistant"):
            turns[-1] = _joined(last, message)
            continue
        if role == "assistant" and last["role"] in SYSTEM_ROLES:
            turns.append({"role": "user", "content": ""})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            turns.append({"role": "assistant", "content": ""})
        turns.append(message)
    return turns


def _with_system_in_last_question(messages: Sequence[Message]) -> Sequence[Message]:
    system, *turns = messages
    asked = [at for at, turn in enumerate(turns) if turn["role"] == "user"]
    if not asked or asked[-1] == len(turns) - 1:
        return messages
    turns[asked[-1]] = _joined(system, turns[asked[-1]]) | {"role": "user"}
    return turns


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    joined["content"] = "\n\n".join(filter(None, [first["content"], second["content"]]))
    if "tool_calls" in joined:
        joined["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return joined
