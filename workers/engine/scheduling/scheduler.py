"""Decide what each step computes: continuous batching, chunked prefill, drafts and preemption."""

from collections.abc import Callable, Container

import numpy as np

from ace_kernels import Chunk
from workers.engine.cache.prefix_cache import Claim, PrefixCache, Tokens
from workers.engine.errors import RequestError
from workers.engine.sampling.sampler import Pick
from workers.engine.sampling.top_k_top_p import Logits
from workers.engine.scheduling.bursts import awaits_shared_prefix
from workers.engine.scheduling.limits import Limits, chunk_sizes
from workers.engine.scheduling.queue import Queue
from workers.engine.scheduling.repeats import Repeats
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.scheduling.step import Progress, Step

_CONTINUATION_TOKENS = 256  # read from the tree at a time
_UNKNOWN = np.zeros(1, np.int32)  # stands for a token that the running step has yet to pick


class Scheduler:
    """A sequence may end at any time, but keeps its claim while a step may write to it."""

    def __init__(
        self, cache: PrefixCache, limits: Limits, refuse: Callable[[Sequence, RequestError], None]
    ) -> None:
        self.waiting = Queue(limits.waiting)
        self.running: dict[Sequence, Claim] = {}  # oldest first
        self.prompt_tokens = self.cached_tokens = 0  # of every request admitted so far
        self.generated_tokens = self.drafted_tokens = self.accepted_tokens = self.preemptions = 0
        self._refuse = refuse
        self._cache = cache
        self._limits = limits
        self._most_drafted = limits.draft_tokens if cache.can_rewind else 0
        self._loading: set[Sequence] = set()  # running, but their prefix is still on its way
        self._spoiled: set[Sequence] = set()  # running, but their KV is not to be trusted
        self._repeats = Repeats()

    def add(self, sequence: Sequence) -> None:
        self._cache.check(sequence.tokens, sequence.scope)
        if sequence.length > (room := self._cache.room_for(sequence.tokens, sequence.scope)):
            raise _no_room(sequence)  # now: in the queue, it would hold up all behind it
        sequence.longest = min(sequence.longest, room + 1)  # the last token needs no KV
        first = sequence.twin_of
        if first and not (first.replied or first.ended):
            first.twins.append(sequence)
        else:
            self.waiting.add(sequence)

    def foresee(self, sequence: Sequence) -> Pick | None:
        """The first token of a wholly cached repeat, to send now. Admission then goes as usual."""
        has_room = len(self.waiting) == 1 and len(self.running) < self._limits.running
        if not has_room or sequence.twin_of or sequence.scope.pin:
            return None
        if (logits := self._repeats.recall(sequence)) is None:
            return None
        if not self._cache.has_whole(sequence.tokens, sequence.scope):
            return None
        sequence.cached_tokens = min(sequence.length, sequence.scope.most_cached)
        sequence.first_pick = sequence.sampler.pick(logits)
        return None if sequence.ends_at_once else sequence.first_pick

    def end(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """Unless the model failed on it, what it computed stays in the cache."""
        sequence.ended = True
        self.waiting.discard(sequence)
        if spoiled and sequence in self.running:
            self._spoiled.add(sequence)
        for twin in reversed(_take_twins(sequence)):
            self.waiting.put_back(twin)

    def schedule(self) -> Step:
        """The next step, while none runs. An exact repeat is left with nothing pending."""
        self.waiting.steps += 1
        self._sweep(busy=())
        self._start_loaded()
        self._make_room()
        self._admit()
        stalled = self._make_room()
        idle = self._loading | stalled
        active = [sequence for sequence in self.running if sequence not in idle]
        pending = [sequence.pending for sequence in active]
        sizes = chunk_sizes(pending, self._limits.prefill_tokens)
        # Beside a prefill, the step has no idle arithmetic for drafts to use.
        break_even = self._limits.break_even(sum(sizes))
        chunks = {
            sequence: self._chunk(sequence, size, break_even)
            for sequence, size in zip(active, sizes, strict=True)
            if size
        }
        return Step(self._cache.take_copies(), chunks)

    def schedule_ahead(self, step: Step) -> Step | None:
        """While `step` runs, the one after it, if that too can only be a token for everyone."""
        if not self._cache.can_rewind:
            return None
        self._sweep(busy=step.chunks)
        if len(self.waiting) and len(self.running) < self._limits.running:
            return None
        break_even, chunks = self._limits.break_even(len(self.running)), {}
        for sequence, claim in self.running.items():
            chunk = step.chunks.get(sequence)
            if not (chunk and sequence.replied and len(chunk.tokens) == chunk.logits == 1):
                return None
            if sequence.ended or chunk.end + 1 == sequence.longest:
                continue
            if len(self._draft(sequence, break_even)) or not self._cache.grow(claim, chunk.end + 1):
                return None
            chunks[sequence] = self._cache.chunk(claim, _UNKNOWN, chunk.end, 1)
        self.waiting.steps += 1
        return Step(self._cache.take_copies(), chunks) if chunks else None

    def append(self, sequence: Sequence, pick: Pick) -> FinishReason | None:
        self.generated_tokens += 1
        if reason := sequence.append(pick):
            self.end(sequence)
        elif self._most_drafted:
            sequence.drafter.observe(sequence.tokens)
        return reason

    def advance(self, sequence: Sequence, progress: Progress) -> None:
        """Call it after appending the picks: accepted drafts are among what was computed."""
        self.accepted_tokens += len(progress.picks[1:])
        sequence.computed = progress.computed
        self._cache.advance(self.running[sequence], sequence.tokens[: sequence.computed])

    def prompt_done(self, sequence: Sequence, logits: Logits) -> list[Sequence]:
        """Share the prompt. Returns all that now pick a first token from its logits."""
        claim = self.running[sequence]
        self._cache.prompt_done(claim, sequence.tokens)
        if logits is not sequence.first_logits:
            self._repeats.remember(sequence, logits)
        sequence.first_logits = None
        twins = _take_twins(sequence)
        for twin in twins:
            twin.counted = True
            has_room = len(self.running) < self._limits.running
            if has_room and (forked := self._cache.fork(claim, sequence.length)):
                self.running[twin], twin.computed = forked, sequence.length
            else:
                self.waiting.put_back(twin)
        return [sequence, *twins]

    def _sweep(self, busy: Container[Sequence]) -> None:
        for sequence in [each for each in self.running if each.ended and each not in busy]:
            self._let_go(sequence)

    def _let_go(self, sequence: Sequence) -> None:
        claim = self.running.pop(sequence)
        if sequence in self._loading or sequence in self._spoiled:
            self._cache.release(claim)
        else:
            self._cache.finish(claim, sequence.tokens[: sequence.computed])
        self._loading.discard(sequence)
        self._spoiled.discard(sequence)

    def _make_room(self) -> set[Sequence]:
        """When pages run out, the youngest request gives up its own, and resumes later.

        Returns those that sit this step out, until a load or a pull that holds pages is over.
        """
        stalled = set()
        for sequence, claim in list(self.running.items()):
            if sequence in self._loading:
                continue
            while sequence in self.running and not self._cache.grow(claim, sequence.length):
                if self._cache.moving:
                    stalled.add(sequence)
                    break
                youngest = next(reversed(self.running))
                self.preemptions += 1
                self._let_go(youngest)
                self.waiting.put_back(youngest)
        return stalled

    def _admit(self) -> None:
        if len(self.running) >= self._limits.running:
            return
        for sequence in self.waiting.ranked(lambda s: self._cache.reusable(s.tokens, s.scope)):
            if awaits_shared_prefix(sequence, self.running, self._cache):
                continue
            logits = self._repeats.recall(sequence)
            claim = self._cache.claim(
                sequence.tokens,
                sequence.scope,
                spare_pages=len(self.running),  # or the newcomer would soon be preempted
                whole=logits is not None,
            )
            if claim is None:
                if not self.running and not self._cache.moving:
                    self._refuse(sequence, _no_room(sequence))
                    continue
                return  # Nobody overtakes it now, so a long prompt cannot starve.
            self.waiting.discard(sequence)
            self.running[sequence] = claim
            sequence.computed, sequence.first_logits = 0, logits
            if self._cache.ready(claim):
                self._start(sequence)
            else:
                self._loading.add(sequence)
            if len(self.running) >= self._limits.running:
                return

    def _start_loaded(self) -> None:
        for sequence in [each for each in self._loading if self._cache.ready(self.running[each])]:
            self._loading.remove(sequence)
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        sequence.computed = self.running[sequence].length
        if not sequence.counted:
            sequence.counted = True
            sequence.cached_tokens = min(sequence.computed, sequence.scope.most_cached)
            if not sequence.scope.pin:  # Warming a pin is nobody's miss.
                self.prompt_tokens += sequence.prompt_tokens
                self.cached_tokens += sequence.cached_tokens

    def _chunk(self, sequence: Sequence, size: int, break_even: float) -> Chunk:
        claim, start = self.running[sequence], sequence.computed
        if sequence.replied and sequence.pending == 1:
            draft = self._draft(sequence, break_even)
            if len(draft) and self._cache.grow(claim, sequence.length + len(draft)):
                draft = draft[: self._cache.stop_at(claim, start) - sequence.length]
                self.drafted_tokens += len(draft)
                tokens = np.concatenate([sequence.tokens[start:], draft])
                return self._cache.chunk(claim, tokens, start, len(tokens))
        end = min(start + size, self._cache.stop_at(claim, start))
        wants_logits = end == sequence.length
        return self._cache.chunk(claim, sequence.tokens[start:end], start, int(wants_logits))

    def _draft(self, sequence: Sequence, break_even: float) -> Tokens:
        drafter, tokens = sequence.drafter, sequence.tokens
        if self._most_drafted and sequence.keeps_prompt and drafter.asks_the_tree:
            after = self._cache.continuation(self.running[sequence], tokens, _CONTINUATION_TOKENS)
            drafter.follow(after, sequence.replied)
        room = sequence.longest - sequence.length - 1
        return drafter.draft(min(self._most_drafted, room), break_even)


def _take_twins(sequence: Sequence) -> list[Sequence]:
    twins, sequence.twins = sequence.twins, []
    return [twin for twin in twins if not twin.ended]


def _no_room(sequence: Sequence) -> RequestError:
    return RequestError(
        f"{sequence.length} tokens do not fit in this engine's KV pool beside its pins; "
        "shorten the request, remove a pin or raise --kv-tokens.",
        code="context_length_exceeded",
    )
