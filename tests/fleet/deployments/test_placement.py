"""Replicas go where their memory is free."""

from bus.presence import Device, EngineStatus, HostedEngine, WorkerHeartbeat
from fleet.deployments.placement import choose_workers
from fleet.models import Deployment, Destination


def worker(name, *sizes, other=0, mig=False, state=None):
    details = tuple(
        Device(name=f"cuda:{number}", total_bytes=size, other_bytes=other, mig=mig)
        for number, size in enumerate(sizes)
    )
    status = EngineStatus(state=state or "ready")
    engine = HostedEngine(name="d-0", deployment="d", model="m", device="", status=status)
    return WorkerHeartbeat(
        name=name,
        host=name,
        devices=tuple(each.name for each in details),
        device_details=details,
        engines=(engine,) if state else (),
    )


def needing(size, **fields):
    resolved = {"fits": True, "runtime": "ace", "needed_bytes": size}
    return Deployment(destination=Destination(name="d"), resolved=resolved, **fields)


def test_a_free_gpu_that_is_too_small_or_held_by_others_is_passed_over():
    live = [worker("a", 24), worker("b", 80, other=60), worker("c", 80)]
    assert choose_workers(needing(40), live, [needing(30, placed_on=["c"])]) == ["c"]


def test_free_room_comes_before_taking_turns_and_that_before_no_room():
    live = [worker(name, 80) for name in "abc"]
    others = [
        needing(70, placed_on=["a"]),
        needing(70, placed_on=["b"], idle_seconds=60),
        needing(30, placed_on=["c"]),
    ]
    assert choose_workers(needing(40, replicas=2), live, others) == ["c", "b"]


def test_a_replica_whose_size_comes_late_moves_only_if_it_is_not_up():
    placed = needing(40, placed_on=["a"])
    for state, chosen in (("downloading", "b"), ("failed", "b"), ("ready", "a"), ("asleep", "a")):
        assert choose_workers(placed, [worker("a", 24, state=state), worker("b", 80)]) == [chosen]


def test_mig_slices_take_a_replica_each_but_none_of_several_gpus():
    live = [worker("a", 10, 10, mig=True)]
    assert choose_workers(needing(8, replicas=2), live) == ["a", "a"]
    assert choose_workers(needing(8, options={"gpus": 2}), live) == []
