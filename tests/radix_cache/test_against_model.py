"""Random histories over every mix of components, tiers, page sizes and key kinds."""

from itertools import combinations, product
from random import Random

import pytest

from radix_cache import POLICIES, Compressed, Evict, Full, PinRefused, Prefix, State, Tier, Window
from tests.radix_cache.model import Model

STEPS = 200
KINDS = ("full", "window", "state")
MIXES = [mix for count in (1, 2, 3) for mix in combinations(KINDS, count)]
MIXES += [("full", "compressed"), ("full", "window", "compressed", "by seven")]
TIERS = [(), ("host",), ("disk",), ("host", "disk")]


def component(kind, tiers, random):
    scale = {"state": 1, "compressed": 2, "by seven": 1}.get(kind, 6)
    sizes = {tier: random.randint(1, 10) * scale for tier in tiers}
    if kind in ("compressed", "by seven"):
        return Compressed(8 * scale, name=kind, ratio=7 if scale == 1 else 3, **sizes)
    if kind == "window":
        return Window(8 * scale, window=random.randint(1, 7), **sizes)
    return (Full if kind == "full" else State)(8 * scale, **sizes)


class History:
    """Each `do_` method is one step that an engine might take."""

    def __init__(self, model, random):
        self.model, self.random = model, random
        self.prompts = [("a", [])]
        self.leases = {}  # lease -> namespace, ids, and whether it has been ready
        self.pins = {}  # name -> namespace, ids, length, expiry

    @property
    def tree(self):
        return self.model.tree

    def more(self):
        return self.random.choices(range(3), k=self.random.randint(0, 7))

    def prompt(self):
        """An earlier prompt, or a head of one with a new ending."""
        namespace, ids = self.random.choice(self.prompts[-8:])
        if self.random.random() < 0.5:
            return namespace, ids
        head = ids[: self.random.randint(0, 18)]
        return self.random.choice([namespace] * 4 + ["a", "b"]), head + self.more()

    def insert(self, namespace, ids, lease=None):
        length = max(0, len(ids) - self.model.overlap)
        new = length - (lease.length if lease else 0)
        choices = {"full": [new, length], "window": [new, new, new // 2], "state": [0, 1, 1, 1]}
        for name in self.model.components.keys() - choices.keys():
            whole, leased = (len(self.model.elements(name, n)) for n in (length, length - new))
            choices[name] = [whole - leased, whole]
        counts = {
            name: min(length, self.random.choice(choices[name])) for name in self.model.components
        }
        if not self.model.make_room(counts):
            return False
        next_use = sorted(self.random.choices(range(50), k=length))
        self.model.insert(namespace, ids, counts, lease, next_use=next_use)
        self.prompts.append((namespace, ids))
        return True

    def do_insert(self):
        self.insert(*self.prompt())

    def do_extend(self):
        if self.leases:
            lease = self.random.choice(list(self.leases))
            namespace, ids, _ = self.leases[lease]
            ids = ids[:18] + self.more() if lease.length < 17 else ids
            if self.insert(namespace, ids, lease):
                assert lease.length == self.model.whole_pages(ids)
                self.leases[lease] = namespace, ids, False

    def do_acquire(self):
        (namespace, ids), tier = self.prompt(), self.random.choice(list(Tier))
        before = self.tree.snapshot()
        match = self.tree.match(Prefix(ids, namespace), tier)
        assert self.tree.snapshot() == before
        if tier is Tier.DEVICE:
            assert match.length == self.model.longest_usable(namespace, ids, self.model.cached)
        elif not self.model.transfers:
            resident = self.model.resident(tier)
            assert match.length == self.model.longest_usable(namespace, ids, resident)
        if len(self.leases) < 3:
            lease = self.tree.acquire(Prefix(ids, namespace), self.model.now, tier)
            assert lease.length == lease.size == match.length == match.size
            self.leases[lease] = namespace, ids, tier is Tier.DEVICE
            self.load(lease)

    def load(self, lease):
        wanted = self.tree.missing(lease)
        if wanted and self.model.make_room(wanted):
            slots = {name: self.model.take(name, n) for name, n in self.tree.missing(lease).items()}
            self.model.transfers.append(self.tree.load_back(lease, slots, self.model.now))

    def do_release(self):
        if self.leases:
            lease = self.random.choice(list(self.leases))
            del self.leases[lease]
            self.tree.release(lease, self.model.now)

    def do_evict(self):
        name, amount = self.random.choice(list(self.model.components)), self.random.randint(0, 12)
        pool = self.tree.pool(name)
        goal = pool.used - min(amount, pool.evictable)
        request = Evict(amount, self.model.now, name, trim=self.random.random() < 0.7)
        self.model.evicted(self.tree.evict(request))
        assert pool.used <= goal

    def do_finish(self):
        if self.model.transfers:
            self.model.finish(failing=self.random.randrange(8))

    def do_retain(self):
        namespace, ids = self.prompt()
        prefix, name, now = Prefix(ids, namespace), self.random.choice("xyz"), self.model.now
        if (choice := self.random.randrange(3)) == 0:
            self.tree.protect(prefix, now)
        elif choice == 1:
            self.tree.hold_session(name, prefix, now, lifetime=30)
        else:
            try:
                if length := self.tree.pin(name, prefix, now, lifetime=40):
                    self.pins[name] = namespace, ids, length, now + 40
            except PinRefused:
                pass

    def do_let_go(self):
        name = self.random.choice("xyz")
        self.pins.pop(name, None)
        self.tree.unpin(name)
        self.tree.close_session(name)

    def do_remove(self):
        namespace, ids = self.prompt()
        if self.random.random() < 0.8:
            self.model.give_back(self.tree.drop(Prefix(ids, namespace), self.model.now))
        else:
            self.model.give_back(self.tree.flush(self.model.now, [namespace]))

    def do_compress(self):
        before = self.tree.node_count
        assert self.tree.compress() == before - self.tree.node_count

    def do_restart(self):
        while self.leases:
            self.do_release()
        self.pins.clear()
        for _ in range(2):  # loads that are under way lock their prefixes the first time
            self.model.evicted(self.tree.demote_all(self.model.now))
            while self.model.transfers:
                self.model.finish()
        assert not any(self.model.cached.values())
        records, on_disk = self.tree.stored(), self.model.resident(Tier.DISK)
        self.model.start()
        self.tree.restore(records, self.model.now)
        assert self.model.resident(Tier.DISK) == on_disk

    def check(self):
        self.model.check()
        for lease, (namespace, ids, was_ready) in self.leases.items():
            if was_ready or self.tree.ready(lease):
                self.model.check_lease(lease, namespace, ids)
                self.leases[lease] = namespace, ids, True
        for namespace, ids, length, expires in self.pins.values():
            if self.model.now < expires:
                assert self.tree.match(Prefix(ids, namespace)).length >= length


WEIGHTS = {
    History.do_insert: 20,
    History.do_extend: 10,
    History.do_acquire: 20,
    History.do_release: 18,
    History.do_evict: 8,
    History.do_finish: 10,
    History.do_retain: 8,
    History.do_let_go: 2,
    History.do_remove: 2,
    History.do_compress: 4,
    History.do_restart: 0.5,
}


@pytest.mark.parametrize(
    ("mix", "tiers", "page_size", "bigram"),
    list(product(MIXES, TIERS, (1, 3), (False, True))),
    ids=lambda value: "+".join(value) if isinstance(value, tuple) else None,
)
def test_tree_agrees_with_naive_model(mix, tiers, page_size, bigram):
    random = Random(f"{mix} {tiers} {page_size} {bigram}")
    components = [component(kind, tiers, random) for kind in mix]
    model = Model(components, page_size, bigram, policy=random.choice(list(POLICIES)))
    history = History(model, random)
    for step in random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
        model.now += random.randint(0, 1)
        step(history)
        history.check()
