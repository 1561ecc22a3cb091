"""How one family of models writes a tool call: enough to parse, constrain and replay it."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.engine.text.template import Message

# Turns text that a model may know as one token, such as `<tool_call>`, into a grammar's term.
Marker = Callable[[str], str]

# A call that is one JSON object, up to its arguments. Models mix up the two names for those.
OBJECT_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


class ToolCallFormat(ABC):
    """One model family's tool call syntax. The defaults suit calls that are JSON objects."""

    signature: str  # what a template writes for a call of `probe(x=1)`, less white space
    start_tag: str  # stands before the first call
    other_start_tags: tuple[str, ...] = ()  # that models also write in its place
    start_tag_optional = False  # if true, a reply may begin with a call and no start tag
    separators: tuple[str, ...]  # the other text around and between calls, white space aside
    head = OBJECT_HEAD
    is_object = True  # False: nothing of a call follows its arguments
    has_xml_arguments = False  # False: they are a JSON object

    @property
    def start_tags(self) -> tuple[str, ...]:
        return self.start_tag, *self.other_start_tags

    @abstractmethod
    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        """One call in Lark, given the name of the rule for its arguments."""

    @abstractmethod
    def calls_rule(self, parallel: bool, marker: Marker) -> str:
        """All that follows the start tag, in Lark, in terms of the rule `call`."""

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def replay(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A history as this family's templates accept it. Texts keep their order."""
        return messages


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """The start of a call, if it has a name, or else more of the last call's arguments."""

    index: int
    arguments: str
    name: str = ""
    id: str = ""


def object_rule(name: str, key: str, arguments: str) -> str:
    """A call that is a JSON object, in Lark, spaced as templates write it back."""
    # The lexer never backtracks: one long literal would shut out other JSON that begins alike.
    head = ("{", '"name"', ":", " ", f'"{name}"', ",", " ", f'"{key}"', ":", " ")
    return f'{" ".join(map(json.dumps, head))} {arguments} "}}"'


def list_rule(parallel: bool) -> str:
    """Calls as a JSON list, in Lark."""
    return '" "? "[" call (", " call)* "]"' if parallel else '" "? "[" call "]"'
