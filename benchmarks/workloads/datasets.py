"""The sets of conversations, and the variants of the model that they are replayed on."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ace_fleet.commands.workload_file import read_workload
from benchmarks.peers.flags import scratch
from replay.workload import Conversation, Turn


@dataclass(frozen=True)
class Dataset:
    name: str
    file: str
    timed: int  # requests from its start: with no cache, a CPU needs hours for them all

    def read(self, folder: Path) -> list[Conversation]:
        return read_workload(str(folder / f"{self.file}.jsonl.gz"))


AGENT = Dataset("Agent", "agent_tau_airline", timed=15)
STORY = Dataset("Story RAG", "rag_fairytaleqa", timed=10)
CONTROL = Dataset("No reuse", "rag_hotpotqa", timed=12)
DATASETS = (
    AGENT,
    Dataset("SWE", "agent_swe", 7),
    Dataset("Chat", "chat_mtbench101", 30),
    STORY,
    CONTROL,
)


def turns_of(conversations: list[Conversation]) -> list[Turn]:
    return [turn for conversation in conversations for turn in conversation.turns()]


def variant(stack: ExitStack, model: Path, **changes: int) -> Path:
    """The same files, but for these settings of config.json."""
    folder = scratch(stack)
    for file in model.iterdir():
        if file.name == "config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes))
        else:
            (folder / file.name).symlink_to(file)
    return folder
