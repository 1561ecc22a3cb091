"""Recognises a conversation's next turn by its prefix, and learns how long to wait for one."""

from bisect import bisect_left
from collections import OrderedDict

from gateway.queue.turn import Turn

MAX_PAUSE_SECONDS = 64.0  # a conversation that is idle for longer counts as ended
MAX_REMEMBERED = 10_000
# A turn still continues a conversation if it rewrites this share of it, counted from the end.
REWRITTEN_SHARE = 1 / 8
HALF_LIFE_SECONDS = 300.0
FEW_TURNS = 24  # fewer have not yet shown their longest pauses

_PAUSES = [MAX_PAUSE_SECONDS / 2 ** (step / 2) for step in range(20, -1, -1)]  # from 62 ms


class Pauses:
    """A histogram of the pauses between turns, weighted by tokens."""

    def __init__(self) -> None:
        self.turns = 0.0
        self.finished = 0.0  # their tokens
        self.hold_seconds = 0.0
        self._returned = [0.0] * len(_PAUSES)

    def add(self, tokens: int, pause: float) -> None:
        if pause <= MAX_PAUSE_SECONDS:
            self._returned[bisect_left(_PAUSES, pause)] += tokens

    def learn(self, miss_seconds: float, decay: float) -> None:
        """Finds the time to hold an idle conversation's room that saves the most. It may be 0.

        Holding the whole cache for a second costs at most a second of the engine's time. A
        conversation that returns in time saves its share of `miss_seconds`.
        """
        self.turns *= decay
        still_idle = self.finished = self.finished * decay
        self._returned = [tokens * decay for tokens in self._returned]
        self.hold_seconds = best_gain = gain = before = 0.0
        for seconds, tokens in zip(_PAUSES, self._returned, strict=True):
            gain += tokens * miss_seconds - max(0.0, still_idle - tokens / 2) * (seconds - before)
            still_idle, before = still_idle - tokens, seconds
            if gain > best_gain:
                self.hold_seconds, best_gain = seconds, gain


class Conversations:
    """First turns are learned apart, so that one-shot requests hold no room among agents."""

    def __init__(self) -> None:
        self.held_share = 0.0  # of recent turns' tokens, those whose room is worth holding
        self._last_turns: OrderedDict[int, Turn] = OrderedDict()  # by anchor, oldest first
        self._first, self._later = Pauses(), Pauses()
        self._learned_at = 0.0

    def recognise(self, turn: Turn) -> None:
        """Links an arriving turn to the turn that it continues, if there is one."""
        anchor = next(filter(self._last_turns.__contains__, reversed(turn.hashes)), None)
        if anchor is None:
            return
        previous = turn.previous = self._last_turns.pop(anchor)
        previous.is_continued, turn.is_first = True, False
        # A turn may seem to be running still, if another gateway has yet to report its end.
        pause = 0.0 if previous.finished_at is None else turn.arrived_at - previous.finished_at
        (self._first if previous.is_first else self._later).add(previous.tokens, pause)

    def remember(self, turn: Turn) -> None:
        """Takes in a turn that is starting."""
        if len(turn.hashes) > turn.static:
            turn.anchor = _anchor(turn)
            self._last_turns.pop(turn.hashes[turn.anchor], None)
            self._last_turns[turn.hashes[turn.anchor]] = turn
            if len(self._last_turns) > MAX_REMEMBERED:
                self._last_turns.popitem(last=False)

    def finish(self, turn: Turn) -> float:
        """Counts a finished turn, and returns the seconds for which to hold its room."""
        pauses = self._first if turn.is_first else self._later
        pauses.turns += 1
        pauses.finished += turn.tokens
        return 0.0 if turn.is_continued or turn.anchor < 0 else pauses.hold_seconds

    def learn(self, miss_seconds: float, now: float) -> None:
        """`miss_seconds` is what it would cost to prefill an endpoint's whole cache again."""
        decay = 0.5 ** (max(0.0, now - self._learned_at) / HALF_LIFE_SECONDS)
        self._learned_at = now
        both = self._first, self._later
        for pauses in both:
            pauses.learn(miss_seconds, decay)
        longest = max(each.hold_seconds for each in both)
        for pauses in both:
            if pauses.turns < FEW_TURNS:
                pauses.hold_seconds = min(2 * longest, MAX_PAUSE_SECONDS)
        held = sum(each.finished for each in both if each.hold_seconds)
        self.held_share = held and held / sum(each.finished for each in both)


def _anchor(turn: Turn) -> int:
    """The last segment before the part of a prompt that its next turn may rewrite."""
    rewritten = REWRITTEN_SHARE * sum(turn.sizes[turn.static :])
    anchor = len(turn.sizes) - 1
    while turn.sizes[anchor] < rewritten:
        rewritten -= turn.sizes[anchor]
        anchor -= 1
    return anchor
