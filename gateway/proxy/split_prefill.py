"""Prefill on one engine and decode on another, for a deployment whose replicas have roles.

The prefill engine is asked for one token, and the decode engine then pulls the prompt from it.
"""

import time

from msgspec import structs

from gateway.proxy.attempt import Attempt
from gateway.proxy.selection import select
from gateway.request import ParsedRequest
from gateway.state import GatewayState

MIN_SPLIT_TOKENS = 64  # fewer hold up the decode engine's batch less than a hand-over would


def prefill_for(state: GatewayState, job: ParsedRequest, decode: Attempt) -> Attempt | None:
    """None where the decode engine should prefill for itself."""
    prompt = job.prompt
    # Only what an engine may keep can be handed over.
    if (
        job.covered < len(prompt.hashes)
        or job.only_endpoint
        or decode.uncached_tokens < MIN_SPLIT_TOKENS
    ):
        return None
    endpoints = [
        each
        for each in state.endpoints.of(decode.rule.destination)
        if each.role == "prefill" and each.lends and not each.draining
    ]
    if not (endpoints and prompt.hashes):
        return None
    job = job.prefill_only()
    choice = select(state, job, decode.chain, endpoints, time.time())
    static_tokens = sum(prompt.sizes[: prompt.static])
    if not decode.pull_from and static_tokens < choice.held_tokens <= decode.held_tokens:
        # It has the last reply too, which no index shows.
        choice = structs.replace(choice, pull_from=decode.endpoint.url)

    def on_stall() -> None:
        prefill.abort("it has stalled")

    prefill = Attempt(state, job, decode.rule, decode.chain, choice, on_stall)
    return prefill
