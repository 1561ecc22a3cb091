"""Keep a model's reasoning apart from its answer."""

from dataclasses import dataclass
from typing import Literal

from workers.engine.text.stop_strings import possible_start

# Where a reply starts: before a possible reasoning block, inside one, or past it.
ReasoningStage = Literal["before", "inside", "after"]


@dataclass(frozen=True, slots=True)
class ReasoningTags:
    open: str = "<think>"
    close: str = "</think>"

    @classmethod
    def of(cls, template_source: str) -> "ReasoningTags":
        return cls("[THINK]", "[/THINK]") if "[THINK]" in template_source else cls()

    def stage_after(self, begun: str) -> ReasoningStage:
        """`begun` is what the prompt already holds of the reply, its header included."""
        opened, closed = begun.rfind(self.open), begun.rfind(self.close)
        return "before" if opened == closed else "inside" if opened > closed else "after"


class ReasoningParser:
    """Splits off a reasoning block that opens the reply, and drops the white space around it."""

    def __init__(self, tags: ReasoningTags, stage: ReasoningStage) -> None:
        self.stage = stage
        self._tags = tags
        self._withheld = ""
        self._trims = stage == "inside"

    def add(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._withheld = self._withheld + text, ""
        if self.stage == "before":
            start = text.lstrip()
            if start.startswith(self._tags.open):
                text, self.stage, self._trims = start[len(self._tags.open) :], "inside", True
            elif self._tags.open.startswith(start) and not last:
                self._withheld = text
                return "", ""
            else:
                self.stage = "after"
        if self.stage == "after":
            return "", self._trimmed(text)

        block, closed, answer = text.partition(self._tags.close)
        end = len(block) if closed or last else possible_start(block, self._tags.close)
        certain = block[:end].rstrip()
        reasoning = self._trimmed(certain)
        if closed:
            self.stage, self._trims = "after", True
        else:
            self._withheld = block[len(certain) :]
        return reasoning, self._trimmed(answer)

    def _trimmed(self, text: str) -> str:
        if self._trims and (text := text.lstrip()):
            self._trims = False
        return text
