"""Replays a trace of block ids through the real prefix tree, routing cost and queue."""

from gateway.simulator.load import LoadOutcome, simulate_load
from gateway.simulator.replay import Outcome, Served, Setup, simulate
from gateway.simulator.trace import Request, Trace, TraceError, read_trace

__all__ = [
    "LoadOutcome",
    "Outcome",
    "Request",
    "Served",
    "Setup",
    "Trace",
    "TraceError",
    "read_trace",
    "simulate",
    "simulate_load",
]
