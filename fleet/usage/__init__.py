"""Usage: from the gateways' records to rollups, and from rollups to figures."""
