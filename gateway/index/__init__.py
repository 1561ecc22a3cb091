"""Which endpoint holds which chain, folded from the facts that gateways and engines publish."""

from gateway.index.estimated import Estimated
from gateway.index.exact import Exact
from gateway.index.fold import Index
from gateway.index.holdings import Held, Holdings

__all__ = ["Estimated", "Exact", "Held", "Holdings", "Index"]
