import socket

import pytest

from bus.presence import WorkerHeartbeat
from bus.topics import WORKERS
from workers.machine import unique_name as names
from workers.machine.unique_name import NameTaken, claimed_name


def test_workers_of_one_machine_get_names_of_their_own(redis_url, secret):
    host = socket.gethostname()
    with claimed_name(None, redis_url, secret) as first:
        with claimed_name(None, redis_url, secret) as second:
            assert (first, second) == (host, f"{host}-2")
        with claimed_name(None, redis_url, secret) as restarted:
            assert restarted == second
        with claimed_name(host, f"{redis_url}1", secret) as of_another_fleet:
            assert of_another_fleet == host
        with pytest.raises(NameTaken, match="--name"), claimed_name(host, redis_url, secret):
            pass


async def test_a_duplicate_name_on_another_machine_is_reported(link, monkeypatch, caplog):
    monkeypatch.setattr(names, "_SECONDS_BETWEEN_CHECKS", 0)
    own, other = (WorkerHeartbeat(name="w", host="h", url=url) for url in ("here", "there"))
    for beat, reports in ((own, 0), (other, 1)):
        await link.announce(WORKERS, "w", beat)
        await names.report_duplicate_name(link, lambda: own)
        assert caplog.text.count("at there is named w too") == reports
