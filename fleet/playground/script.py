"""The text of sample traffic: short enough for a small model on a CPU, and a pool of 2,048."""

from dataclasses import dataclass
from datetime import datetime
from random import Random

SHOP = """\
You are the support assistant of Tern & Tiller, a shop that sells bicycles and spare parts.
Answer in one or two friendly sentences, and never invent a price.
Orders placed before noon leave the warehouse on the same day, and arrive within three days.
Delivery is free above fifty euros. Below that, it costs five euros.
Any unused part may be returned within thirty days, in its box, for a full refund.
Frames carry a warranty of five years, and every other part one of two years.
Tyres, chains and brake pads wear out with use, and the warranty does not cover wear.
The workshop is open from Tuesday to Saturday, and repairs need an appointment.
A first service is free within six months of buying a bicycle.
If a customer reports a cracked frame or failing brakes, tell them to stop riding at once.
If you do not know the answer, say so, and offer to pass the question to a mechanic."""

REVIEWER = """\
You review changes to a Python service that books ferry tickets.
Give the single most important remark first, in one sentence.
Money is always held as whole cents, and times are always stored in UTC.
A function that talks to the network must have a timeout, and must say what it does on failure.
Queries inside a loop are a defect: ask for one query instead.
Every bug fix needs a test that fails without it.
Names should say what a thing is for, and comments should say why it is done that way.
Never log a passenger's name, address or card number.
A migration must be safe to run while the previous version is still serving.
Prefer deleting code to adding an option, and do not remark on formatting."""

_QUESTIONS = {
    SHOP: (
        "When will order {} arrive?",
        "Can I return the saddle from order {}?",
        "My chain snapped after {} kilometres. Is that covered?",
        "Is delivery free if order {} is split in two?",
        "Can the workshop look at bicycle {} on a Monday?",
    ),
    REVIEWER: (
        "Change {} stores fares as floats. Is that fine?",
        "Change {} loads each passenger inside a loop. Any remark?",
        "Change {} calls the harbour's API without a timeout. May it land?",
        "Change {} fixes a crash but adds no test. What do you say?",
        "Change {} logs the whole booking. Is that safe?",
    ),
}
_CONVERSATIONS = 3  # for each system prompt
_TURNS = 3
_STAMPED = 3


@dataclass(frozen=True)
class SampleTurn:
    question: str
    system: str = ""  # opens a conversation
    after: int | None = None  # or continues from the reply to that turn


def sample_script(seed: int, now: datetime) -> list[SampleTurn]:
    """Interleaved conversations, one branch per subject, and timestamped prompts that miss."""
    random = Random(seed)

    def ask(system: str) -> str:
        return random.choice(_QUESTIONS[system]).format(random.randrange(1000, 10_000))

    subjects = [SHOP, REVIEWER] * _CONVERSATIONS
    turns = [SampleTurn(ask(system), system) for system in subjects]
    for _ in range(_TURNS - 1):
        last_turns = range(len(turns) - len(subjects), len(turns))
        turns += [
            SampleTurn(ask(s), after=last) for s, last in zip(subjects, last_turns, strict=True)
        ]
    turns += [SampleTurn(ask(subjects[first]), after=first) for first in (0, 1)]
    for tick in range(_STAMPED):
        stamp = f"The time is {now:%Y-%m-%d %H:%M:%S}.{tick}."
        turns.append(SampleTurn(ask(SHOP), f"{stamp}\n{SHOP}"))
    return turns
