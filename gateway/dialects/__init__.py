"""How each kind of engine or cloud is recognised, and what it is told about caching."""

from gateway.dialects.clouds import Cloud
from gateway.dialects.dialect import Dialect
from gateway.dialects.engines import ACE, DIALECTS, GENERIC, detect

__all__ = ["ACE", "DIALECTS", "GENERIC", "Cloud", "Dialect", "detect"]
