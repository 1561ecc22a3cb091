"""The faults to inject. Each restarts a killed role, as systemd would; the fleet does the rest."""

import time
from collections.abc import Callable

from benchmarks.faults.experiment import Experiment, Fault
from benchmarks.rig.fleet import Fleet
from benchmarks.rig.process import Process, alive, frozen, until

Part = Callable[[Fleet], Process]


def kill_engine(experiment: Experiment) -> None:
    url = experiment.traffic.open_stream().endpoint
    experiment.fleet.engine_process(url).kill()
    experiment.killed(url)
    experiment.recover([url])


def freeze_engine(experiment: Experiment) -> None:
    """The engine is never resumed: its worker must notice, and kill it."""
    url = experiment.traffic.open_stream().endpoint
    experiment.fleet.engine_process(url).suspend()
    experiment.killed(url)
    experiment.recover([url])


def kill_worker(experiment: Experiment) -> None:
    url = experiment.traffic.open_stream().endpoint
    worker, engine = experiment.fleet.worker_of(url), experiment.fleet.engine_process(url)
    worker.process_tree()[0].kill()  # only the worker: its reaper must end the engine
    until(lambda: not alive([engine]), "the reaper to end the engine", seconds=5)
    experiment.killed(url)
    experiment.recover([url])
    worker.start()
    experiment.fleet.spread()


def freeze_worker(experiment: Experiment) -> None:
    """Freezes a worker and its engine, until the engine has been replaced."""
    url = experiment.traffic.open_stream().endpoint
    with frozen(experiment.fleet.worker_of(url).process_tree()):
        experiment.recover([url])
    experiment.fleet.spread()


def kill_gateway(experiment: Experiment) -> None:
    url = experiment.traffic.open_stream().gateway
    gateway = next(each for each in experiment.fleet.gateways if each.url == url)
    gateway.kill()
    experiment.killed(url)
    time.sleep(experiment.outage_seconds)
    gateway.start()
    experiment.recover()


def kill(part: Part) -> Fault:
    def fault(experiment: Experiment) -> None:
        part(experiment.fleet).kill()
        time.sleep(experiment.outage_seconds)
        part(experiment.fleet).start()
        experiment.recover()

    return fault


def freeze(part: Part) -> Fault:
    def fault(experiment: Experiment) -> None:
        with frozen(part(experiment.fleet).process_tree()):
            time.sleep(experiment.outage_seconds)
        experiment.recover()

    return fault


def fill_disk(experiment: Experiment) -> None:
    """No process may write to any file."""
    fleet = experiment.fleet
    writers = [fleet.postgres, fleet.redis, *fleet.roles]
    for writer in writers:
        writer.limit_files("0")
    with fleet.redis.saving():
        time.sleep(experiment.outage_seconds)
        for writer in writers:
            writer.limit_files("unlimited")
        if not fleet.postgres.running:  # it stops when it cannot write its log
            fleet.postgres.start()
        experiment.recover()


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
