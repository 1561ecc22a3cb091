"""Each episode brings one cause about, and labels every request that it sends with its true cause.

A label follows from what the episode did and from which endpoint answered, never from a diagnosis.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from benchmarks.miss_causes.fleet import ACE, ACE_KV_TOKENS, LLAMA, LLAMA_PAIR, Fleet, Reply
from benchmarks.miss_causes.prompts import (
    DATES_IN_WORDS,
    TIMES,
    Message,
    Prompts,
    assistant,
    system,
    user,
)

NO_MISS = ""
_CONVERSATIONS = {ACE: 4, LLAMA: 3, LLAMA_PAIR: 1}  # that a destination is sure to hold at once


class Label(NamedTuple):
    request_id: str
    episode: str
    destination: str
    cause: str


class Conversation(NamedTuple):
    messages: list[Message]
    reply: Reply


class Episode:
    def __init__(self, name: str, destination: str, fleet: Fleet, prompts: Prompts) -> None:
        self.name, self.destination, self.fleet, self.prompts = name, destination, fleet, prompts
        self.labels: list[Label] = []

    def label(self, reply: Reply, cause: str) -> None:
        self.labels.append(Label(reply.request_id, self.name, self.destination, cause))

    def send(
        self, messages: list[Message], cause: str, alias: str = "", key: str = ""
    ) -> Conversation:
        reply = self.fleet.chat(alias or self.destination, messages, key)
        self.label(reply, cause)
        return Conversation(messages, reply)

    def begin(self, messages: list[Message] | None = None) -> Conversation:
        return self.send(messages or self.prompts.opening(), "first_seen")

    def begin_several(self) -> list[Conversation]:
        return [self.begin() for _ in range(_CONVERSATIONS[self.destination])]

    def next_turn(self, before: Conversation) -> list[Message]:
        return [*before.messages, assistant(before.reply.text), user(self.prompts.sentence())]

    def go_on(self, before: Conversation, cause: str, alias: str = "") -> Conversation:
        return self.send(self.next_turn(before), cause, alias)

    def go_on_anywhere(self, before: Conversation, messages: list[Message], cause: str) -> None:
        """Routing is free here, and llama.cpp's servers cannot pull a prefix from each other."""
        reply = self.fleet.chat(self.destination, messages)
        moved = reply.endpoint != before.reply.endpoint and self.destination != ACE
        self.label(reply, "rerouted" if moved else cause)


def turns(run: Episode) -> None:
    conversation = run.begin()
    for _ in range(2):
        conversation = run.go_on(conversation, NO_MISS)


def new_question(run: Episode) -> None:
    rules = system(run.prompts.text())
    first = run.begin([rules, user(run.prompts.sentence())])
    run.go_on_anywhere(first, [rules, user(run.prompts.sentence())], NO_MISS)


def second_alias(run: Episode) -> None:
    run.go_on(run.begin(), NO_MISS, f"{run.destination}-too")


def stop(run: Episode) -> None:
    messages = run.next_turn(run.begin())
    reply = run.fleet.chat_and_stop(run.destination, messages)
    run.label(reply, "cut_short")
    run.go_on(Conversation(messages, reply), NO_MISS)


def comparison_copy(run: Episode) -> None:
    messages = run.prompts.opening()
    copied_on = run.fleet.compare(run.destination, messages)
    reply = run.fleet.chat(run.destination, messages)
    kept = run.destination != ACE and reply.endpoint == copied_on  # llama.cpp keeps every prompt
    run.label(reply, NO_MISS if kept else "first_seen")


def skills_off(run: Episode) -> None:
    messages = run.prompts.opening()
    for cause in ("first_seen", "skill_off"):
        run.send(messages, cause, key=run.fleet.key_without_skills)


def _stamped(run: Episode, forms: Sequence[Callable[[datetime], str]], rest: str) -> None:
    prompts = run.prompts
    form, lead, gap = prompts.choice(forms), prompts.sentence(2, 3), prompts.choice(" \n")
    question, in_system = prompts.sentence(3, 6), prompts.random() < 0.7
    for moment, cause in zip(prompts.two_moments(), ("first_seen", "time_or_id"), strict=True):
        text = f"{lead} It is {form(moment)}.{gap}{rest}"
        run.send([system(text), user(question)] if in_system else [user(text)], cause)


