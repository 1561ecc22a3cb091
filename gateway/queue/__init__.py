"""Decides when each request goes to an endpoint. It has no I/O and no clock: callers bring both.

The gateway, the simulator and the planner all run this code. Start with `scheduler`.
"""

from gateway.queue.endpoint import EndpointState, usable_tokens
from gateway.queue.scheduler import Scheduler
from gateway.queue.turn import Turn, Usage

__all__ = ["EndpointState", "Scheduler", "Turn", "Usage", "usable_tokens"]
