"""Control gets past a refused record, a full disk, and a placement that a lost worker forced."""

from django.db import DataError, OperationalError

from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.topics import USAGE, USAGE_REFUSED, USAGE_SET_ASIDE
from bus.usage import UsageRecord
from fleet.deployments.placement import choose_workers
from fleet.models import Deployment, Destination, DevKey, RequestRecord
from fleet.tasks import store_usage
from tests.fleet.control import bus


def test_a_refused_record_is_set_aside_and_the_rest_are_written(database, monkeypatch):
    write = RequestRecord.objects.bulk_create

    def refuse_one(rows, **options):
        if any(row.request_id == "c" for row in rows):
            raise DataError("value out of range")
        return write(rows, **options)

    monkeypatch.setattr(RequestRecord.objects, "bulk_create", refuse_one)
    usual = {"at": 1e9, "dev_key": 1, "tenant": "t", "api": "chat", "model": "m", "status": 200}
    bus(lambda link: link.publish(USAGE, [UsageRecord(request_id=n, **usual) for n in "abcde"]))
    store_usage()
    assert {row.request_id for row in RequestRecord.objects.all()} == set("abde")
    assert bus(lambda link: link.latest(USAGE_REFUSED)).request_id == "c"
    assert bus(lambda link: link.counts())[USAGE_SET_ASIDE] == 1
    assert bus(lambda link: link.length(USAGE)) == 0


def test_a_full_disk_is_named(api, monkeypatch):
    def full(*arguments, **options):
        raise OperationalError("database or disk is full")

    monkeypatch.setattr(DevKey, "save", full)
    reply = api.call("POST", "dev_keys", {"name": "k"})
    assert reply.status == 503
    assert "disk is full, so nothing was saved" in reply.body["detail"]


def test_a_replica_that_fails_on_a_shared_gpu_moves_to_one_that_comes_free():
    deployment = Deployment(destination=Destination(name="d"), replicas=2, placed_on=["a", "a"])

    def workers(state):
        status = EngineStatus(state=state)
        second = HostedEngine(name="d-1", deployment="d", model="m", device="cuda:0", status=status)
        return [
            WorkerHeartbeat(name="a", host="a", devices=("cuda:0",), engines=(second,)),
            WorkerHeartbeat(name="b", host="b", devices=("cuda:0",)),
        ]

    assert choose_workers(deployment, workers("ready")) == ["a", "a"]
    assert choose_workers(deployment, workers("failed"), [Deployment(placed_on=["b"])]) == [
        "a",
        "a",
    ]
    assert choose_workers(deployment, workers("failed")) == ["a", "b"]
