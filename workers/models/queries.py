"""Answers control's questions about models: control may reach neither the hub nor our folders."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from bus.link import BusError, Link
from bus.model_facts import ModelQuery, ModelReport
from bus.secret import Secret, SecretError
from bus.topics import MODEL_QUERIES, MODEL_REPORTS
from workers.models.facts import read_facts
from workers.models.files import UnreadableModel

# Threads of their own, so that a slow hub delays nothing else in the worker.
_READERS = ThreadPoolExecutor(4, "model-reader")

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


async def read_model(query: ModelQuery, secret: Secret) -> ModelReport:
    try:
        token = secret.decrypt_mapping(query.encrypted_env).get("HF_TOKEN")
        loop = asyncio.get_running_loop()
        return ModelReport(await loop.run_in_executor(_READERS, read_facts, query, token))
    except (UnreadableModel, SecretError) as error:
        return ModelReport(problem=str(error))
    except Exception:  # a stranger's files must not end the worker
        log.exception("Reading the model %r failed.", query.model)
        return ModelReport(problem=f"{query.model} could not be read. See the worker's log.")
