"""Insertion: grow the path for a prefix, then fill it with the slots that it lacks."""

from radix_cache.calls import Freed, Insert, Inserted
from radix_cache.events import EventKind
from radix_cache.node import Node, Slots
from radix_cache.policies import Visit
from radix_cache.store import Store
from radix_cache.trie import Trie


def insert(trie: Trie, request: Insert) -> Inserted:
    layout, prefix, lease = trie.layout, request.prefix, request.lease
    length = layout.elements(prefix)
    end = layout.floor(length)
    node, known = trie.walk(prefix, lease.node if lease else trie.root)
    cuts = _plan_cuts(trie, request, length, known)

    node = last_known = trie.cut(node, known)
    for cut in cuts:
        if cut > node.depth:
            edge = layout.cut(prefix.packed, node.depth, cut)
            node = trie.add(node, prefix.namespace, edge, request.now)
        elif cut:
            trie.cut(last_known, cut)

    duplicates = Freed()
    for name, slots in request.slots.items():
        store = trie.by_name[name]
        if store.component.per_element:
            _fill(trie, store, node, slots, store.count(0, length) - len(slots), known, duplicates)
        elif len(slots) and 0 < end == length and node.entries[store.device.index] is None:
            _attach(trie, store, node, slots, known)
        else:
            duplicates.add(name, slots)

    if trie.listener:
        for added in reversed(list(node.upward(known))):
            trie.emit(EventKind.INSERT, added)
    return Inserted(node, known, duplicates)


def update_visit(visit: Visit, request: Insert) -> Visit:
    """Copy the prefix, reply length and hints of a request's latest insert into its visit."""
    visit.prefix, visit.next_use, visit.served = request.prefix, request.next_use, True
    visit.reply_length = max(0, request.reply_length, len(request.prefix) - visit.prompt_length)
    return visit


def touch(trie: Trie, request: Insert, inserted: Inserted) -> None:
    """Count a prefix as just used, as taking and releasing a lease on it would."""
    end, known, now = inserted.node, inserted.known, request.now
    if trie.primary.policy:
        visit = Visit(request.prefix, len(request.prefix), known, now)
        trie.notify_policy(update_visit(visit, request), end, now)
    for store in trie.stores:
        for node in end.upward(store.start(end.depth)):
            store.refresh(node)
    for node in end.upward():
        node.last_accessed = now
        if trie.listener and node.depth <= known:
            trie.emit(EventKind.TOUCH, node)


def _plan_cuts(trie: Trie, request: Insert, length: int, known: int) -> list[int]:
    """The depths at which nodes must end. Refuses a bad request before anything has changed."""
    layout = trie.layout
    end = layout.floor(length)
    if request.lease and not _continues(trie, request, request.lease.node):
        raise ValueError("the lease is not on a head of this prefix: acquire one for it")
    if request.next_use is not None and len(request.next_use) < length:
        raise ValueError(f"next_use needs a time for each of the prefix's {length} elements")
    for name in request.slots:
        trie.store(name)
    cuts, leased = {end}, request.lease.length if request.lease else 0
    for store in trie.stores:
        given = len(request.slots.get(store.name, ()))
        most = store.count(0, length)
        least = store.count(known, length) if store.component.whole_path and known < end else 0
        if not least <= given <= most:
            raise ValueError(
                f"a prefix of {length} elements, {known} of them in the tree, "
                f"takes {least} to {most} {store.name} slots, not {given}"
            )
        if store.component.per_element:
            # Where the slots begin. The lease's end will do, if no slot lies between the two.
            first = leased if store.count(leased, length) == given else (most - given) * store.ratio
            cuts.add(min(end, layout.ceil(first)))
            cuts.add(store.start(end))
    return sorted(cuts)


def _continues(trie: Trie, request: Insert, node: Node) -> bool:
    """Whether the prefix runs through `node`, judged by that node alone to stay cheap."""
    prefix = request.prefix
    return node is trie.root or (
        node.namespace == prefix.namespace
        and node.depth <= trie.layout.elements(prefix)
        and node.edge == trie.layout.cut(prefix.packed, node.parent.depth, node.depth)
    )


def _fill(
    trie: Trie, store: Store, end: Node, slots: Slots, first: int, known: int, duplicates: Freed
) -> None:
    """Distribute slots, which begin at the prefix's slot `first`, among nodes that have none."""
    unplaced = 0
    device, ratio = store.device.index, store.ratio
    empty = [node for node in end.upward(first * ratio) if node.entries[device] is None]
    for node in reversed(empty):
        start, stop = node.parent.depth // ratio - first, node.depth // ratio - first
        if not 0 <= start < stop:
            continue
        if unplaced < start:
            duplicates.add(store.name, slots[unplaced:start].copy())
        _attach(trie, store, node, slots[start:stop], known)
        unplaced = stop
    if unplaced < len(slots):
        duplicates.add(store.name, slots[unplaced:].copy())


def _attach(trie: Trie, store: Store, node: Node, slots: Slots, known: int) -> None:
    store.attach(store.device, node, slots.copy())
    if store is trie.primary:
        node.size = store.component.tokens(slots, node.length)
        if node.depth <= known:
            trie.emit(EventKind.PROMOTE, node)
