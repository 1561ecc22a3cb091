"""Follow an engine's reports, and hold them to its tree."""

import sys

import numpy as np

from radix_cache import Prefix
from workers.engine.cache.reuse_limits import ReuseLimits


def unpack(chain):
    return np.frombuffer(chain.hashes, "<i8").tolist()


class ReportFollower:
    """Follows the changes, as a gateway and the console do."""

    def __init__(self, cache):
        self.cache = cache
        self.prefixes = {}  # of every mark that was ever sent
        self.marks, self.nodes = set(), {}

    def reuse(self, prompt, tenant, marks_reused):
        namespace = f"x:{tenant}"
        marks = []
        for depth in range(7, len(prompt) + 1, 7):
            marks.append((hash((tenant, *prompt[:depth])), depth))
            self.prefixes[marks[-1][0]] = Prefix(prompt[:depth], namespace)
        limit = sys.maxsize if marks_reused is None else 7 * marks_reused
        return ReuseLimits(namespace, limit, protect=7, marks=tuple(marks[:marks_reused]))

    def catch_up(self):
        dropped, held = self.cache.marks.changes()
        for gone in map(tuple, map(unpack, dropped)):
            self.marks = {path for path in self.marks if path[: len(gone)] != gone}
        for path in map(tuple, map(unpack, held)):
            self.marks |= {path[: n + 1] for n in range(len(path))}
        changes = self.cache.journal.changes(whole=False)
        self.nodes |= {node.node_id: node for node in changes.nodes}
        for node_id in changes.removed:
            del self.nodes[node_id]

    def check(self):
        self.catch_up()
        tree = self.cache.tree
        assert {
            n.node_id: (n.parent, n.tokens, n.ref_count, n.tier, n.retention)
            for n in self.nodes.values()
        } == {
            row.node_id: (row.parent, row.size, row.ref_count, row.tier, row.retention)
            for row in tree.snapshot()
        }
        told = {path[-1] for path in self.marks}
        assert told == {mark for chain in self.cache.marks.everything() for mark in unpack(chain)}
        whole = {mark for mark, p in self.prefixes.items() if tree.known(p) == len(p)}
        assert told <= whole
        return told
