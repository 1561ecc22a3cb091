"""`prompt_changed`: where the prompt changed, what kind of change it is, and what is none."""

import random
import re

import pytest

from bus.topics import MISS_EVIDENCE
from fleet.misses.wording import explain
from gateway.telemetry import miss_buffer
from gateway.telemetry.times_and_ids import MASK, masked
from tests.gateway.rig import prose
from tests.messages import assistant, system, user

_words = random.Random(1).choices(prose("some", 300).replace(".", "").split(), k=1500)
TEXTS = {
    "lines": "\n".join(f"Rule {number}: answer in {number} words" for number in range(250)),
    "sentences": prose("rules", 8000),
    "words": " ".join(_words),
    "one letter": "x" * 8000,
    "chinese": "".join(f"第{number}条规则很重要。" for number in range(300)),
}


def tool(name):
    return {"type": "function", "function": {"name": name, "description": prose(name, 400)}}


def turns(first, last):
    return [
        say(prose(f"{say.__name__} {number}", 300))
        for number in range(first, last)
        for say in (assistant, user)
    ]


async def test_a_time_at_the_top_is_placed_to_the_character(rig):
    await rig.start()
    for second in (10, 11):
        clock = f"The time is 2026-03-01 09:15:{second}"
        verdict = await rig.judged(system(f"{clock}\n{TEXTS['lines']}"), user("Hi"))
    change = verdict.diagnosis.change
    assert (verdict.reason, verdict.cause) == ("prompt_changed", "time_or_id")
    assert change.repeated_tokens == pytest.approx(len(TEXTS["lines"]) / 4, rel=0.02)
    assert explain(verdict.cause, verdict.lost_tokens, verdict.diagnosis) == (
        f"Message 0 changes within characters 0 to 31, and the {verdict.lost_tokens:,} tokens "
        "after it repeat."
    )
    assert [span.state for span in verdict.diagnosis.spans][:2] == ["changed", "repeated"]


async def test_text_of_any_shape_is_known_again_behind_a_change_and_only_there(rig):
    await rig.start()
    for name, text in TEXTS.items():
        await rig.chat(user(f"{text} What is it?"))
        assert await rig.reason(user(f"{text} And who wrote all this?")) is None, name
        await rig.chat(system(f"Ann {text}"), user("One"))
        moved = await rig.judged(system(f"Bartholomew {text}"), user("Two"))
        assert (moved.reason, moved.diagnosis.change.start) == ("prompt_changed", 0), name
        assert moved.lost_tokens > 0.85 * len(text) / 4, name


async def test_a_change_in_the_middle_follows_what_was_reused(rig):
    await rig.start()
    text = TEXTS["lines"]
    await rig.chat(system(text), user("Hi"))
    verdict = await rig.judged(system(text.replace("in 100 words", "briefly")), user("Hi"))
    change = verdict.diagnosis.change
    assert (change.kind, change.message, change.start) == ("edited", 0, text.index("Rule 100:"))
    assert verdict.diagnosis.spans[0].state == "reused"


async def test_tools_reordered_and_changed(rig):
    await rig.start()
    prompt = system(TEXTS["lines"]), user("Hi")
    await rig.chat(*prompt, tools=[tool("a"), tool("b"), tool("c")])
    reordered = await rig.judged(*prompt, tools=[tool("a"), tool("c"), tool("b")])
    assert (reordered.cause, reordered.diagnosis.change.start) == ("tools_reordered", 1)
    assert (await rig.judged(*prompt, tools=[tool("d"), tool("a")])).cause == "tools_changed"


async def test_history_trimmed_from_the_front(rig):
    await rig.start()
    rules = system(TEXTS["lines"])
    for last in range(1, 5):
        await rig.chat(rules, *turns(0, last))
    for first in (1, 2):
        verdict = await rig.judged(rules, *turns(first, first + 4))
        assert (verdict.cause, verdict.diagnosis.change.message) == ("history_trimmed", 1)


async def test_a_conversation_that_quotes_itself_has_not_changed(rig):
    await rig.start()
    opening = user(TEXTS["lines"])
    await rig.chat(opening)
    assert await rig.reason(opening, assistant("Again?"), opening) is None


