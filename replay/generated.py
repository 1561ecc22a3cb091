"""Built-in workloads: the shapes of real traffic, filled with common words."""

import random
from collections.abc import Callable, Iterator

from replay.workload import Conversation, Message

# Each is one token for most tokenizers.
_WORDS = """time year people way day man thing world life hand part child eye place work week case
point number group problem fact home water room mother area money story month book word business
side kind head house service friend father power hour game line end member law car city name team
""".split()  # noqa: SIM905


class Writer:
    def __init__(self, seed: int | str) -> None:
        self._random = random.Random(seed)

    def text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=words))

    def message(self, role: str, words: int) -> Message:
        return {"role": role, "content": self.text(words)}

    def dialogue(self, system: Message, turns: int, asked: int, answered: int) -> Conversation:
        messages = [system]
        for _ in range(turns):
            messages += [self.message("user", asked), self.message("assistant", answered)]
        return Conversation(messages)


def _agent(writer: Writer) -> Iterator[Conversation]:
    """Four tasks of eight steps behind one long system prompt."""
    policy = writer.message("system", 1200)
    for _ in range(4):
        yield writer.dialogue(policy, turns=8, asked=60, answered=20)


def _chat(writer: Writer) -> Iterator[Conversation]:
    """Eight short chats."""
    system = writer.message("system", 30)
    for _ in range(8):
        yield writer.dialogue(system, turns=4, asked=25, answered=60)


def _rag(writer: Writer, documents: int = 3, questions: int = 8) -> Iterator[Conversation]:
    """Questions about a few documents, each inside the user's message."""
    system = writer.message("system", 20)
    for _ in range(documents):
        document = writer.text(1200)
        for _ in range(questions):
            question = {"role": "user", "content": f"{document}\n\nQuestion: {writer.text(12)}?"}
            yield Conversation([system, question])


def _unique(writer: Writer) -> Iterator[Conversation]:
    """The control: no document comes twice."""
    return _rag(writer, documents=12, questions=1)


GENERATORS: dict[str, Callable[[Writer], Iterator[Conversation]]] = {
    "agent": _agent,
    "chat": _chat,
    "rag": _rag,
    "unique": _unique,
}


def generate(name: str, seed: int) -> list[Conversation]:
    return list(GENERATORS[name](Writer(f"{name}/{seed}")))
