"""A verdict in words: what happened to one request, and what to do about each cause."""

from bus.engine import TOOLS
from bus.misses import CandidateScore, Change, Diagnosis

REASONS = {
    "skill_off": "Skill off",
    "unknown": "Not reported",
    "engine_restarted": "Engine restarted",
    "flushed": "Flushed",
    "paused": "Paused by the queue",
    "evicted": "Evicted",
    "rerouted": "Rerouted",
    "engine_mismatch": "Engine mismatch",
    "prompt_changed": "Prompt changed",
    "first_seen": "First seen",
}
TITLES = REASONS | {
    "not_kept": "Not kept when first sent",
    "time_or_id": "A time or id early in the prompt",
    "tools_reordered": "Tools reordered",
    "tools_changed": "Tools changed",
    "history_trimmed": "History trimmed from the front",
    "edited": "Text changed early in the prompt",
}
ADVICE = {
    "skill_off": "Turn on Radix Cache Attention for this key, to reuse any shared prefix.",
    "not_kept": "Turn on Radix Cache Attention for every key that sends this prompt.",
    "unknown": "Start the engine with its flag for reporting cached tokens; Custom OSS Fleet "
    "names it.",
    "engine_restarted": "If you did not restart it, look in the engine's log for a crash.",
    "flushed": "The cache fills again by itself. The audit log says who flushed it.",
    "paused": "More conversations were active than the cache holds, so they took turns. The "
    "planner shows what one more engine or a host tier would add.",
    "evicted": "Give the engine a larger KV cache, or add an engine. The planner shows what "
    "each would gain.",
    "rerouted": "If this is frequent, the holder is overloaded or unhealthy: add an engine, or "
    "fix that one.",
    "engine_mismatch": "Check that prefix caching is on in the engine, and that its chat "
    "template does not print the time or rewrite earlier turns.",
    "time_or_id": "Put the changing part last, or make it change less often.",
    "tools_reordered": "Send the tools in one fixed order, with their keys in one order too.",
    "tools_changed": "Send the same tools with every request: they stand before all else.",
    "history_trimmed": "Trim rarely and by a lot, not a little on every turn.",
    "edited": "Put the changing part last.",
    "first_seen": "",
}
_ABSENCES = {
    "weighed": "was busier",
    "failed": "failed this request",
    "down": "was down",
    "draining": "was draining",
    "standby": "is only a fallback",
}


def explain(cause: str, lost_tokens: int, diagnosis: Diagnosis) -> str:
    change, holder = diagnosis.change, diagnosis.holder
    if change and cause == change.kind:
        return _explain_change(change)
    tokens = f"{lost_tokens:,} tokens of this prompt"
    sentence = {
        "": "It reused all that had been sent before.",
        "first_seen": "This prompt shares nothing with an earlier one to this model.",
        "skill_off": f"{tokens} were sent before, but the key's skills do not cover them.",
        "not_kept": f"{tokens} were sent before, but under skills that did not keep them.",
        "unknown": "Part of this prompt was sent before, but the engine did not report its reuse.",
        "engine_restarted": f"{holder} held {tokens}, and has restarted since.",
        "flushed": f"{holder} held {tokens}, and its cache has been flushed since.",
        "paused": f"{holder} held {tokens}, but the queue gave their room to another "
        f"conversation{_idle(diagnosis)}.",
        "evicted": f"{holder} held {tokens}, and evicted them{_idle(diagnosis)}.",
        "rerouted": f"{holder} holds {tokens}, but {_absence(diagnosis)}.",
        "engine_mismatch": f"{holder} should hold {tokens}, yet computed them again.",
    }[cause]
    if cause == "engine_mismatch" and not diagnosis.idle_seconds:
        sentence += " The request that brought them may still have been running."
    if change:
        sentence += f" Besides: {_explain_change(change)}"
    if not diagnosis.lines_compared and cause in ("", "first_seen"):
        sentence += " The gateway was too busy to look for text that had only moved."
    return sentence


def why_chosen(considered: list[CandidateScore]) -> str:
    chosen = next(each for each in considered if each.standing == "chosen")
    others = [each for each in considered if each.standing == "weighed"]
    if not others:
        return "It was the only endpoint available." if considered[1:] else "It is the only one."
    held, most = chosen.held_tokens or 0, max(each.held_tokens or 0 for each in others)
    if held > most:
        return "It held the longest prefix of this prompt."
    if held < most:
        return "Another held more of this prompt, but waiting for it would have cost more."
    if any(each.cost == chosen.cost for each in others):
        return "It tied on cost, and the prompt's hash settled it."
    return "None held more of this prompt, and it had the least load."


def place(first: int, last: int) -> str:
    """A range of messages."""
    if first == TOOLS:
        return "tools" if last == TOOLS else f"tools and {place(0, last)}"
    return f"message {first}" if first == last else f"messages {first} to {last}"


def _explain_change(change: Change) -> str:
    repeat = f"the {change.repeated_tokens:,} tokens after"
    message = f"Message {change.message}"
    match change.kind:
        case "tools_reordered":
            return f"The tools are in another order from tool {change.start}, and {repeat} repeat."
        case "tools_changed":
            return f"The tools change at tool {change.start}, and {repeat} it repeat."
        case "history_trimmed":
            return f"Earlier turns were cut out at {message.lower()}, and {repeat} them repeat."
    where = f"within characters {change.start:,} to {change.end:,}"
    if change.start == change.end:
        where = f"just before character {change.start:,}"
    return f"{message} changes {where}, and {repeat} it repeat."


def _idle(diagnosis: Diagnosis) -> str:
    seconds = diagnosis.idle_seconds or 0
    span = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:,.0f} min"
    return f" in the {span} since they were last sent" if seconds >= 1 else ""


def _absence(diagnosis: Diagnosis) -> str:
    standings = {each.url: each.standing for each in diagnosis.considered}
    return _ABSENCES.get(standings.get(diagnosis.holder, ""), "was not among this key's endpoints")
