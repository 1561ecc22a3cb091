"""Replays a trace of block ids through the real prefix tree and the real routing cost."""

from gateway.simulator.replay import Outcome, Served, Setup, simulate
from gateway.simulator.trace import Request, Trace, TraceError, read_trace

__all__ = ["Outcome", "Request", "Served", "Setup", "Trace", "TraceError", "read_trace", "simulate"]