async def test_a_shared_prefix_shorter_than_a_segment_is_no_miss(rig):
    await rig.start()
    note = TEXTS["lines"][:300]
    await rig.chat(user(f"{note}\nWhy?"))
    assert await rig.reason(user(f"{note}\nHow?")) is None


async def test_a_prompt_of_one_short_line_is_compared_by_its_sentences(rig):
    await rig.start()
    note = "You answer for a bicycle shop. Be brief and kind, and quote prices in euros. "
    note += "Never promise a delivery date. Send repairs to the workshop behind the station."
    await rig.chat(system(f"It is 09:15. {note}"), user("Hi"))
    assert await rig.reason(system(f"It is 09:16. {note}"), user("Hi")) == "prompt_changed"
    other = note.upper()
    await rig.chat(user(f"{other} Why?"))
    assert await rig.reason(user(f"{other} How?")) is None


async def test_no_text_reaches_the_bus(rig):
    await rig.start()
    await rig.judged(system("A confidential sentence."), user("Hi"), tools=[tool("confidential")])
    entries = await rig.link.redis.xrange(MISS_EVIDENCE.key)
    assert entries
    assert b"confidential" not in b"".join(fields[b"m"] for _, fields in entries)


async def test_a_gateway_with_no_time_for_lines_says_so(rig, monkeypatch):
    monkeypatch.setattr(miss_buffer, "LINES_BURST_SECONDS", 0)
    await rig.start()
    verdict = await rig.judged(system(TEXTS["lines"]))
    assert (verdict.reason, verdict.diagnosis.lines_compared) == ("first_seen", False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("09:15", "09:16"),
        ("9 am", "10 pm"),
        ("Monday", "Wednesday"),
        ("Tuesday, March 3, 2026", "Wednesday, April 15, 2026"),
        ("the third of May", "the twenty-first of June"),
        ("Thu Dec 31 23:59:59 2026", "Fri Jan  1 00:00:07 2026"),
        ("31. Dezember 2026", "1. Januar 2027"),
        ("3 de marzo de 2026", "14 de abril de 2026"),
        ("2026年3月3日", "2026年11月14日"),
        ("3.3.2026", "14.11.2026"),
        ("2026-03-03T09:15:22.123Z", "2026-03-04T10:00:01.007Z"),
        ("req_5f3a9c1e77b2", "req_0a1b2c3d4e5f"),
    ],
)
def test_times_dates_and_ids_are_masked_whole(before, after):
    frames = {
        re.sub(f"{MASK}+", MASK, masked(f"It is {each}; be brief.")) for each in (before, after)
    }
    [frame] = frames
    assert MASK in frame
    assert frame.endswith("; be brief.")


def test_plain_text_is_not_masked():
    text = "you may march to version 1.2.3 in 5 markets, round to 3 decimals, and walk 200 miles."
    assert masked(text) == text


async def test_a_date_in_words_is_a_date_and_an_edit_beside_one_is_not(rig):
    await rig.start()

    def prompt(date, name):
        return system(f"Today is {date} and you speak with {name}\n{TEXTS['lines']}"), user("Hi")

    await rig.chat(*prompt("Tuesday, March 3", "Ann"))
    assert (await rig.judged(*prompt("Wednesday, March 4", "Ann"))).cause == "time_or_id"
    assert (await rig.judged(*prompt("Wednesday, March 4", "Bob"))).cause == "edited"


async def test_a_time_in_a_short_prompt_is_a_change_only_if_text_repeats_after_it(rig):
    await rig.start()
    for minute in (15, 16):
        first = await rig.judged(
            system(f"It is 09:{minute}. Be brief and kind."), user(f"{minute}?")
        )
        last = await rig.judged(system("Be kind."), user(f"Which train is next at 09:{minute}?"))
        question = user(f"Look up order 1234{minute} for me please.")
        small_part = await rig.judged(system(TEXTS["lines"]), question)
    assert (first.cause, last.cause, small_part.cause) == ("time_or_id", "", "")
