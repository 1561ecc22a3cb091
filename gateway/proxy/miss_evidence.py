"""Describes a served request for the observer, which explains its misses. Runs after the reply."""

import time
from collections.abc import Iterator

from bus.misses import CandidateScore, MissEvidence
from gateway.proxy.attempt import Attempt
from gateway.proxy.failover import Failover
from gateway.request import ParsedRequest
from gateway.state import GatewayState
from gateway.upstream.token_counts import TokenCounts

MAX_CONSIDERED = 16


def describe(
    state: GatewayState,
    job: ParsedRequest,
    dispatch: Failover,
    attempt: Attempt,
    counts: TokenCounts,
) -> MissEvidence:
    endpoint, rule = attempt.endpoint, attempt.rule
    chain, mark_mask = attempt.chain, 0
    upstream_model = rule.upstream_model or rule.model_alias
    if upstream_model != job.model or job.covered < len(job.prompt.hashes):
        # Named for the model as it was asked for, so that a fallback's prompt is the same prompt.
        chain = job.chain(job.model, len(job.prompt.hashes))
        mark_mask = _first(chain.hashes) ^ _first(job.chain(upstream_model, 1).hashes)
    considered = _weighed(job, attempt)
    if len(dispatch.rules) > 1 or len(state.endpoints.of(rule.destination)) > len(considered):
        considered += _left_out(state, dispatch, attempt, {each.url for each in considered})
    if len(considered) > MAX_CONSIDERED:
        considered.sort(key=lambda each: (each.standing != "chosen", -(each.held_tokens or 0)))
        del considered[MAX_CONSIDERED:]
    return MissEvidence(
        job.request_id,
        attempt.sent_at,
        time.time(),
        endpoint.url,
        chain,
        mark_mask,
        job.prompt.places,
        job.covered,
        counts.prompt,
        counts.cached,
        counts.completion,
        endpoint.capacity_tokens,
        endpoint.health.refused_at,
        considered,
    )


def _weighed(job: ParsedRequest, attempt: Attempt) -> list[CandidateScore]:
    """The chosen endpoint, among those that routing compared with it."""
    chosen = attempt.endpoint.url
    if job.weighed is None or chosen not in job.weighed[0]:
        return [CandidateScore(chosen, "chosen", attempt.held_tokens)]
    return [
        CandidateScore(
            url,
            "chosen" if url == chosen else "weighed",
            each.cached_tokens,
            round(each.in_flight),
            each.queued_tokens,
            round(cost),
        )
        for url, each, cost in zip(*job.weighed, strict=True)
    ]


def _left_out(
    state: GatewayState, dispatch: Failover, attempt: Attempt, listed: set[str]
) -> Iterator[CandidateScore]:
    tried = dispatch.tried
    for rule in dispatch.rules:
        for endpoint in state.endpoints.of(rule.destination):
            if endpoint.url in listed:
                continue
            listed.add(endpoint.url)
            if endpoint.draining:
                yield CandidateScore(endpoint.url, "draining")
            elif endpoint in tried:
                yield CandidateScore(endpoint.url, "failed")
            elif not endpoint.health.up or (
                rule.destination == attempt.rule.destination and endpoint.role != "prefill"
            ):
                yield CandidateScore(endpoint.url, "down")
            else:
                yield CandidateScore(endpoint.url, "standby")


def _first(hashes: bytes) -> int:
    return int.from_bytes(hashes[:8], "little", signed=True)
