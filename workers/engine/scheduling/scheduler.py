"""Decide what each step computes: continuous batching, chunked prefill, drafts and preemption."""

from collections.abc import Callable, Container

import numpy as np

from ace_kernels import Chunk
from ace_kernels.sampling.top_k_top_p import Logits
from workers.engine.cache.prefix_cache import KVAllocation, PrefixCache, Tokens
from workers.engine.errors import RequestError
from workers.engine.sampling.sampler import SampledToken
from workers.engine.scheduling.admission import Admission
from workers.engine.scheduling.config import SchedulerConfig, chunk_sizes
from workers.engine.scheduling.logits_cache import LogitsCache
from workers.engine.scheduling.queue import WaitingQueue
from workers.engine.scheduling.sequence import FinishReason, Sequence
from workers.engine.scheduling.shares import Shares
from workers.engine.scheduling.step import SequenceResult, Step

_CONTINUATION_TOKENS = 256  # read from the tree at a time
_PLACEHOLDER = np.zeros(1, np.int32)  # stands for the token that the running step will sample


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
        self._max_draft_tokens = config.max_draft_tokens if cache.can_rewind else 0
        self._loading: set[Sequence] = set()  # running sequences whose prefix is being fetched
        self._failed: set[Sequence] = set()  # running sequences whose KV must not be cached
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
        if sequence.reuse.session and not first:
            self._cache.retention.begin_turn(sequence.reuse.session)

    def first_token_from_cache(self, sequence: Sequence) -> SampledToken | None:
        """Samples the first token of a fully cached prompt, so that it can be sent at once."""
        has_room = len(self.waiting) == 1 and self._admission.has_place
        if not has_room or sequence.parent or sequence.reuse.pin:
            return None
        logits = self._logits_cache.get(sequence)
        if logits is None:
            return None
        if not self._cache.has_whole(sequence.tokens, sequence.reuse):
            return None
        sequence.cached_tokens = min(sequence.length, sequence.reuse.max_cached)
        sequence.first_token = sequence.sampler.sampled(logits)
        return None if sequence.first_token_is_last else sequence.first_token

    def end(self, sequence: Sequence, *, failed: bool = False) -> None:
        """Marks a sequence as ended. Its KV stays cached, unless the model `failed` on it."""
        sequence.ended = True
        self.waiting.discard(sequence)
        if failed and sequence in self.running:
            self._failed.add(sequence)
        for fork in reversed(_take_forks(sequence)):
            self.waiting.requeue(fork)

    def schedule(self) -> Step:
        """Plans the next step while none runs. A fully cached prompt gets no chunk."""
        self.waiting.steps += 1
        self._free_ended(busy=())
        self._start_loaded()
        self._make_room()
        self._admission.run()
        stalled = self._make_room()
        idle = self._loading | stalled
        active = [sequence for sequence in self.running if sequence not in idle]
        pending = [sequence.pending for sequence in active]
        flows = [sequence.flow for sequence in active]
        sizes = chunk_sizes(pending, flows, self._config.max_prefill_tokens)
        # Beside a prefill, the step has no idle arithmetic for drafts to use.
        break_even = self._config.break_even(sum(sizes))
        chunks = {
            sequence: self._chunk(sequence, size, break_even)
            for sequence, size in zip(active, sizes, strict=True)
            if size
        }
        return Step(self._cache.take_copies(), chunks)

    def schedule_ahead(self, step: Step) -> Step | None:
        """Plans the next step while `step` runs, if both are pure decode steps."""
        if not self._cache.can_rewind:
            return None
        self._free_ended(busy=step.chunks)
        if self._admission.may_admit():
            return None
        break_even, chunks = self._config.break_even(len(self.running)), {}
        for sequence, allocation in self.running.items():
            chunk = step.chunks.get(sequence)
            if not (
                chunk and sequence.num_output_tokens and len(chunk.tokens) == chunk.logits == 1
            ):
                return None
            if sequence.ended or chunk.end + 1 == sequence.max_length:
                continue
            if len(self._draft(sequence, break_even)) or not allocation.grow(chunk.end + 1):
                return None
            chunks[sequence] = self._cache.chunk(allocation, _PLACEHOLDER, chunk.end, 1)
        self.waiting.steps += 1
        return Step(self._cache.take_copies(), chunks) if chunks else None

    def append(self, sequence: Sequence, sampled: SampledToken) -> FinishReason | None:
        self.generated_tokens += 1
        if reason := sequence.append(sampled):
            self.end(sequence)
        elif self._max_draft_tokens:
            sequence.proposer.observe(sequence.tokens)
        return reason

    def advance(self, sequence: Sequence, result: SequenceResult) -> None:
        """Records computed tokens. Append the sampled ones first: accepted drafts have KV."""
        self.accepted_tokens += len(result.samples[1:])
        sequence.num_computed_tokens = result.num_computed_tokens
        self.running[sequence].advance(sequence.tokens[: sequence.num_computed_tokens])

    def prompt_done(self, sequence: Sequence, logits: Logits) -> list[Sequence]:
        """Caches the prompt and forks it. Returns the sequences that sample from its logits."""
        allocation = self.running[sequence]
        self._cache.prompt_done(allocation, sequence.tokens)
        if logits is not sequence.first_logits:
            self._logits_cache.put(sequence, logits)
        sequence.first_logits = None
        forks = _take_forks(sequence)
        for fork in forks:
            fork.in_stats = True
            forked = self._admission.has_place and self._cache.fork(allocation, sequence.length)
            if forked:
                self.running[fork], fork.num_computed_tokens = forked, sequence.length
            else:
                self.waiting.requeue(fork)
        return [sequence, *forks]

    def _free_ended(self, busy: Container[Sequence]) -> None:
        for sequence in [each for each in self.running if each.ended and each not in busy]:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        allocation = self.running.pop(sequence)
        if sequence in self._loading or sequence in self._failed:
            self._cache.release(allocation)
        else:
            self._cache.finish(allocation, sequence.tokens[: sequence.num_computed_tokens])
        self._loading.discard(sequence)
        self._failed.discard(sequence)

    def _make_room(self) -> set[Sequence]:
        """Grows each allocation. When pages run out, whoever holds the most places loses one.

        Returns the sequences that skip this step, because a fetch holds the pages they need.
        """
        stalled = set()
        for sequence, allocation in list(self.running.items()):
            if sequence in self._loading:
                continue
            while sequence in self.running and not allocation.grow(sequence.length):
                if self._cache.is_fetching:
                    stalled.add(sequence)
                    break
                self._preempt(Shares(self.running).newest_of_largest())
        return stalled

    def _preempt(self, sequence: Sequence) -> None:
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
        sequence.num_computed_tokens, sequence.first_logits = 0, logits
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
        sequence.num_computed_tokens = self.running[sequence].length
        if not sequence.in_stats:
            sequence.in_stats = True
            sequence.cached_tokens = min(sequence.num_computed_tokens, sequence.reuse.max_cached)
            if not sequence.reuse.pin:  # Warming a pin is nobody's miss.
                self.prompt_tokens += sequence.prompt_tokens
                self.cached_tokens += sequence.cached_tokens

    def _chunk(self, sequence: Sequence, size: int, break_even: float) -> Chunk:
        allocation, start = self.running[sequence], sequence.num_computed_tokens
        if sequence.num_output_tokens and sequence.pending == 1:
            draft = self._draft(sequence, break_even)
            if len(draft) and allocation.grow(sequence.length + len(draft)):
                draft = draft[: allocation.stop_at(start) - sequence.length]
                self.drafted_tokens += len(draft)
                tokens = np.concatenate([sequence.tokens[start:], draft])
                return self._cache.chunk(allocation, tokens, start, len(tokens))
        end = min(start + size, allocation.stop_at(start))
        wants_logits = end == sequence.length
        return self._cache.chunk(allocation, sequence.tokens[start:end], start, int(wants_logits))

    def _draft(self, sequence: Sequence, break_even: float) -> Tokens:
        proposer, tokens = sequence.proposer, sequence.tokens
        if self._max_draft_tokens and sequence.keeps_prompt and proposer.needs_tree_lookup:
            after = self._cache.continuation(self.running[sequence], tokens, _CONTINUATION_TOKENS)
            proposer.follow(after, sequence.num_output_tokens)
        room = sequence.max_length - sequence.length - 1
        return proposer.draft(min(self._max_draft_tokens, room), break_even)


def _take_forks(sequence: Sequence) -> list[Sequence]:
    forks, sequence.forks = sequence.forks, []
    return [fork for fork in forks if not fork.ended]


def _no_room(sequence: Sequence) -> RequestError:
    return RequestError(
        f"{sequence.length} tokens do not fit in this engine's KV pool beside its pins; "
        "shorten the request, remove a pin or raise --kv-tokens.",
        code="context_length_exceeded",
    )