def time_first(run: Episode) -> None:
    _stamped(run, TIMES, run.prompts.text())


def date_in_words(run: Episode) -> None:
    _stamped(run, DATES_IN_WORDS, run.prompts.text())


def short_prompt(run: Episode) -> None:
    _stamped(run, TIMES + DATES_IN_WORDS, run.prompts.sentence(4, 8))


def time_last(run: Episode) -> None:
    rules, form = run.prompts.text(), run.prompts.choice(TIMES)
    first, second = (
        [system(rules), user(f"{run.prompts.sentence()} It is {form(moment)}.")]
        for moment in run.prompts.two_moments()
    )
    run.go_on_anywhere(run.begin(first), second, NO_MISS)


def edit(run: Episode) -> None:
    rest, question = run.prompts.text(), user(run.prompts.sentence())
    for cause in ("first_seen", "edited"):
        run.send([system(f"{run.prompts.sentence()}\n{rest}"), question], cause)


def trim(run: Episode) -> None:
    rules = system(run.prompts.text(3, 5))
    history = [say(run.prompts.text(2, 3)) for _ in range(3) for say in (user, assistant)]
    history.append(user(run.prompts.sentence()))
    first = run.begin([rules, *history])
    run.go_on_anywhere(first, [rules, *run.next_turn(first)[3:]], "history_trimmed")


def flush(run: Episode) -> None:
    conversations = run.begin_several()
    run.fleet.flush()
    for each in conversations:
        run.go_on(each, "flushed", run.prompts.choice([ACE, f"{ACE}-too"]))


def eviction(run: Episode) -> None:
    others = sorted(run.fleet.urls(run.destination))[1:]
    with run.fleet.drained(others):
        conversations = run.begin_several()
        # Each of these prompts has over 200 tokens.
        for _ in range(ACE_KV_TOKENS // 200 if run.destination == ACE else 1):
            run.begin([user(run.prompts.text(22, 26))])
        for each in conversations:
            run.go_on(each, "evicted")


def drain(run: Episode) -> None:
    conversation = run.begin()
    with run.fleet.drained([conversation.reply.endpoint]):
        run.go_on(conversation, NO_MISS if run.destination == ACE else "rerouted")  # ACE pulls


def fallback(run: Episode) -> None:
    conversations = run.begin_several()
    with run.fleet.drained(run.fleet.urls(ACE)):
        for each in conversations:
            run.go_on(each, "rerouted")


def crash(run: Episode) -> None:
    conversations = run.begin_several()
    run.fleet.crash(run.destination)
    for each in conversations:
        run.go_on(each, "engine_restarted")


def restart_of_up(run: Episode) -> None:
    conversations = run.begin_several()
    run.fleet.restart_up()
    for each in conversations:
        cause = "engine_restarted" if run.destination == ACE else NO_MISS
        run.go_on_anywhere(each, run.next_turn(each), cause)


_ANYWHERE = (turns, new_question, second_alias, stop, comparison_copy, skills_off, time_last, trim)
_CHANGES = (time_first, date_in_words, short_prompt, edit)

# Each episode, its destination, and how often it runs.
PLAN: list[tuple[Callable[[Episode], None], str, int]] = [
    *((each, name, 4) for each in _ANYWHERE for name in _CONVERSATIONS),
    *((each, name, 7) for each in _CHANGES for name in _CONVERSATIONS),
    (flush, ACE, 5),
    (eviction, ACE, 2),
    (eviction, LLAMA_PAIR, 6),
    (drain, ACE, 3),
    (drain, LLAMA_PAIR, 6),
    (fallback, ACE, 3),
    *((crash, name, 2) for name in _CONVERSATIONS),
    *((restart_of_up, name, 1) for name in _CONVERSATIONS),
]
