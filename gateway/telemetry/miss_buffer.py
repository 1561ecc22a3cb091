"""Keeps miss evidence until it is published, and hashes its prompts' lines as time allows."""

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
ITEMS_PER_ENTRY = 250
# Hashing lines gets this share of the time. Under load, only the newest prompts have theirs done.
LINES_SHARE = 0.02
LINES_BURST_SECONDS = 0.25  # saved up while idle: about a million tokens
MAX_AWAITING_LINES = 64
MAX_TOKENS_FOR_LINES = 1_000_000  # a prompt stays in memory while it waits


class MissEvidenceBuffer:
    def __init__(self, secret: Secret) -> None:
        self._key = secret.derive("lines")
        self._unsent: deque[MissEvidence] = deque(maxlen=MAX_UNSENT)
        self._awaiting_lines: deque[tuple[MissEvidence, ParsedRequest, str, int]] = deque(
            maxlen=MAX_AWAITING_LINES
        )
        self._budget = LINES_BURST_SECONDS
        self._refilled_at = time.monotonic()

    def add(
        self, evidence: MissEvidence, request: ParsedRequest, cache_name: str, unmatched_tokens: int
    ) -> None:
        self._unsent.append(evidence)
        if not unmatched_tokens:
            evidence.lines = []
        elif request.prompt.tokens <= MAX_TOKENS_FOR_LINES:
            self._awaiting_lines.append(
                (evidence, request, cache_name, request.prompt.tokens - unmatched_tokens)
            )

    async def deliver(self, link: Link) -> None:
        """Raises BusError. The evidence is then lost, and its misses stay unexplained."""
        unsent, awaiting = list(self._unsent), list(self._awaiting_lines)
        self._unsent.clear()
        self._awaiting_lines.clear()
        now = time.monotonic()
        earned, self._refilled_at = (now - self._refilled_at) * LINES_SHARE, now
        self._budget = min(LINES_BURST_SECONDS, self._budget + earned)
        while awaiting and self._budget > 0:
            newest = awaiting.pop()
            if newest[1].is_large:
                await asyncio.to_thread(self._hash_lines, *newest)
            else:
                self._hash_lines(*newest)
                await asyncio.sleep(0)
        for start in range(0, len(unsent), ITEMS_PER_ENTRY):
            await link.publish(MISS_EVIDENCE, unsent[start : start + ITEMS_PER_ENTRY])

    def _hash_lines(
        self, evidence: MissEvidence, request: ParsedRequest, cache_name: str, matched_tokens: int
    ) -> None:
        began = time.thread_time()
        key = blake2b(f"{request.salt}:{cache_name}".encode(), key=self._key).digest()
        matched = bisect_right(list(accumulate(request.prompt.sizes)), matched_tokens)
        # Tool schemas pass through unread, so this may be the first look inside them.
        with contextlib.suppress(ValueError, RecursionError):
            evidence.arguments = keyed_hash(template_arguments_of(request.fields), key)
            evidence.lines = tail_lines(request, matched if matched_tokens else 0, key)
        self._budget -= time.thread_time() - began
