"""Which endpoint holds which chain, folded from the facts that gateways and engines publish."""

from gateway.routing.index.base import Held, Holdings
from gateway.routing.index.estimated import Estimated
from gateway.routing.index.exact import Exact
from gateway.routing.index.index import Index

__all__ = ["Estimated", "Exact", "Held", "Holdings", "Index"]
