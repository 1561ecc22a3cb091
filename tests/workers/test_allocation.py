from math import inf

import pytest

from bus.presence import Device
from workers.allocation import LONGEST_TURN_SECONDS, Replica, plan


def gpu(number=0, free=80, other=0, **fields):
    return Device(
        name=f"cuda:{number}", total_bytes=80, free_bytes=free, other_bytes=other, **fields
    )


def running(name, size, on=0, **fields):
    usual = {"phase": "ready", "idle_seconds": 3600, "ready_for": 999, "idle_for": 30}
    return Replica(
        name=name, deployment=name, devices=[f"cuda:{on}"], needed_bytes=size, **usual | fields
    )


def asked(name, size, **fields):
    usual = {"idle_seconds": 3600, "is_wanted": True, "awaited_for": 0}
    return Replica(name=name, deployment=name, needed_bytes=size, **usual | fields)


def test_a_replica_goes_where_memory_is_free_of_other_programs_too():
    devices = [gpu(0, free=10, other=70), gpu(1, free=60), gpu(2, free=0, problem="lost")]
    assert plan([running("a", 20, on=1), asked("b", 50)], devices).start == {"b": ["cuda:1"]}


def test_replicas_that_start_together_count_each_other():
    decided = plan([asked(name, 50) for name in "abc"], [gpu(0), gpu(1)])
    assert decided.start == {"a": ["cuda:0"], "b": ["cuda:1"]}
    assert decided.blocked_by == {"c": ["a"]}
    assert not decided.sleep


def test_only_as_many_sleep_as_must_and_the_longest_idle_first():
    holders = [running("a", 30, idle_for=10), running("b", 30, idle_for=50)]
    assert plan([*holders, asked("c", 40)], [gpu(free=20)]).sleep == {"b"}
    assert plan([*holders, asked("c", 70)], [gpu(free=20)]).sleep == {"a", "b"}
    assert plan([*holders, asked("c", 20)], [gpu(free=20)]).start == {"c": ["cuda:0"]}


@pytest.mark.parametrize(("size", "wanted"), [(0, 10), (10, 0), (10, inf)])
def test_a_model_of_unknown_size_has_a_gpu_to_itself(size, wanted):
    assert plan([running("a", size), asked("b", wanted)], [gpu(free=70)]).sleep == {"a"}


def test_an_engine_that_took_more_than_its_estimate_makes_way():
    assert plan([running("a", 10), asked("b", 30)], [gpu(free=5)]).sleep == {"a"}


def test_one_that_never_sleeps_stays_and_the_other_is_tried_beside_it():
    decided = plan([running("a", 70, idle_seconds=None), asked("b", 50)], [gpu(free=10)])
    assert (decided.sleep, decided.start) == (set(), {"b": ["cuda:0"]})


@pytest.mark.parametrize(
    ("holder", "awaited_for", "yields"),
    [
        ({"idle_for": 1}, 5, False),  # between two turns of an agent
        ({"idle_for": 3}, 0, True),
        ({"idle_for": 3, "load_seconds": 40}, 0, False),
        ({"idle_for": 0}, 15, True),  # busy, and has had its turn
        ({"idle_for": 0, "ready_for": 5}, 100, False),
        ({"idle_for": 0, "load_seconds": 500}, LONGEST_TURN_SECONDS, True),
        ({"phase": "starting"}, 100, False),
        ({"idle_for": 30}, None, False),  # no request waits for the other
        ({"idle_for": LONGEST_TURN_SECONDS}, None, True),
    ],
)
def test_when_a_model_gives_up_its_device(holder, awaited_for, yields):
    replicas = [running("a", 50, **holder), asked("b", 50, awaited_for=awaited_for)]
    decided = plan(replicas, [gpu(free=30)])
    assert (decided.sleep == {"a"}, decided.start) == (yields, {})


def test_small_models_cannot_starve_a_large_one_that_has_waited_longer():
    replicas = [running("a", 30, idle_for=0), asked("small", 10), asked("large", 75, awaited_for=5)]
    assert plan(replicas, [gpu(free=50)]).start == {}


def test_an_idle_model_makes_way_before_a_busy_one():
    replicas = [running("busy", 50, idle_for=0), running("idle", 50, on=1)]
    devices = [gpu(0, free=30), gpu(1, free=30)]
    assert plan([*replicas, asked("c", 50, awaited_for=99)], devices).sleep == {"idle"}


def test_a_replica_of_several_gpus_takes_no_mig_slice():
    devices = [gpu(0, mig=True), gpu(1), gpu(2)]
    assert plan([asked("a", 10, device_count=2)], devices).start == {"a": ["cuda:1", "cuda:2"]}


def test_a_new_replica_waits_for_its_size_only_where_that_matters():
    new = asked("a", 0, awaits_size=True)
    assert plan([new], [gpu()]).start
    assert not plan([new], [gpu(0), gpu(1)]).start
    assert not plan([running("b", 10), new], [gpu()]).sleep
