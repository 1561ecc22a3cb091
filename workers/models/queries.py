"""Answers control's questions about models: control may reach neither the hub nor our folders."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec import msgpack

from bus.link import BusError, Link
from bus.model_facts import ModelQuery, ModelReport
from bus.secret import Secret, SecretError
from bus.topics import MODEL_QUERIES, MODEL_REPORTS
from workers.models.facts import read_facts
from workers.models.files import UnreadableModel

# Threads of their own, so that a slow hub delays nothing else in the worker.
_READERS = ThreadPoolExecutor(4, "model-reader")
_READ_SECONDS = 60

log = logging.getLogger(__name__)


async def answer_model_queries(link: Link, worker: str, secret: Secret) -> None:
    async def answer(query: ModelQuery) -> None:
        report = await read_model(query, secret)
        with suppress(BusError):
            await link.set_value(MODEL_REPORTS, query.report_name(worker), report)

    async with asyncio.TaskGroup() as tasks:
        async for queries in link.follow(MODEL_QUERIES, replay=False):
            for query in queries:
                if worker in query.workers:
                    tasks.create_task(answer(query))


class ReplicaModelReader:
    """Reads one replica's model before each start.

    If that fails, the last reading stands, so that a replica that wakes while the hub is away
    keeps its task and its parsers.
    """

    def __init__(self) -> None:
        self._last = ModelReport()

    async def read(self, query: ModelQuery, secret: Secret) -> ModelReport:
        report = await read_model(query, secret)
        if report.facts or not self._last.facts:
            self._last = report
        return self._last


async def read_model(query: ModelQuery, secret: Secret) -> ModelReport:
    """Never raises: a stranger's files must not end the worker."""
    try:
        async with asyncio.timeout(_READ_SECONDS):
            loop = asyncio.get_running_loop()
            report = await loop.run_in_executor(_READERS, _report, query, secret)
        msgpack.encode(report)  # a config may give sizes that no message can hold
    except TimeoutError:
        return ModelReport(problem=f"Reading {query.model} took over {_READ_SECONDS} s. Try again.")
    except Exception:
        log.exception("Reading the model %r failed.", query.model)
        return ModelReport(problem=f"{query.model} has a config that makes no sense as a model.")
    return report


def _report(query: ModelQuery, secret: Secret) -> ModelReport:
    try:
        # The HTTP client would refuse a token that ends in a space, and quote it in its error.
        token = secret.decrypt_mapping(query.encrypted_env).get("HF_TOKEN", "").strip()
        return ModelReport(read_facts(query, token or None))
    except (UnreadableModel, SecretError) as error:
        return ModelReport(problem=str(error))
