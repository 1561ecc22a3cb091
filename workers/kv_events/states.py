"""The other groups of a hybrid model's layers: sliding windows and recurrent states.

The tree follows one group with full attention. A prompt can resume only at a block that every
other group holds too.
"""

from collections import Counter, defaultdict

from workers.kv_events.wire import STORED, BlockHash, KVEvent

_FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")


class States:
    def __init__(self) -> None:
        self._tree_group: int | None = None
        self._copies: defaultdict[int | None, Counter[BlockHash]] = defaultdict(Counter)

    def __len__(self) -> int:
        return sum(map(len, self._copies.values()))

    def is_for_tree(self, event: KVEvent) -> bool:
        """The tree takes the first group with full attention that stores a block."""
        is_full = event.type == STORED and event.kv_cache_spec_kind in _FULL_ATTENTION
        if self._tree_group is None and is_full:
            self._tree_group = event.group_idx
        return event.group_idx in (None, self._tree_group)

    def apply(self, event: KVEvent) -> list[BlockHash]:
        """Returns the blocks whose last copy it removed."""
        copies = self._copies[event.group_idx]
        if event.type == STORED:
            copies.update(event.block_hashes)
            return []
        copies.subtract(event.block_hashes)
        gone = [block for block in set(event.block_hashes) if copies[block] <= 0]
        for block in gone:
            del copies[block]
        return gone

    def can_resume_at(self, block: BlockHash) -> bool:
        return all(block in copies for copies in self._copies.values())

    def clear(self) -> None:
        self._copies.clear()
