"""Decide who runs in each step: continuous batching, with admission and preemption."""

from collections.abc import Callable, Container

from ace_kernels import Chunk
from ace_kernels.sampling import Logits
from workers.engine.cache.prefix_cache import KVAllocation, PrefixCache
from workers.engine.errors import RequestError
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.admission import Admission
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.logits_cache import LogitsCache
from workers.engine.scheduling.planner import Planner
from workers.engine.scheduling.queue import WaitingQueue
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.scheduling.shares import Shares
from workers.engine.scheduling.step import SequenceResult, Step


class _StepIsRunningError(Exception):
    """Someone must be preempted, which has to wait until no step is using their pages."""


class Scheduler:
    """Plans steps. A sequence may end at any time, but keeps its KV while a step may write it."""

    def __init__(
        self,
        cache: PrefixCache,
        config: SchedulerConfig,
        refuse: Callable[[Sequence, RequestError], None],
    ) -> None:
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, KVAllocation] = {}  # oldest first
        self.prompt_tokens = self.cached_tokens = 0  # of every request admitted so far
        self.generated_tokens = self.drafted_tokens = self.accepted_tokens = self.preemptions = 0
        self._refuse = refuse
        self._cache = cache
        self._config = config
        self._planner = Planner(cache, config)
        self._is_ahead = False  # whether a step is running beside the one being planned
        self._loading: set[Sequence] = set()  # running sequences whose prefix is being fetched
        self._failed: set[Sequence] = set()  # running sequences whose KV must not be cached
        self._first_logits: dict[Sequence, Logits] = {}  # of admitted prompts that were seen before
        self._logits_cache = LogitsCache()
        self._admission = Admission(
            cache,
            self.waiting,
            self.running,
            config.max_running,
            try_admit=self._try_admit,
            preempt=self._preempt,
        )

    def add(self, sequence: Sequence) -> None:
        self._cache.check(sequence.tokens, sequence.reuse)
        room = self._cache.room_for(sequence.tokens, sequence.reuse)
        if sequence.length > room:
            raise _no_room(sequence)
        sequence.max_length = min(sequence.max_length, room + 1)  # the last token needs no KV
        first = sequence.parent
        if first and not (first.num_output_tokens or first.ended):
            first.forks.append(sequence)
            return
        if len(self.waiting) >= self._config.max_waiting:
            message = f"{len(self.waiting)} requests are waiting for this engine; try again soon."
            error = RequestError(message, status=429, code="queue_full")
            refused = self.waiting.to_refuse(sequence)
            if refused is sequence:
                raise error
            self._refuse(refused, error)
        self.waiting.add(sequence)
        sequence.in_stats = bool(first and first.num_output_tokens)
        if sequence.reuse.session and not first:
            self._cache.retention.begin_turn(sequence.reuse.session)

    def first_token_from_cache(self, sequence: Sequence) -> SampledToken | None:
        """Samples the first token of a fully cached prompt on arrival, without waiting for a step.

        A token that would end the reply is left until admission, which records the hit.
        """
        has_room = len(self.waiting) == 1 and self._admission.has_place
        may_end = sequence.max_length == sequence.length + 1 or sequence.sampler.rules.masked
        if not has_room or may_end or sequence.parent or sequence.reuse.pin:
            return None
        logits = self._logits_cache.get(sequence)
        if logits is None or not self._cache.has_whole(sequence.tokens, sequence.reuse):
            return None
        sequence.cached_tokens = min(sequence.length, sequence.reuse.max_cached)
        sampled = sequence.sample_from(logits)
        return None if sampled is None or sequence.stops_at(sampled) else sampled

    def end(self, sequence: Sequence, *, failed: bool = False) -> None:
        """Marks a sequence as ended. Its KV stays cached, unless the model `failed` on it."""
        sequence.ended = True
        self.waiting.discard(sequence)
        if failed and sequence in self.running:
            self._failed.add(sequence)
        for fork in reversed(_take_forks(sequence)):
            self.waiting.requeue(fork)

    def schedule(self, running: Step | None) -> Step | None:
        """Plans the next step. None if it has nothing to compute, or must wait for `running`."""
        self._free_ended(busy=running.chunks if running else ())
        waits_for_prompts = not self._config.plans_beside_prefill
        if running and waits_for_prompts and (running.has_prefill or self._admission.may_admit()):
            return None
        self._is_ahead = running is not None
        self._start_loaded()
        try:
            active, admissions = self._make_room(), (self.waiting.admissions, self.preemptions)
            self._admission.run()
            if admissions != (self.waiting.admissions, self.preemptions):
                active = self._make_room()
        except _StepIsRunningError:
            return None
        step = self._planner.plan(active, ahead=self._is_ahead)
        self.waiting.steps += bool(step or not running)
        return step

    def take_repeats(self) -> dict[Sequence, Logits]:
        """The admitted prompts that need no chunk, since their KV and last logits are cached."""
        ready = [each for each in self._first_logits if each not in self._loading]
        repeats = {each: self._first_logits.pop(each) for each in ready}
        return {each: repeats[each] for each in ready if each.num_computed_tokens == each.length}

    def append(self, sequence: Sequence, sampled: SampledToken) -> FinishReason | None:
        self.generated_tokens += 1
        if reason := sequence.append(sampled):
            self.end(sequence)
        else:
            self._planner.observe(sequence, len(self.running))
        return reason

    def advance(self, sequence: Sequence, chunk: Chunk, result: SequenceResult) -> None:
        """Records computed tokens. Append the sampled ones first: accepted drafts have KV."""
        if chunk.logits > 1 and result.samples:
            self.drafted_tokens += chunk.logits - 1
            self.accepted_tokens += len(result.samples) - 1
        if result.as_expected:
            sequence.num_computed_tokens = result.num_computed_tokens
        else:
            sequence.resume_at(result.num_computed_tokens)
        allocation = self.running[sequence]
        if allocation.has_upkeep:
            allocation.advance(sequence.computed_tokens)

    def skip(self, sequence: Sequence) -> None:
        """Records that the sequence's chunk was void."""
        self.running[sequence].take_back(sequence.num_computed_tokens)

    def prompt_done(self, sequence: Sequence, logits: Logits) -> list[Sequence]:
        """Caches the prompt and forks it. Returns the forks, which sample from its logits too."""
        allocation = self.running[sequence]
        self._cache.prompt_done(allocation, sequence.tokens)
        if allocation.length < sequence.length:
            self._logits_cache.put(sequence, logits)
        forks = _take_forks(sequence)
        for fork in forks:
            fork.in_stats = True
            forked = self._admission.has_place and self._cache.fork(allocation, sequence.length)
            if forked:
                self.running[fork] = forked
                fork.resume_at(sequence.length)
            else:
                self.waiting.requeue(fork)
        return forks

    def _free_ended(self, busy: Container[Sequence]) -> None:
        for sequence in [each for each in self.running if each.ended and each not in busy]:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        allocation = self.running.pop(sequence)
        if sequence in self._loading or sequence in self._failed:
            self._cache.release(allocation)
        else:
            self._cache.finish(allocation, sequence.computed_tokens)
        self._loading.discard(sequence)
        self._failed.discard(sequence)
        self._first_logits.pop(sequence, None)

    def _make_room(self) -> dict[Sequence, KVAllocation]:
        """Grows each allocation. When pages run out, whoever holds the most places loses one.

        Returns the sequences that can run. One skips this step if a fetch holds the pages it needs.
        """
        active = {}
        for sequence, allocation in list(self.running.items()):
            length = sequence.scheduled_length
            if sequence.ended or length == sequence.max_length or sequence in self._loading:
                continue
            while sequence in self.running:
                if allocation.grow(length):
                    active[sequence] = allocation
                    break
                if self._cache.is_fetching:
                    break
                self._preempt(victim := Shares(self.running).newest_of_largest())
                active.pop(victim, None)
        return active

    def _preempt(self, sequence: Sequence) -> None:
        if self._is_ahead:
            raise _StepIsRunningError
        self.preemptions += 1
        self._free(sequence)
        self.waiting.requeue(sequence)

    def _try_admit(self, sequence: Sequence) -> bool:
        """False if the sequence goes on waiting. One that can never fit is refused."""
        logits = self._logits_cache.get(sequence)
        allocation = self._cache.allocate(
            sequence.tokens,
            sequence.reuse,
            spare_pages=len(self.running),  # one each, or a preemption would soon follow
            whole=logits is not None,
        )
        if allocation is None:
            if not self.running and not self._cache.is_fetching:
                self._refuse(sequence, _no_room(sequence))
            return sequence.ended
        self.waiting.admit(sequence)
        self.running[sequence] = allocation
        sequence.resume_at(0)
        if logits is not None:
            self._first_logits[sequence] = logits
        if self._cache.ready(allocation):
            self._start(sequence)
        else:
            self._loading.add(sequence)
        return True

    def _start_loaded(self) -> None:
        for sequence in [each for each in self._loading if self._cache.ready(self.running[each])]:
            self._loading.remove(sequence)
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        allocation = self.running[sequence]
        sequence.resume_at(allocation.length)
        if sequence.in_stats:
            return
        sequence.in_stats = True
        sequence.cached_tokens = min(allocation.length, sequence.reuse.max_cached)
        if not sequence.reuse.pin:  # Warming a pin is nobody's miss.
            self.prompt_tokens += sequence.prompt_tokens
            self.cached_tokens += sequence.cached_tokens
        if sequence.num_output_tokens and allocation.length == sequence.prompt_tokens:
            self._cache.prompt_done(allocation, sequence.tokens[:-1])  # It was answered on arrival.


def _take_forks(sequence: Sequence) -> list[Sequence]:
    forks, sequence.forks = sequence.forks, []
    return [fork for fork in forks if not fork.ended]


def _no_room(sequence: Sequence) -> RequestError:
    return RequestError(
        f"{sequence.length} tokens do not fit in this engine's KV pool beside its pins; "
        "shorten the request, remove a pin or raise --kv-tokens.",
        code="context_length_exceeded",
    )
