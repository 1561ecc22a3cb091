"""Samples how much KV the prefix trees spare by holding a shared prefix once."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from django.db import Error as DatabaseError
from django.db import connection, transaction

from bus.cache import Node
from fleet.live.tree_mirrors import TreeMirrors
from fleet.models import UsageSettings
from fleet.usage.rollups import add_to_rollups
from fleet.usage.totals import Totals
from fleet.usage.windows import FLEET, WINDOWS, Scope

log = logging.getLogger(__name__)


def shared_tokens(nodes: Sequence[Node]) -> Counter[str]:
    """By tenant, the extra tokens that the device would hold without prefix sharing."""
    resident = {node.node_id: node for node in nodes if node.tier == "device"}
    children_left = Counter(node.parent for node in resident.values())
    sequences: Counter[int] = Counter()  # those that end at or below a node
    shared: Counter[str] = Counter()
    ready = [node for node in resident.values() if node.node_id not in children_left]
    while ready:
        node = ready.pop()
        through = max(1, sequences[node.node_id], node.ref_count)
        shared[node.tenant] += node.tokens * (through - 1)
        if node.parent is not None and node.parent in resident:
            sequences[node.parent] += through
            children_left[node.parent] -= 1
            if not children_left[node.parent]:
                ready.append(resident[node.parent])
    return shared


def sample(tree_mirrors: TreeMirrors, now: float) -> None:
    trees = [tree for tree in tree_mirrors.trees() if tree.nodes]
    if not trees:
        return
    additions: dict[tuple[Scope, float], Totals] = defaultdict(Totals)
    additions[FLEET, now].tree_samples = 1
    for tree in trees:
        for tenant, tokens in (+shared_tokens(tree.nodes)).items():
            for scope in (
                FLEET,
                Scope("endpoint", tree.replica or tree.url),
                Scope("tenant", tenant),
            ):
                additions[scope, now].shared_tokens += tokens
    with transaction.atomic():
        UsageSettings.locked()
        add_to_rollups(additions, now)


async def sample_forever(tree_mirrors: TreeMirrors) -> None:
    while True:
        await asyncio.sleep(WINDOWS["live"].step)
        await asyncio.to_thread(_sample_now, tree_mirrors)


def _sample_now(tree_mirrors: TreeMirrors) -> None:
    try:
        sample(tree_mirrors, time.time())
    except DatabaseError as error:
        log.debug("A sample of the trees was dropped: %s", error)
    finally:
        connection.close()  # the next sample may run on another thread
