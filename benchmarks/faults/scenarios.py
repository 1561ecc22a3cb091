"""The faults. Whoever runs a process starts it again, as systemd would; the rest is the fleet's."""

import time
from collections.abc import Callable

from benchmarks.faults.experiment import Fault, Trial
from benchmarks.rig.fleet import Fleet
from benchmarks.rig.process import Process, alive, frozen, until

Part = Callable[[Fleet], Process]


def kill_engine(trial: Trial) -> None:
    url = trial.traffic.open_stream().endpoint
    trial.fleet.engine_process(url).kill()
    trial.killed(url)
    trial.recover([url])


def freeze_engine(trial: Trial) -> None:
    """For good: its worker must notice, and kill it."""
    url = trial.traffic.open_stream().endpoint
    trial.fleet.engine_process(url).suspend()
    trial.killed(url)
    trial.recover([url])


def kill_worker(trial: Trial) -> None:
    url = trial.traffic.open_stream().endpoint
    worker, engine = trial.fleet.worker_of(url), trial.fleet.engine_process(url)
    worker.family()[0].kill()  # only the worker: the engine serves on until its guard ends it
    until(lambda: not alive([engine]), "the guard to end the engine", seconds=5)
    trial.killed(url)
    trial.recover([url])
    worker.start()
    trial.fleet.spread()


def freeze_worker(trial: Trial) -> None:
    """With its engine, until that has been replaced."""
    url = trial.traffic.open_stream().endpoint
    with frozen(trial.fleet.worker_of(url).family()):
        trial.recover([url])
    trial.fleet.spread()


def kill_gateway(trial: Trial) -> None:
    url = trial.traffic.open_stream().gateway
    gateway = next(each for each in trial.fleet.gateways if each.url == url)
    gateway.kill()
    trial.killed(url)
    time.sleep(trial.outage_seconds)
    gateway.start()
    trial.recover()


def kill(part: Part) -> Fault:
    def fault(trial: Trial) -> None:
        part(trial.fleet).kill()
        time.sleep(trial.outage_seconds)
        part(trial.fleet).start()
        trial.recover()

    return fault


def freeze(part: Part) -> Fault:
    def fault(trial: Trial) -> None:
        with frozen(part(trial.fleet).family()):
            time.sleep(trial.outage_seconds)
        trial.recover()

    return fault


def fill_disk(trial: Trial) -> None:
    """No process may write to any file."""
    fleet = trial.fleet
    writers = [fleet.postgres, fleet.redis, *fleet.roles]
    for writer in writers:
        writer.limit_files("0")
    with fleet.redis.saving():
        time.sleep(trial.outage_seconds)
        for writer in writers:
            writer.limit_files("unlimited")
        if not fleet.postgres.running:  # it stops when it cannot write its log
            fleet.postgres.start()
        trial.recover()


FAULTS: dict[str, Fault] = {
    "Engine killed": kill_engine,
    "Engine frozen": freeze_engine,
    "Worker killed": kill_worker,
    "Worker frozen": freeze_worker,
    "Gateway killed": kill_gateway,
    "Gateway frozen": freeze(lambda fleet: fleet.gateways[0]),
    "Control killed": kill(lambda fleet: fleet.control),
    "Control frozen": freeze(lambda fleet: fleet.control),
    "Redis killed, back empty": kill(lambda fleet: fleet.redis),
    "Redis frozen": freeze(lambda fleet: fleet.redis),
    "PostgreSQL killed": kill(lambda fleet: fleet.postgres),
    "PostgreSQL frozen": freeze(lambda fleet: fleet.postgres),
    "Disk full": fill_disk,
}
