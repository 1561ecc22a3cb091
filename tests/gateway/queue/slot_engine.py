"""The scheduler in front of an engine with a fixed number of slots, on a simulated clock."""

import heapq
from collections import deque
from itertools import count

from bus.cache import Flow
from gateway.queue import EndpointState, Scheduler, Turn, Usage


class SlotEngine:
    """Each request takes `seconds`. Those beyond `slots` wait inside, first come, first served."""

    def __init__(self, slots, seconds=1.0, max_in_flight=None):
        self.now = 0.0
        self.endpoint = EndpointState("engine")
        self.endpoint.max_in_flight = max_in_flight
        self.scheduler = Scheduler(max_queue_seconds=10_000)
        self.scheduler.endpoints = {"engine": self.endpoint}
        self.began = {}  # when the engine began each turn, in that order
        self._free, self._seconds = slots, seconds
        self._inside, self._events, self._order = deque(), [], count()

    def send(self, flow=None, tokens=100, **fields):
        turn = Turn(flow or Flow(), (), (), tokens, self.now, endpoint="engine", **fields)
        self.scheduler.arrive(turn)
        if self.scheduler.admits(turn, self.now):
            self._start(turn)
        else:
            self.scheduler.enqueue(turn)
        self._schedule()
        return turn

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            next_event = self._events[0][0] if self._events else end
            self.now = min(next_event, self.scheduler.wake_at, self.now + 0.25, end)
            while self._events and self._events[0][0] <= self.now:
                _, _, action, turn = heapq.heappop(self._events)
                action(turn)
            self._schedule()

    def wait_of(self, turn):
        return self.began[turn] - turn.arrived_at

    def _schedule(self):
        while decision := self.scheduler.next([self.endpoint], self.now):
            self._start(decision.turn)
        while self._inside and self._free:
            turn, self._free = self._inside.popleft(), self._free - 1
            self.began[turn] = self.now
            if turn.stream:
                self._after(self._seconds / 20, self._first_token, turn)
            self._after(self._seconds, self._finish, turn)

    def _start(self, turn):
        self.scheduler.start(turn, "engine", self.now)
        self._inside.append(turn)

    def _first_token(self, turn):
        self.scheduler.first_token(turn, self.now)

    def _finish(self, turn):
        self._free += 1
        self.scheduler.finish(turn, Usage(turn.tokens, 0, 50 * turn.places), self.now)

    def _after(self, seconds, action, turn):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, turn))
