"""A message as each chat service takes it. The service is known by the URL's host name."""

import re
from urllib.parse import urlsplit

MAX_LINES = 5  # of one message, which then stays under Discord's 2,000 characters
MAX_QUOTED = 100

_DISCORD = re.compile(r"(^|\.)discord(app)?\.com$")
_TEAMS = re.compile(r"\.(logic\.azure\.com|powerplatform\.com|webhook\.office\.com)$")
_GOOGLE_CHAT = "chat.googleapis.com"
# A zero-width space breaks a mention or a link. The rest would begin or end markup.
_INERT = str.maketrans({"@": "@\u200b", "]": "]\u200b", "<": "\u2039", ">": "\u203a", "`": "'"})


def quoted(text: object) -> str:
    """A name or a detail as code, in which it can ping nobody and link nowhere."""
    line = " ".join("".join(each if each.isprintable() else " " for each in str(text)).split())
    line = line.translate(_INERT)
    return f"`{line[:MAX_QUOTED]}{'…' if line[MAX_QUOTED:] else ''}`"


def joined(sentences: list[str]) -> str:
    """One message for the events of one kind that began together."""
    more = [f"And {len(sentences) - MAX_LINES:,} more."] if sentences[MAX_LINES:] else []
    return "\n".join(sentences[:MAX_LINES] + more)


def payload(url: str, event: str, text: str) -> dict[str, object]:
    parts = urlsplit(url)
    host = parts.hostname or ""
    if _DISCORD.search(host) and not parts.path.endswith("/slack"):
        return {"content": text, "allowed_mentions": {"parse": []}}
    if _TEAMS.search(host):  # its workflows take only an Adaptive Card
        lines = [{"type": "TextBlock", "text": line, "wrap": True} for line in text.split("\n")]
        card = {"type": "AdaptiveCard", "version": "1.2", "body": lines}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        return {"type": "message", "attachments": [attachment]}
    if host == _GOOGLE_CHAT:  # Google's APIs refuse an unknown field
        return {"text": text}
    return {"text": text, "event": event}
