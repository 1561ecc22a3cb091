"""Seeded texts that share nothing by chance, and times and ids as programs print them."""

import uuid
from collections.abc import Callable
from datetime import datetime, timedelta
from random import Random

Message = dict[str, str]

_WORDS = """
    river market engine garden letter window doctor island pencil ticket castle forest bridge
    silver coffee winter record animal planet circle button travel simple bright narrow gentle
    heavy quiet early rough carry build choose follow gather measure repair explain borrow deliver
    under beside through without against around every another several wooden golden hidden
""".split()  # noqa: SIM905 - a list would take a line for each word
_GERMAN_MONTHS = (
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"
)

TIMES: tuple[Callable[[datetime], str], ...] = (
    lambda at: f"{at:%H:%M}",
    lambda at: f"{at:%H:%M:%S}",
    lambda at: f"{at:%I:%M %p}",
    lambda at: f"{at:%Y-%m-%dT%H:%M:%S}Z",
    lambda at: f"{at:%d.%m.%Y %H:%M}",
    lambda at: f"{at.month}/{at.day}/{at.year}",
    lambda at: str(int(at.timestamp())),
    lambda at: str(uuid.uuid5(uuid.NAMESPACE_OID, str(at))),
)
DATES_IN_WORDS: tuple[Callable[[datetime], str], ...] = (
    lambda at: f"{at:%A, %B} {at.day}, {at.year}",
    lambda at: f"{at.day} {at:%B %Y}",
    lambda at: f"{at:%b}. {at.day}, {at.year}",
    lambda at: f"{at:%B} {at.day}",
    lambda at: f"{at:%A}",
    lambda at: f"{at:%a, %d %b %Y}",
    lambda at: f"{at.day}. {_GERMAN_MONTHS.split()[at.month - 1]} {at.year}",
)


class Prompts(Random):
    def sentence(self, least: int = 6, most: int = 14) -> str:
        return " ".join(self.choices(_WORDS, k=self.randint(least, most))).capitalize() + "."

    def text(self, least: int = 8, most: int = 16) -> str:
        """This many sentences, on one line or on a line each."""
        return self.choice(" \n").join(self.sentence() for _ in range(self.randint(least, most)))

    def opening(self) -> list[Message]:
        """A system prompt and a question, or one long question."""
        if self.random() < 0.3:
            return [user(self.text())]
        return [system(self.text()), user(self.sentence())]

    def two_moments(self) -> tuple[datetime, datetime]:
        """They differ in the minute, the day and the weekday."""
        first = datetime(2026, 1, 1) + timedelta(seconds=self.randrange(365 * 86_400))
        return first, first + timedelta(days=self.randint(1, 5), minutes=self.randint(1, 600))


def system(text: str) -> Message:
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}
