"""Admits the turns of one destination to its endpoints.

A turn needs a place, which the fair queue hands out. A cold turn also needs room beside the
endpoint's live conversations. Once it has waited for a time slice, idle ones are paused for it.
"""

from collections.abc import Collection, Sequence
from itertools import chain, islice
from math import inf
from typing import NamedTuple

from gateway.queue.conversations import Conversations
from gateway.queue.costs import Costs, Sample
from gateway.queue.endpoint import EndpointState
from gateway.queue.fair_queue import FairQueue
from gateway.queue.turn import Turn, Usage

# With no queue, a turn would wait for one round, in which each conversation prefills once.
SLICE_ROUNDS = 1.5
MAX_SLICE_SHARE = 0.7  # of max_queue_seconds, so that there is time left to make room
FULL_SLICE_BACKLOG = 3  # with fewer turns waiting for each endpoint, slices shrink to nothing
SHORT_PROMPT_SHARE = 0.25  # a prompt below this share of the mean has a shorter slice
PASSING_SHARE = 0.5  # of its slice: then a turn may take room that is too small for those before it
MISS_WEIGHT = 2.0  # a miss costs its own prefill, and that of the conversation that it evicts
LOOKAHEAD = 32  # how far down the queue to look for a turn that can start
LEARN_SECONDS = 0.25


class Decision(NamedTuple):
    turn: Turn
    endpoints: Sequence[str]  # start it on one of these; with none, refuse it


