"""Give each running sequence its chunk of a step: a part of its prompt, or a token and a draft."""

from collections.abc import Mapping

from ace_kernels import Chunk
from workers.engine.cache.prefix_cache import KVAllocation, PrefixCache, Tokens
from workers.engine.scheduling.config import SchedulerConfig, chunk_sizes
from workers.engine.scheduling.sequence import Sequence
from workers.engine.scheduling.step import Step

_CONTINUATION_TOKENS = 256  # read from the tree at a time
# A draft is better once the running step's tokens are known. That is worth the device's idle time
# if at least one sequence in this many drafts.
_SEQUENCES_PER_DRAFT = 8
# A large batch drafts only from long matches, so it searches for them less often.
_SEQUENCES_PER_SEARCH = 16


class Planner:
    def __init__(self, cache: PrefixCache, config: SchedulerConfig) -> None:
        self._cache = cache
        self._config = config
        self._max_draft_tokens = config.max_draft_tokens if cache.can_rewind else 0

    def plan(self, active: Mapping[Sequence, KVAllocation], *, ahead: bool) -> Step | None:
        """Each sequence has room for its next token. `ahead`: the step before is still running."""
        pending = [sequence.pending for sequence in active]
        flows = [sequence.flow for sequence in active]
        sizes = chunk_sizes(pending, flows, self._config.max_prefill_tokens)
        spare_rows = self._config.max_rows_with_drafts - sum(sizes)
        drafts = self._drafts(active, sum(sizes)) if spare_rows > 0 else {}
        if ahead and len(drafts) * _SEQUENCES_PER_DRAFT >= len(active):
            return None

        chunks, draws, follows, has_prefill = {}, {}, set(), False
        for (sequence, allocation), size in zip(active.items(), sizes, strict=True):
            start = sequence.num_scheduled_tokens
            is_following = start > sequence.num_computed_tokens
            if not size or (is_following and not allocation.can_follow(start, start + size)):
                continue
            draft = drafts[sequence][:spare_rows] if sequence in drafts else None
            chunk = chunks[sequence] = self._chunk(sequence, allocation, size, draft)
            if chunk.logits:
                draws[sequence] = sequence.draw(chunk)
                spare_rows -= chunk.logits - 1
            if is_following:
                follows.add(sequence)
            has_prefill |= size > 1 or not chunk.logits or start < sequence.prompt_tokens
        if not chunks:
            return None
        return Step(self._cache.take_copies(), chunks, draws, follows, has_prefill)

    def observe(self, sequence: Sequence, batch_size: int) -> None:
        """Call it after every output token."""
        if self._max_draft_tokens:
            search = sequence.length % (1 + batch_size // _SEQUENCES_PER_SEARCH) == 0
            if search or sequence.proposer.has_proposal:
                sequence.proposer.observe(sequence.tokens, search=search)

    def _chunk(
        self, sequence: Sequence, allocation: KVAllocation, size: int, draft: Tokens | None
    ) -> Chunk:
        start, length = sequence.num_scheduled_tokens, sequence.scheduled_length
        if draft is not None and len(draft) and allocation.grow(length + len(draft)):
            tokens = sequence.schedule(length, draft[: allocation.stop_at(start) - length])
            return self._cache.chunk(allocation, tokens, start, len(tokens))
        end = min(start + size, allocation.stop_at(start))
        return self._cache.chunk(allocation, sequence.schedule(end), start, int(end == length))

    def _drafts(self, active: Mapping[Sequence, KVAllocation], rows: int) -> dict[Sequence, Tokens]:
        """For each sequence that expects tokens, those beyond what the running step gives it."""
        if not self._max_draft_tokens:
            return {}
        # Beside a prefill, the step has no idle arithmetic for drafts to use.
        break_even, drafts = self._config.break_even(rows), {}
        for sequence, allocation in active.items():
            if sequence.pending != 1 or not sequence.num_output_tokens:
                continue
            proposer = sequence.proposer
            if proposer.needs_tree_lookup and sequence.keeps_prompt:
                after = self._cache.continuation(allocation, sequence.tokens, _CONTINUATION_TOKENS)
                proposer.follow(after, sequence.num_output_tokens)
            unknown = sequence.scheduled_length - sequence.length
            most = min(self._max_draft_tokens, sequence.max_length - sequence.scheduled_length - 1)
            expected = proposer.draft(unknown + most, break_even)
            if len(expected) or unknown > 1:
                drafts[sequence] = expected[unknown:]
        return drafts
