"""Which endpoint holds which chain, built from the events that gateways and engines publish."""

from gateway.routing.index.base import EndpointIndex, PrefixMatch
from gateway.routing.index.estimated import EstimatedIndex
from gateway.routing.index.exact import ExactIndex
from gateway.routing.index.index import Index

__all__ = ["EndpointIndex", "EstimatedIndex", "ExactIndex", "Index", "PrefixMatch"]
