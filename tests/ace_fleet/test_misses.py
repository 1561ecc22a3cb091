"""`miss_reason` over REST, through every process, with real engines."""

from contextlib import suppress
from urllib.error import HTTPError

from tests.ace_fleet.chat import Conversation, text
from tests.parts import wait_for


def record_of(fleet, conversation):
    def explained():
        with suppress(HTTPError):
            record = fleet.admin(f"requests/{conversation.request_id}")
            return record["diagnosis"] and record

    return wait_for(explained)


def test_each_turn_says_why_it_missed(fleet):
    key, rules = fleet.new_key("misses"), text(150, "misses")
    static = fleet.new_key("static misses", radix_cache_attention=False)
    chat = Conversation(fleet.url, key, rules)
    assert record_of(fleet, chat.say("Hello.", 1))["miss_reason"] == "first_seen"
    assert record_of(fleet, chat.say("Go on.", 1))["miss_reason"] is None

    tree = next(
        each for each in fleet.admin("cache/tree")["endpoints"] if each["url"] == chat.endpoint
    )
    top = next(n for n in tree["nodes"] if (n["tenant"], n["parent"]) == ("misses", None))
    through = fleet.admin(f"cache/requests?endpoint={chat.endpoint}&node_id={top['node_id']}")
    assert through["results"][0]["id"] == chat.request_id

    fleet.admin("cache/flush", {"tenant": "misses"})
    wait_for(lambda: "'tenant': 'misses'" not in str(fleet.admin("cache/tree")))
    assert record_of(fleet, chat.say("Again.", 1))["miss_reason"] == "flushed"

    dated = Conversation(fleet.url, key, f"It is 09:15.\n{rules}").say("Hello.", 1)
    limited = Conversation(fleet.url, static, "Be brief.").say("Hello.", 1).say("Go on.", 1)
    assert record_of(fleet, dated)["miss_cause"] == "time_or_id"
    assert record_of(fleet, limited)["miss_reason"] == "skill_off"