class Scheduler:
    """Call `arrive`, then `start` if `admits` allows it, or else `enqueue`.

    While turns wait, call `next` after each change and at `wake_at`, until it returns None.
    """

    def __init__(self, max_queue_seconds: float = 240.0) -> None:
        self.max_queue_seconds = max_queue_seconds
        self.endpoints: dict[str, EndpointState] = {}
        self.waiting = FairQueue()
        self.costs = Costs()
        self.wake_at = inf
        self._conversations = Conversations()
        self._continuing: dict[Turn, None] = {}  # the waiting turns whose room was held on arrival
        self._learn_at = -inf

    def arrive(self, turn: Turn) -> None:
        """`turn.endpoint` is where routing would send it."""
        self._conversations.recognise(turn)
        turn.room = turn.tokens + self.costs.reply_tokens * turn.places
        turn.private_tokens = turn.room - sum(turn.sizes)

    def admits(self, turn: Turn, now: float) -> bool:
        """Whether a turn may start at once where routing would send it."""
        endpoint = self.endpoints[turn.endpoint]
        if self.waiting.turns or not endpoint.has_place(turn.places, now):
            return False
        endpoint.working_set.expire(now)
        return self._fits(turn, endpoint) or endpoint.holds(turn)

    def enqueue(self, turn: Turn) -> None:
        self.waiting.add(turn)
        if turn.previous and not turn.previous.paused:
            self._continuing[turn] = None

    def expected_wait(self, turn: Turn) -> float:
        """Roughly how long a further turn of the same flow would wait."""
        return self.waiting.backlog(turn.flow) * self.costs.turn_seconds

    def next(self, available: Collection[EndpointState], now: float) -> Decision | None:
        """A turn whose wait is over. The caller must `start` or `cancel` it."""
        self.wake_at = inf
        if not self.waiting.turns:
            return None
        oldest = next(iter(self.waiting.turns))
        deadline = oldest.arrived_at + self.max_queue_seconds
        if now >= deadline:
            allowed = _allowed(oldest, available)
            placed = [it for it in allowed if not it.limit or it.has_place(oldest.places, now)]
            return Decision(oldest, [each.url for each in placed])
        self._learn(now)
        for endpoint in available:
            endpoint.working_set.expire(now)
        self.wake_at = deadline
        decision = self._choose(available, oldest, now)
        for endpoint in available:
            if endpoint.wake_at > now:
                self.wake_at = min(self.wake_at, endpoint.wake_at)
        return decision

    def start(self, turn: Turn, url: str, now: float) -> None:
        endpoint, previous = self.endpoints[url], turn.previous
        turn.uncached = turn.tokens
        if endpoint.capacity_tokens:
            working_set = endpoint.working_set
            turn.is_warm = previous in working_set.idle
            turn.uncached -= working_set.shared_tokens(turn)
            working_set.start(turn)
            endpoint.pause_excess(self.costs.token_scale)
            self._conversations.remember(turn)
        if previous:
            turn.previous, turn.resumes = None, previous.paused
            if previous.endpoint in self.endpoints:
                self.endpoints[previous.endpoint].working_set.release(previous)
        if turn in self.waiting.turns:
            self.waiting.charge(turn.flow, self._expected_charge(turn))
            self._dequeue(turn)
        endpoint.requests += 1
        endpoint.in_flight += turn.places
        endpoint.silent += turn.stream
        turn.endpoint, turn.concurrency, turn.started_at = url, endpoint.in_flight, now

    def first_token(self, turn: Turn, now: float) -> None:
        if turn.stream and turn.first_token_at is None:
            endpoint = self.endpoints[turn.endpoint]
            endpoint.silent -= 1
            endpoint.decoding += 1
            limit = endpoint.concurrency
            limit.most_decoding = max(limit.most_decoding, endpoint.decoding)
        turn.first_token_at = now

    def finish(self, turn: Turn, usage: Usage, now: float) -> None:
        """Ends a turn that was served to its end."""
        assert turn.started_at is not None
        prompt = usage.prompt or round(turn.tokens * self.costs.token_scale)
        uncached = turn.uncached if usage.cached is None else max(0, prompt - usage.cached)
        self.waiting.charge(turn.flow, uncached + usage.output - self._expected_charge(turn))
        self.endpoints[turn.endpoint].concurrency.add(
            turn.concurrency, uncached, usage.output, now - turn.started_at, turn.stream
        )
        self.costs.samples.append(
            Sample(
                turn.endpoint,
                turn.started_at,
                turn.first_token_at or now,
                now,
                turn.is_warm,
                turn.tokens,
                prompt,
                uncached,
                usage.output,
            )
        )
        self._learn(now)
        hold_seconds = self._conversations.finish(turn)
        self._stop(turn, now + hold_seconds if hold_seconds else None)
        turn.finished_at = now

    def cancel(self, turn: Turn) -> None:
        """Ends a turn that is waiting or running, and learns nothing from it."""
        if turn in self.waiting.turns:
            self._dequeue(turn)
        elif turn.started_at is not None and turn.finished_at is None:
            self._stop(turn, None)
            turn.started_at = turn.first_token_at = None

    def _choose(
        self, available: Collection[EndpointState], oldest: Turn, now: float
    ) -> Decision | None:
        free = [each for each in available if each.has_place(1, now)]
        free.sort(key=lambda each: each.in_flight)
        claimed: list[EndpointState] = []  # each is making room for a turn further up the queue
        is_first_cold = True
        ahead = islice(self.waiting, LOOKAHEAD), [oldest], islice(self._continuing, LOOKAHEAD)
        for turn in dict.fromkeys(chain(*ahead)) if free else ():
            allowed = set(_allowed(turn, available))
            with_place = [each for each in free if each in allowed]
            placed = [each for each in with_place if each.has_place(turn.places, now)]
            if with_place and not placed:
                return None  # places are kept for it, or requests that need one would starve it
            warm = [each for each in placed if each.holds(turn)]
            unclaimed = [each for each in placed if each not in claimed and each not in warm]
            fitting = [each for each in unclaimed if self._fits(turn, each)]
            if warm:
                return Decision(turn, [each.url for each in warm + fitting])
            if not unclaimed or self._waits_for_cache(turn, allowed, placed, now):
                continue
            slice_seconds = self._slice_seconds(turn)
            if fitting:
                passes_at = turn.arrived_at + PASSING_SHARE * slice_seconds
                if is_first_cold or self._has_come(passes_at, now):
                    return Decision(turn, [each.url for each in fitting])
            elif self._has_come(turn.arrived_at + slice_seconds, now):
                endpoint = self._make_room(turn, unclaimed)
                if self._fits(turn, endpoint):
                    return Decision(turn, [endpoint.url])
                claimed.append(endpoint)
            is_first_cold = False
        return None

    def _fits(self, turn: Turn, endpoint: EndpointState) -> bool:
        """With no conversations to protect, an engine may fill up and have one request to spare."""
        shortfall = endpoint.shortfall(turn, self.costs.token_scale)
        if shortfall <= 0 or self._conversations.held_share:
            return shortfall <= 0
        return endpoint.working_set.tokens * self.costs.token_scale < (
            endpoint.capacity_tokens or 0
        )

    def _waits_for_cache(
        self,
        turn: Turn,
        allowed: Collection[EndpointState],
        placed: Sequence[EndpointState],
        now: float,
    ) -> bool:
        """Whether waiting for a place where its prompt is cached still beats a miss elsewhere."""
        home = self.endpoints.get(turn.endpoint)
        if not turn.has_cache or home in placed or home not in allowed:
            return False
        miss_seconds = MISS_WEIGHT * turn.tokens * self.costs.prefill_seconds
        return not self._has_come(turn.arrived_at + miss_seconds, now)

    def _slice_seconds(self, turn: Turn) -> float:
        """How long a cold turn leaves the room to the conversations that have it."""
        costs, endpoints = self.costs, self.endpoints.values()
        backlog = self.waiting.backlog(turn.flow)
        live = sum(each.requests + len(each.working_set.idle) for each in endpoints)
        round_turns = backlog * (1 + live / len(self.waiting.turns))
        pressure = min(1.0, (backlog - 1) / len(endpoints) / FULL_SLICE_BACKLOG)
        seconds = SLICE_ROUNDS * round_turns * costs.uncached_turn_seconds * pressure
        seconds = min(seconds, MAX_SLICE_SHARE * self.max_queue_seconds)
        seconds = max(0.0, seconds - turn.tokens * costs.prefill_seconds)
        size = min(1.0, turn.tokens / costs.prompt_tokens / SHORT_PROMPT_SHARE)
        return seconds * size * min(1.0, 2 * self._conversations.held_share)

    def _make_room(self, turn: Turn, endpoints: Sequence[EndpointState]) -> EndpointState:
        """Pauses idle conversations on the endpoint that can soonest take the turn."""

        def lack(endpoint: EndpointState) -> tuple[float, float]:
            shortfall = endpoint.shortfall(turn, self.costs.token_scale)
            idle_tokens = sum(each.room for each in endpoint.working_set.idle)
            return max(0.0, shortfall - idle_tokens), shortfall

        endpoint = min(endpoints, key=lack)
        shortfall = endpoint.shortfall(turn, self.costs.token_scale)
        endpoint.working_set.shrink(endpoint.working_set.tokens - shortfall)
        return endpoint

    def _has_come(self, moment: float, now: float) -> bool:
        """Sets `wake_at` for a moment that has not."""
        if moment > now:
            self.wake_at = min(self.wake_at, moment)
        return moment <= now

    def _expected_charge(self, turn: Turn) -> int:
        return turn.uncached + max(1, turn.room - turn.tokens)

    def _dequeue(self, turn: Turn) -> None:
        self.waiting.remove(turn)
        self._continuing.pop(turn, None)

    def _stop(self, turn: Turn, hold_until: float | None) -> None:
        endpoint = self.endpoints[turn.endpoint]
        endpoint.requests -= 1
        endpoint.in_flight -= turn.places
        if turn.first_token_at is None:
            endpoint.silent -= turn.stream
        else:
            endpoint.decoding -= turn.stream
        endpoint.working_set.finish(turn, hold_until)
        if hold_until:
            endpoint.pause_excess(self.costs.token_scale)

    def _learn(self, now: float) -> None:
        if now < self._learn_at:
            return
        self._learn_at = now + LEARN_SECONDS
        self.costs.learn(now)
        capacity = max((each.capacity_tokens or 0 for each in self.endpoints.values()), default=0)
        self._conversations.learn(MISS_WEIGHT * capacity * self.costs.prefill_seconds, now)


def _allowed(turn: Turn, available: Collection[EndpointState]) -> list[EndpointState]:
    able = [each for each in available if each.url not in turn.excluded]
    return [each for each in able if not each.is_degraded] or able
