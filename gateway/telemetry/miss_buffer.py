"""Keeps served requests until they are published, and hashes their lines as time allows."""

import asyncio
import contextlib
import time
from bisect import bisect_right
from collections import deque
from hashlib import blake2b
from itertools import accumulate

from bus.link import Link
from bus.misses import MissEvidence
from bus.secret import Secret
from bus.topics import MISS_EVIDENCE
from gateway.prompt.messages import template_arguments_of
from gateway.request import ParsedRequest
from gateway.telemetry.line_hashes import keyed_hash, tail_lines

MAX_UNSENT = 5_000
FACTS_PER_ENTRY = 250
# Hashing lines gets this share of the time. In a rush, only the newest prompts have theirs done.
LINES_SHARE = 0.02
LINES_BURST_SECONDS = 0.25  # saved up while idle: about a million tokens
MAX_AWAITING_LINES = 64
MAX_TOKENS_FOR_LINES = 1_000_000  # a prompt stays in memory while it waits


class MissEvidenceBuffer:
    def __init__(self, secret: Secret) -> None:
        self._key = secret.derive("lines")
        self._unsent: deque[MissEvidence] = deque(maxlen=MAX_UNSENT)
        self._awaiting_lines: deque[tuple[MissEvidence, ParsedRequest, int]] = deque(
            maxlen=MAX_AWAITING_LINES
        )
        self._allowance = LINES_BURST_SECONDS
        self._allowed_at = time.monotonic()

    def add(self, served: MissEvidence, job: ParsedRequest, unmatched_tokens: int) -> None:
        self._unsent.append(served)
        if not unmatched_tokens:
            served.lines = []
        elif job.prompt.tokens <= MAX_TOKENS_FOR_LINES:
            self._awaiting_lines.append((served, job, job.prompt.tokens - unmatched_tokens))

    async def deliver(self, link: Link) -> None:
        """Raises BusError. What it was sending is then lost, and is recorded as unexplained."""
        events, awaiting = list(self._unsent), list(self._awaiting_lines)
        self._unsent.clear()
        self._awaiting_lines.clear()
        now = time.monotonic()
        earned, self._allowed_at = (now - self._allowed_at) * LINES_SHARE, now
        self._allowance = min(LINES_BURST_SECONDS, self._allowance + earned)
        while awaiting and self._allowance > 0:
            began = time.thread_time()
            # Tool schemas pass through unread, so this may be the first look inside them.
            with contextlib.suppress(ValueError, RecursionError):
                self._hash_lines(*awaiting.pop())
            self._allowance -= time.thread_time() - began
            await asyncio.sleep(0)
        for start in range(0, len(events), FACTS_PER_ENTRY):
            await link.publish(MISS_EVIDENCE, events[start : start + FACTS_PER_ENTRY])

    def _hash_lines(self, served: MissEvidence, job: ParsedRequest, matched_tokens: int) -> None:
        key = blake2b(f"{job.salt}:{job.model}".encode(), key=self._key).digest()
        matched = bisect_right(list(accumulate(job.prompt.sizes)), matched_tokens)
        served.arguments = keyed_hash(template_arguments_of(job.fields), key)
        served.lines = tail_lines(job, matched if matched_tokens else 0, key)
