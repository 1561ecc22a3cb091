"""How each kind of engine is recognised, and what it is told about caching."""

from gateway.dialects.dialect import Dialect
from gateway.dialects.engines import ACE, DIALECTS, GENERIC, detect

__all__ = ["ACE", "DIALECTS", "GENERIC", "Dialect", "detect"]
