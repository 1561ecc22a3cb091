"""A tree together with its free slots, for tests of one short scenario."""

import numpy as np

from radix_cache import Evict, Insert, Prefix, RadixTree, State, Tier


def ids(start, count):
    return list(range(start, start + count))


class Cache:
    def __init__(self, *components, **options):
        self.events = []
        self.tree = RadixTree(*components, on_event=self.events.append, **options)
        self.components = components
        self.free = {each.name: list(range(each.capacity)) for each in components}
        self.now = 0.0

    def take(self, name, count):
        if (short := count - len(self.free[name])) > 0:
            self.settle(self.tree.evict(Evict(short, self.now, name)))
        return np.array([self.free[name].pop() for _ in range(count)], np.int64)

    def give_back(self, freed):
        for name, free in self.free.items():
            free += freed[name].tolist()

    def settle(self, evicted):
        self.give_back(evicted.freed)
        if evicted.transfer:
            self.give_back(self.tree.finish(evicted.transfer, self.now))

    def evict(self, amount, component="full", **options):
        self.settle(self.tree.evict(Evict(amount, self.now, component, **options)))

    def serve(self, key, namespace="", **hints):
        """One whole request, a second after the last. Returns how much of it was cached."""
        self.now += 1
        prefix = Prefix(key, namespace)
        lease = self.tree.acquire(prefix, self.now)
        cached = lease.length
        slots = {
            each.name: self.take(each.name, 1 if isinstance(each, State) else len(key) - cached)
            for each in self.components
        }
        self.give_back(self.tree.insert(Insert(prefix, slots, self.now, lease, **hints)).duplicates)
        self.tree.release(lease, self.now)
        return cached

    def cached(self, key, tier=Tier.DEVICE, namespace=""):
        return self.tree.match(Prefix(key, namespace), tier).length

    def audit(self):
        self.tree.audit(self.free)
