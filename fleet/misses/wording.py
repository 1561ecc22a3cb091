"""A verdict in words: what happened to one request, and what to do about each cause."""

from datetime import UTC, datetime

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
    "cut_short": "Reply ended before its counts",
    "isolated": "Reuse hidden to keep tenants apart",
    "tenant_mark": "Tenant mark turned on or off",
    "forgotten": "Cause not known",
    "concurrent": "Sent twice at once",
    "time_or_id": "A time or id early in the prompt",
    "tools_reordered": "Tools reordered",
    "tools_changed": "Tools changed",
    "history_trimmed": "History trimmed from the front",
    "edited": "Text changed early in the prompt",
}
ADVICE = {
    "skill_off": "Turn on Radix Cache Attention for this key, to reuse any shared prefix.",
    "not_kept": "Turn on Radix Cache Attention for every key that sends this prompt.",
    "unknown": "If the engine has a flag for reporting cached tokens, the model's page names it: "
    "start the engine with that flag.",
    "engine_restarted": "If you did not restart it, look in the engine's log for a crash.",
    "flushed": "The cache fills again by itself. The audit log says who flushed it.",
    "paused": "More conversations were active than the cache holds, so they took turns. The "
    "planner shows what one more engine or a host tier would add.",
    "evicted": "Give the engine a larger KV cache, or add an engine. The planner shows what "
    "each would gain.",
    "rerouted": "A drain or a changed rule costs this once. If it keeps happening, see on a "
    "request's page whether the holder was busy or down.",
    "engine_mismatch": "Unless it was restarted or cleared from outside the fleet, check that its "
    "prefix caching is on, and that its chat template does not print the time or rewrite turns.",
    "isolated": "Give each tenant a destination of its own, or send plain chat requests.",
    "concurrent": "Let one request with a new prefix finish before you send the others.",
    "time_or_id": "Put the changing part last, or make it change less often.",
    "tools_reordered": "Send the tools in one fixed order, with their keys in one order too.",
    "tools_changed": "Send the same tools with every request: they stand before all else.",
    "history_trimmed": "Trim rarely and by a lot, not a little on every turn.",
    "edited": "Put the changing part last.",
}
# Why the holder of a prefix did not get the request, and what to do about that.
_ABSENCES = {
    "weighed": ("was busier", "If this is frequent, add an engine."),
    "failed": ("failed this request", "Look in its log."),
    "down": ("was down", "If you did not stop it, look in its log."),
    "draining": ("was draining", ""),
    "standby": ("is only a fallback", ""),
    "skipped": ("was too busy to take it, or lacked its model or window", ""),
    "unindexed": ("the gateway's index had no record of that", ""),
    "unlisted": ("was not among the endpoints considered", ""),
}


def explain(cause: str, lost_tokens: int, diagnosis: Diagnosis) -> str:
    change = diagnosis.change
    if change and cause == change.kind:
        return _explain_change(change)
    holder, tokens = diagnosis.holder_replica or diagnosis.holder, f"{lost_tokens:,} tokens"
    held = f"{holder} held about {tokens} of this prompt"
    sent = f"About {tokens} of this prompt were sent before"
    evicted = "has probably evicted" if diagnosis.inferred else "evicted"
    sentence = {
        "": "No loss was found: the engine reused about as much as had been sent before.",
        "first_seen": "Control remembers no prompt to this model that has much in common with it.",
        "skill_off": f"{sent}, but the key's skills do not cover them.",
        "not_kept": f"{sent}, but under skills that did not keep them.",
        "unknown": "Part of this prompt was sent before, but the engine did not report its reuse.",
        "cut_short": "Part of this prompt was sent before. An engine reports its reuse at the end "
        "of a reply, and this reply ended early, so its reuse is not known.",
        "isolated": "Part of this prompt was sent before. Several tenants share this engine, and "
        "neither a salt nor a mark keeps them apart here, so reuse is off or not reported.",
        "tenant_mark": f"{sent}, but the tenant mark in front of it has been turned on or off.",
        "forgotten": f"{sent}, but control no longer knows to which endpoint.",
        "engine_restarted": f"{held}, and has been stopped or restarted since.",
        "flushed": f"{held}, and its cache has been flushed since.",
        "paused": f"{held}, but the queue gave their room to another "
        f"conversation{_idle(diagnosis)}.",
        "evicted": f"{held}, and {evicted} them{_idle(diagnosis)}.",
        "rerouted": f"{held}, but {_absence(diagnosis)[0]}.",
        "engine_mismatch": f"{holder} was sent about {tokens} of this prompt before, yet computed "
        "them again. No restart or eviction is known that would explain it.",
        "concurrent": f"{sent}, by a request that was probably still running on {holder}.",
    }[cause]
    if change:
        sentence += f" Besides: {_explain_change(change)}"
    return sentence + _doubts(diagnosis) if cause in ("", "first_seen") else sentence


def advise(cause: str, diagnosis: Diagnosis) -> str:
    """The advice for one request, which may be more specific than that for its cause."""
    return _absence(diagnosis)[1] if cause == "rerouted" else ADVICE.get(cause, "")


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


def _doubts(diagnosis: Diagnosis) -> str:
    """What could have hidden a miss."""
    doubts = ""
    if diagnosis.unknown_before:
        moment = datetime.fromtimestamp(diagnosis.unknown_before, UTC)
        doubts += f" Control does not know all that was sent before {moment:%-d %b, %H:%M:%S} UTC,"
        doubts += " when it started."
    if not diagnosis.lines_compared:
        doubts += " The gateway was too busy to look for text that had only moved."
    return doubts


def _absence(diagnosis: Diagnosis) -> tuple[str, str]:
    holder = next((each for each in diagnosis.considered if each.url == diagnosis.holder), None)
    if holder is None:
        return _ABSENCES["unlisted"]
    chosen = next(each for each in diagnosis.considered if each.standing == "chosen")
    if holder.standing == "weighed" and (holder.held_tokens or 0) <= (chosen.held_tokens or 0):
        return _ABSENCES["unindexed"]
    return _ABSENCES.get(holder.standing, _ABSENCES["unlisted"])
