"""A naive engine: it drives a tree, and keeps its own flat account of what every slot holds."""

from collections import deque

import numpy as np

from radix_cache import Evict, Full, Insert, Prefix, RadixTree, State, Tier
from radix_cache.events import apply


class Model:
    """A slot's content is the namespace and the ids that its element depends on."""

    def __init__(self, components, page_size=1, bigram=False, **options):
        self.components = {component.name: component for component in components}
        self.page_size, self.overlap = page_size, int(bigram)
        self.options = {"page_size": page_size, "bigram": bigram, **options}
        self.memory = {(name, tier): {} for name in self.components for tier in Tier}
        self.now = 0.0
        self.start()

    def start(self):
        self.mirror = {}
        self.tree = RadixTree(
            *self.components.values(),
            on_event=lambda event: apply(self.mirror, event),
            **self.options,
        )
        self.free = {name: list(range(c.capacity)) for name, c in self.components.items()}
        self.cached = {name: {} for name in self.components}  # content -> device slot
        self.transfers = deque()

    def content(self, namespace, ids, element):
        """Equal for two elements only if all agrees up to the end of their page."""
        page_end = element - element % self.page_size + self.page_size
        return namespace, element, tuple(ids[: page_end + self.overlap])

    def whole_pages(self, ids):
        return max(0, len(ids) - self.overlap) // self.page_size * self.page_size

    def elements(self, name, length):
        """The last element of each slot's group."""
        ratio = getattr(self.components[name], "ratio", 1)
        return range(ratio - 1, length, ratio)

    def needed(self, name, length):
        component = self.components[name]
        if isinstance(component, Full) or length == 0:
            return self.elements(name, length)
        if isinstance(component, State):
            return [length - 1]
        return range(max(0, length - component.window) // self.page_size * self.page_size, length)

    def longest_usable(self, namespace, ids, resident):
        return max(
            length
            for length in range(0, self.whole_pages(ids) + 1, self.page_size)
            if all(
                self.content(namespace, ids, element) in resident[name]
                for name in self.components
                for element in self.needed(name, length)
            )
        )

    def resident(self, tier):
        """What the tree says it has in `tier` or faster, read from the memory that it names."""
        tiers = list(Tier)[: list(Tier).index(tier) + 1]
        found = {name: set() for name in self.components}
        for name in self.components:
            for each in tiers:
                if each is Tier.DEVICE or getattr(self.components[name], each):
                    index = self.tree.pool(name, each).index
                    for node in self.tree.nodes():
                        if entry := node.entries[index]:
                            found[name] |= {self.memory[name, each].get(s) for s in entry.slots}
        return found

    def take(self, name, count):
        taken, self.free[name] = self.free[name][:count], self.free[name][count:]
        return np.array(taken, np.int64)

    def give_back(self, freed):
        for name in self.components:
            self.uncache(name, freed[name])
            self.free[name] += freed[name].tolist()

    def uncache(self, name, slots):
        gone = set(slots.tolist())
        self.cached[name] = {c: s for c, s in self.cached[name].items() if s not in gone}

    def evicted(self, result):
        self.give_back(result.freed)
        if result.transfer:
            self.transfers.append(result.transfer)
            for copy in result.transfer.copies:
                if copy.source is Tier.DEVICE:
                    self.uncache(copy.component, copy.source_slots)

    def make_room(self, wanted):
        for name, count in wanted.items():
            if (short := count - len(self.free[name])) > 0:
                self.evicted(self.tree.evict(Evict(short, self.now, name)))
            while count > len(self.free[name]) and self.transfers:
                self.finish()
        return all(count <= len(self.free[name]) for name, count in wanted.items())

    def insert(self, namespace, ids, counts, lease=None, **hints):
        """Compute the last `counts[name]` slots of each component, and hand them over."""
        length = max(0, len(ids) - self.overlap)
        slots, duplicates = {}, {name: [] for name in self.components}
        for name, count in counts.items():
            slots[name] = self.take(name, count)
            elements = self.elements(name, length)
            earlier, elements = elements[: len(elements) - count], elements[len(elements) - count :]
            first = earlier[-1] + 1 if earlier else 0
            for element, slot in zip(elements, slots[name].tolist(), strict=True):
                content = self.content(namespace, ids, element)
                self.memory[name, Tier.DEVICE][slot] = content
                whole = element < self.whole_pages(ids) and (
                    isinstance(self.components[name], State)
                    or element - element % self.page_size >= first
                )
                if whole and content not in self.cached[name]:
                    self.cached[name][content] = slot
                else:
                    duplicates[name].append(slot)
        result = self.tree.insert(Insert(Prefix(ids, namespace), slots, self.now, lease, **hints))
        assert {name: result.duplicates[name].tolist() for name in duplicates} == duplicates
        self.give_back(result.duplicates)

    def finish(self, failing=None):
        """Make the oldest transfer's copies. The one at position `failing` writes rubbish."""
        transfer = self.transfers.popleft()
        failed = [copy for at, copy in enumerate(transfer.copies) if at == failing]
        for copy in transfer.copies:
            source = self.memory[copy.component, copy.source]
            target = self.memory[copy.component, copy.target]
            for here, there in zip(copy.source_slots, copy.target_slots, strict=True):
                target[there] = None if copy in failed else source[here]
        freed = self.tree.finish(transfer, self.now, failed)
        for copy in transfer.copies:
            if copy.target is Tier.DEVICE and not copy.spoiled:
                for slot in copy.target_slots.tolist():
                    content = self.memory[copy.component, Tier.DEVICE][slot]
                    assert content is not None, "rubbish was loaded as if it were sound"
                    self.cached[copy.component].setdefault(content, slot)
        self.give_back(freed)

    def check_lease(self, lease, namespace, ids):
        for name in self.components:
            memory = self.memory[name, Tier.DEVICE]
            due = [self.content(namespace, ids, at) for at in self.needed(name, lease.length)]
            assert [memory[slot] for slot in self.tree.slots(lease, name)] == due

    def check(self):
        self.tree.audit(self.free)
        assert self.mirror == {row.node_id: row for row in self.tree.snapshot()}
        on_device = self.resident(Tier.DEVICE)
        assert on_device == {name: set(cached) for name, cached in self.cached.items()}
