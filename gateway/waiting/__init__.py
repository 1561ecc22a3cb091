"""Runs the queue's policy in a gateway: on its clock, with its endpoints, and beside its peers."""

from gateway.waiting.queues import Queues
from gateway.waiting.ticket import Ticket, Waiter

__all__ = ["Queues", "Ticket", "Waiter"]
